//! How far a batch's sizes are rounded up.

/// Whether sizes that vary from batch to batch are rounded. It never changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Padding {
    /// No rounding: the least work.
    #[default]
    Exact,
    /// Four sizes per doubling (8, 10, 12, 14, 16, 20, …), so that a GPU meets few shapes and
    /// reuses its kernels and buffers. Under a fifth of each axis is filler.
    Buckets,
}

impl Padding {
    /// The size that holds `size`.
    pub fn round(self, size: usize) -> usize {
        size.next_multiple_of(self.step(size))
    }

    /// The largest size that `size` holds.
    pub fn round_down(self, size: usize) -> usize {
        size - size % self.step(size)
    }

    fn step(self, size: usize) -> usize {
        match self {
            Self::Exact => 1,
            Self::Buckets => 1 << size.max(4).ilog2() >> 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_and_close() {
        let mut sizes: Vec<_> = (0..=24).map(|size| Padding::Buckets.round(size)).collect();
        sizes.dedup();
        assert_eq!(sizes, [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24]);
        assert_eq!([7, 19, 20].map(|size| Padding::Buckets.round_down(size)), [7, 16, 20]);
    }
}
