//! How packed tokens map to padded sequences and back.

use std::cell::OnceCell;

use burn::prelude::*;
use vcr_data::batch::Padding;

use super::{indices, starts};

/// Low enough that its exponential is exactly 0, and within the range of f16.
const MASKED: f32 = -10_000.0;

/// Sequences that lie one after another in `[tokens, width]`, followed by any filler.
pub struct Packing<B: Backend> {
    pub lengths: Vec<usize>,
    pub heads: usize,
    tokens: usize,
    longest: usize,
    device: B::Device,
    to_padded: Tensor<B, 1, Int>,
    /// `[sequences, 1, longest]`: added to the scores, it hides the padding.
    pub key_bias: Tensor<B, 3>,
    /// To per-head sequences and back, which a kernel never needs.
    by_head: OnceCell<[Tensor<B, 1, Int>; 2]>,
}

impl<B: Backend> Packing<B> {
    /// Sequences are padded to `at_least`.
    pub fn new(
        lengths: &[usize],
        at_least: usize,
        heads: usize,
        padding: Padding,
        device: &B::Device,
    ) -> Self {
        let longest = padding.round(lengths.iter().copied().fold(at_least, usize::max));
        let bias =
            |&length: &usize| (0..longest).map(move |at| if at < length { 0.0 } else { MASKED });
        let bias: Vec<_> = lengths.iter().flat_map(bias).collect();
        Self {
            lengths: lengths.to_vec(),
            heads,
            tokens: padding.round(lengths.iter().sum()),
            longest,
            device: device.clone(),
            to_padded: indices(padded_rows(lengths, longest).flatten(), device),
            key_bias: Tensor::from_data(TensorData::new(bias, [lengths.len(), 1, longest]), device),
            by_head: OnceCell::new(),
        }
    }

    /// Each sequence's first token, `[sequences, width]`.
    pub fn first(&self, tokens: Tensor<B, 2>) -> Tensor<B, 2> {
        tokens.select(0, indices(starts(&self.lengths), &self.device))
    }

    /// `[sequences, longest, width]`
    pub fn pad(&self, tokens: Tensor<B, 2>) -> Tensor<B, 3> {
        let width = tokens.dims()[1];
        tokens.select(0, self.to_padded.clone()).reshape([self.lengths.len(), self.longest, width])
    }

    /// `[sequences, heads, longest, width / heads]`
    pub fn pad_heads(&self, tokens: Tensor<B, 2>) -> Tensor<B, 4> {
        let width = tokens.dims()[1] / self.heads;
        let rows = tokens.reshape([self.tokens * self.heads, width]);
        let shape = [self.lengths.len(), self.heads, self.longest, width];
        rows.select(0, self.by_head()[0].clone()).reshape(shape)
    }

    /// The reverse of [`pad_heads`](Self::pad_heads).
    pub fn pack_heads(&self, padded: Tensor<B, 4>) -> Tensor<B, 2> {
        let width = self.heads * padded.dims()[3];
        padded.flatten::<2>(0, 2).select(0, self.by_head()[1].clone()).reshape([self.tokens, width])
    }

    fn by_head(&self) -> &[Tensor<B, 1, Int>; 2] {
        self.by_head.get_or_init(|| {
            let (mut to_padded, mut to_packed) = (Vec::new(), vec![0; self.tokens * self.heads]);
            for (tokens, &length) in padded_rows(&self.lengths, self.longest).zip(&self.lengths) {
                for head in 0..self.heads {
                    for (place, token) in tokens.clone().enumerate() {
                        if place < length {
                            to_packed[token * self.heads + head] = to_padded.len();
                        }
                        to_padded.push(token * self.heads + head);
                    }
                }
            }
            [to_padded, to_packed].map(|rows| indices(rows, &self.device))
        })
    }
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
