//! Padded lists, cleaned once so that no loss has to think about padding or precision.

use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};

/// Scores and labels `[lists, items]` in at least f32, with zeros on the padding.
pub(crate) struct Lists<B: Backend> {
    pub scores: Tensor<B, 2>,
    pub labels: Tensor<B, 2>,
    pub mask: Tensor<B, 2, Bool>,
}

impl<B: Backend> Lists<B> {
    pub fn new(scores: Tensor<B, 2>, labels: Tensor<B, 2>, mask: Tensor<B, 2, Bool>) -> Self {
        let scores = clean(scores, &mask);
        let labels = clean(labels.detach(), &mask).cast(FloatDType::from(scores.dtype()));
        Self { scores, labels, mask }
    }
}

pub(crate) fn mask_or_all<B: Backend>(
    mask: Option<Tensor<B, 2, Bool>>,
    dims: [usize; 2],
    device: &B::Device,
) -> Tensor<B, 2, Bool> {
    let mask = mask.unwrap_or_else(|| Tensor::<B, 2, Bool>::full(dims, true, device));
    assert_eq!(mask.dims(), dims, "the mask must have one entry per item");
    mask
}

/// Filling, unlike multiplying, also removes NaN and infinity.
pub(crate) fn clean<B: Backend>(values: Tensor<B, 2>, mask: &Tensor<B, 2, Bool>) -> Tensor<B, 2> {
    widen(values).mask_fill(mask.clone().bool_not(), 0.0)
}

pub(crate) fn widen<B: Backend, const D: usize>(values: Tensor<B, D>) -> Tensor<B, D> {
    match values.dtype() {
        DType::F16 | DType::BF16 => values.cast(FloatDType::F32),
        _ => values,
    }
}

/// 1 where `mask` holds and 0 elsewhere, in the precision of `like`.
pub(crate) fn indicator<B: Backend, const D: usize, const E: usize>(
    mask: Tensor<B, D, Bool>,
    like: &Tensor<B, E>,
) -> Tensor<B, D> {
    mask.float().cast(FloatDType::from(like.dtype()))
}

/// Reduces one value per list; a mean divides by the sum of `weights`.
pub(crate) fn reduce<B: Backend>(
    values: Tensor<B, 1>,
    weights: Tensor<B, 1>,
    reduction: Reduction,
) -> Tensor<B, 1> {
    match reduction {
        Reduction::Sum => values.sum(),
        Reduction::BatchMean => values.mean(),
        Reduction::Mean | Reduction::Auto => values.sum() / weights.sum().clamp_min(1.0),
    }
}
