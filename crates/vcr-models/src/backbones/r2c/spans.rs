//! The queries or the responses of a batch, one per candidate, packed and padded.

use std::ops::Range;

use burn::prelude::*;
use vcr_data::batch::Padding;

use crate::layers::{exact_product, padded_rows, select_rows};

pub struct Spans<B: Backend> {
    pub lengths: Vec<usize>,
    /// `[candidates, longest, width]`. Padding repeats the last token.
    pub states: Tensor<B, 3>,
    /// `[candidates, longest]`
    pub mask: Tensor<B, 2, Bool>,
    padding: Padding,
}

impl<B: Backend> Spans<B> {
    /// `spans` are rows of `tokens`.
    pub fn new(tokens: Tensor<B, 2>, spans: &[Range<usize>], padding: Padding) -> Self {
        let (width, device) = (tokens.dims()[1], tokens.device());
        let lengths: Vec<_> = spans.iter().map(Range::len).collect();
        let longest = padding.round(lengths.iter().copied().fold(0, usize::max));
        let places = || {
            spans.iter().flat_map(|span| (span.start..).take(longest).map(|row| (row, span.end)))
        };
        let rows = places().map(|(row, end)| row.min(end - 1));
        let mask =
            TensorData::new(places().map(|(row, end)| row < end).collect(), [spans.len(), longest]);
        Self {
            states: select_rows(tokens, rows).reshape([spans.len(), longest, width]),
            mask: Tensor::from_data(mask, &device),
            lengths,
            padding,
        }
    }

    /// Each packed row's candidate and place, with any filler.
    fn places(&self) -> Vec<(usize, usize)> {
        let places = |(candidate, &length)| (0..length).map(move |place| (candidate, place));
        let mut places: Vec<_> = self.lengths.iter().enumerate().flat_map(places).collect();
        places.resize(self.padding.round(places.len()), (0, 0));
        places
    }

    pub fn owners(&self) -> Vec<usize> {
        self.places().into_iter().map(|(candidate, _)| candidate).collect()
    }

    /// From `[candidates, longest, width]` to `[tokens, width]`.
    pub fn pack(&self, padded: Tensor<B, 3>) -> Tensor<B, 2> {
        let longest = padded.dims()[1];
        let rows = self.places().into_iter().map(|(candidate, place)| candidate * longest + place);
        select_rows(padded.flatten(0, 1), rows)
    }

    /// The reverse of [`pack`](Self::pack).
    pub fn pad(&self, packed: Tensor<B, 2>) -> Tensor<B, 3> {
        let ([candidates, longest], width) = (self.mask.dims(), packed.dims()[1]);
        let rows = padded_rows(&self.lengths, longest).flatten();
        select_rows(packed, rows).reshape([candidates, longest, width])
    }

    /// The mean over each candidate's tokens, `[candidates, 1, width]`.
    pub fn mean(&self, padded: Tensor<B, 3>) -> Tensor<B, 3> {
        let real = self.mask.clone().float().unsqueeze_dim::<3>(1);
        exact_product(real.clone() / real.sum_dim(2), padded)
    }
}
