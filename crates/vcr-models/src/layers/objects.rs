//! The real objects of a batch, packed: in VCR, most of a padded object list is padding.

use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::{padded_rows, select_rows};

pub struct ObjectRows<B: Backend> {
    /// `[real objects, width]`, question by question and then any filler.
    pub vectors: Tensor<B, 2>,
    /// `[batch, objects]`
    pub mask: Tensor<B, 2, Bool>,
    to_padded: Vec<usize>,
}

impl<B: Backend> ObjectRows<B> {
    /// `embed` turns rows of features into their vectors.
    pub fn new(input: &TaskInput<B>, embed: impl FnOnce(Tensor<B, 2>) -> Tensor<B, 2>) -> Self {
        let objects = &input.objects;
        let most = objects.mask.dims()[1];
        Self {
            vectors: embed(Self::pack(input, objects.features.clone())),
            mask: objects.mask.clone(),
            to_padded: padded_rows(&objects.counts, most).flatten().collect(),
        }
    }

    /// From `[batch, objects, width]` to a row per real object.
    pub fn pack(input: &TaskInput<B>, padded: Tensor<B, 3>) -> Tensor<B, 2> {
        let firsts = (0..).step_by(padded.dims()[1]).zip(&input.objects.counts);
        let mut real: Vec<_> = firsts.flat_map(|(first, count)| first..first + count).collect();
        real.resize(input.padding.round(real.len()), 0);
        select_rows(padded.flatten(0, 1), real)
    }

    /// From a row per real object to `[batch, objects, width]`.
    pub fn pad(&self, rows: Tensor<B, 2>) -> Tensor<B, 3> {
        let ([batch, objects], width) = (self.mask.dims(), rows.dims()[1]);
        select_rows(rows, self.to_padded.iter().copied()).reshape([batch, objects, width])
    }
}
