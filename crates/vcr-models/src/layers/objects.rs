//! The real objects of a batch, packed: in VCR, most of a padded object list is padding.

use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::{indices, padded_rows};

pub struct ObjectRows<B: Backend> {
    /// `[real objects, width]`, question by question and then any filler.
    pub vectors: Tensor<B, 2>,
    /// `[batch, objects]`
    pub mask: Tensor<B, 2, Bool>,
    to_padded: Tensor<B, 1, Int>,
}

impl<B: Backend> ObjectRows<B> {
    /// `embed` turns rows of features into their vectors.
    pub fn new(input: &TaskInput<B>, embed: impl FnOnce(Tensor<B, 2>) -> Tensor<B, 2>) -> Self {
        let (objects, device) = (&input.objects, input.device());
        let most = objects.mask.dims()[1];
        Self {
            vectors: embed(Self::pack(input, objects.features.clone())),
            mask: objects.mask.clone(),
            to_padded: indices(padded_rows(&objects.counts, most).flatten(), &device),
        }
    }

    /// From `[batch, objects, width]` to a row per real object.
    pub fn pack(input: &TaskInput<B>, padded: Tensor<B, 3>) -> Tensor<B, 2> {
        let firsts = (0..).step_by(padded.dims()[1]).zip(&input.objects.counts);
        let mut real: Vec<_> = firsts.flat_map(|(first, count)| first..first + count).collect();
        real.resize(input.padding.round(real.len()), 0);
        padded.flatten::<2>(0, 1).select(0, indices(real, &input.device()))
    }

    /// From a row per real object to `[batch, objects, width]`.
    pub fn pad(&self, rows: Tensor<B, 2>) -> Tensor<B, 3> {
        let ([batch, objects], width) = (self.mask.dims(), rows.dims()[1]);
        rows.select(0, self.to_padded.clone()).reshape([batch, objects, width])
    }
}
