//! How packed tokens map to padded sequences.

use burn::prelude::*;
use vcr_data::batch::Padding;

use super::{select_rows, starts};

/// Low enough that its exponential is exactly 0, and within the range of f16.
pub const MASKED: f32 = -10_000.0;

/// Sequences that lie one after another in `[tokens, width]`, followed by any filler.
pub struct Packing {
    pub lengths: Vec<usize>,
    pub heads: usize,
    pub longest: usize,
}

impl Packing {
    /// Sequences are padded to `at_least`.
    pub fn new(lengths: &[usize], at_least: usize, heads: usize, padding: Padding) -> Self {
        let longest = padding.round(lengths.iter().copied().fold(at_least, usize::max));
        Self { lengths: lengths.to_vec(), heads, longest }
    }

    /// Each sequence's first token, `[sequences, width]`.
    pub fn first<B: Backend>(&self, tokens: Tensor<B, 2>) -> Tensor<B, 2> {
        select_rows(tokens, starts(&self.lengths))
    }

    /// `[sequences, longest, width]`
    pub fn pad<B: Backend>(&self, tokens: Tensor<B, 2>) -> Tensor<B, 3> {
        let shape = [self.lengths.len(), self.longest, tokens.dims()[1]];
        select_rows(tokens, padded_rows(&self.lengths, self.longest).flatten()).reshape(shape)
    }

    pub fn key_bias<B: Backend>(&self, device: &B::Device) -> Tensor<B, 3> {
        key_bias(&self.lengths, self.longest, device)
    }
}

/// `[sequences, 1, longest]`: added to the scores, it hides the padding.
pub fn key_bias<B: Backend>(lengths: &[usize], longest: usize, device: &B::Device) -> Tensor<B, 3> {
    let bias = |&length: &usize| (0..longest).map(move |at| if at < length { 0.0 } else { MASKED });
    let bias: Vec<_> = lengths.iter().flat_map(bias).collect();
    Tensor::from_data(TensorData::new(bias, [lengths.len(), 1, longest]), device)
}

/// The rows of each sequence. Padding repeats its own last row, never another's.
pub fn padded_rows(
    lengths: &[usize],
    longest: usize,
) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    let rows = move |(start, &length): (usize, &usize)| {
        (0..longest).map(move |place| start + place.min(length - 1))
    };
    starts(lengths).into_iter().zip(lengths).map(rows)
}
