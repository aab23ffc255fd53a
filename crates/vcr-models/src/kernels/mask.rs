//! Dropout masks that are computed, and never stored.

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_flex::Flex;

/// A dropout mask as a hash of each position, so that the backward pass need not store it.
#[derive(Clone, Copy)]
pub struct Mask {
    pub keys: [u32; 2],
    pub threshold: u32,
    pub scale: f32,
}

impl Mask {
    /// Takes its key from the CPU backend's generator on every backend, since reading a GPU's
    /// would stall it.
    pub fn draw(probability: f64) -> Self {
        let range = Distribution::Uniform(0.0, f64::from(i32::MAX));
        let keys = Tensor::<Flex, 1, Int>::random([2], range, &Default::default()).into_data();
        let keys: Vec<u32> = keys.iter().collect();
        Self::new([keys[0], keys[1]], probability)
    }

    pub fn new(keys: [u32; 2], probability: f64) -> Self {
        let threshold = (probability * f64::from(u32::MAX)) as u32;
        Self { keys, threshold, scale: (1.0 - probability).recip() as f32 }
    }

    /// An independent mask for each `part`.
    pub fn part(self, part: usize) -> Self {
        Self { keys: [self.hash(2 * part as u32), self.hash(2 * part as u32 + 1)], ..self }
    }

    /// What the first `count` positions are multiplied by.
    pub fn factors(self, count: usize) -> Vec<f32> {
        let mut factors = vec![1.0; count];
        self.apply(0, &mut factors);
        factors
    }

    /// Applies the mask to values, the first of which has the position `first`.
    #[inline(always)]
    pub fn apply(self, first: usize, values: &mut [f32]) {
        for (at, value) in values.iter_mut().enumerate() {
            let is_kept = self.hash((first as u32).wrapping_add(at as u32)) >= self.threshold;
            *value *= if is_kept { self.scale } else { 0.0 };
        }
    }

    /// MurmurHash3's finaliser, keyed in two places.
    #[inline(always)]
    fn hash(self, position: u32) -> u32 {
        let x = position ^ self.keys[0];
        let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b).wrapping_add(self.keys[1]);
        let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }
}

#[cfg(test)]
mod tests {
    use fused_ops::math::sum_pairs;

    use super::*;

    #[test]
    fn masks_keep_the_mean_and_are_independent() {
        let drawn = |part| Mask::new([1, 2], 0.3).part(part).factors(100_000);
        let (first, second) = (drawn(0), drawn(1));
        let mean = |left: &[f32], right: &[f32]| sum_pairs(left, right, |l, r| l * r) / 1e5;
        let neighbours = mean(&first[1..], &first[..99_999]);
        for mean in [mean(&first, &[1.0; 100_000]), mean(&first, &second), neighbours] {
            assert!((mean - 1.0).abs() < 0.01, "{mean}");
        }
        let dropped = first.iter().filter(|&&value| value == 0.0).count();
        assert!((29_500..30_500).contains(&dropped), "{dropped}");
    }
}
