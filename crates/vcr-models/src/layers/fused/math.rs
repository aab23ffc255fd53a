//! Functions of one number, without branches or calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_flex::Flex;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    highest_first[1..].iter().fold(highest_first[0], |sum, &term| sum.mul_add(x, term))
}

/// `e^x` to a relative 3e-7, held within f32's normal range. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding it rounds to a whole number, and leaves that plus 127 in the lowest bits.
    const ROUNDER: f32 = 12_583_039.0;
    /// ln 2 in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 87.0);
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], x));
    let series = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    polynomial(rest, series) * f32::from_bits(shifted.to_bits() << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// The standard normal's distribution function and density, by Abramowitz and Stegun's 7.1.26.
#[inline(always)]
pub fn normal(x: f32) -> (f32, f32) {
    const ONE_OVER_ROOT_TAU: f32 = 0.398_942_3;
    // Farther out, products of the tail would be subnormal, which is slow.
    let distance = x.abs().min(9.0);
    let bell = exp(-0.5 * distance * distance);
    let t = 1.0 / distance.mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let series = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let tail = 0.5 * polynomial(t, series) * bell;
    (if x < 0.0 { tail } else { 1.0 - tail }, bell * ONE_OVER_ROOT_TAU)
}

/// `Σ term(left_i, right_i)`, in lanes: the compiler may not reorder a plain sum.
#[inline(always)]
pub fn sum_pairs(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..16 {
            sums[lane] += term(left[lane], right[lane]);
        }
    }
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(&l, &r)| term(l, r)).sum();
    sums.iter().sum::<f32>() + rest
}

/// A dropout mask as a hash of each position, so that the backward pass need not store it.
#[derive(Clone, Copy)]
pub struct Mask {
    keys: [u32; 2],
    threshold: u32,
    scale: f32,
}

impl Mask {
    /// Takes its key from the backend's generator, so that seeding that decides it.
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
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for x in (-8600..8600).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan() && sigmoid(f32::NAN).is_nan());
        assert_eq!([tanh(1e9), tanh(-1e9)], [1.0, -1.0]);
    }

    #[test]
    fn masks_keep_the_mean_and_are_independent() {
        let drawn = |part| {
            let mut values = vec![1.0; 100_000];
            Mask::new([1, 2], 0.3).part(part).apply(0, &mut values);
            values
        };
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
