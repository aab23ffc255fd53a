//! Padded lists, cleaned once so that no loss has to think about padding or precision.

use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};

use crate::{Path, path};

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

    /// Counts each list that has a real item.
    pub fn one_each(&self, values: Tensor<B, 2>) -> PerList<B> {
        let counts = indicator(self.mask.clone(), &values).sum_dim(1).clamp_max(1.0);
        PerList { values, counts }
    }
}

/// A value for each list, and how many terms it adds to a mean. Both are `[lists, 1]`.
pub(crate) struct PerList<B: Backend> {
    pub values: Tensor<B, 2>,
    pub counts: Tensor<B, 2>,
}

impl<B: Backend> PerList<B> {
    /// Without a reduction, the values themselves.
    pub fn reduce(self, reduction: Option<Reduction>, dtype: DType) -> Tensor<B, 1> {
        let Self { values, counts } = self;
        let reduced = match reduction {
            None => values.squeeze_dim(1),
            Some(Reduction::Sum) => values.sum(),
            Some(Reduction::BatchMean) => values.mean(),
            // The counts are at hand on the CPU, where each step of Burn's graph shows in the time.
            Some(Reduction::Mean | Reduction::Auto) if path::<B>() == Path::FusedCpu => {
                values.sum() / counts.sum().into_scalar().elem::<f64>().max(1.0)
            }
            Some(Reduction::Mean | Reduction::Auto) => values.sum() / counts.sum().clamp_min(1.0),
        };
        cast(reduced, dtype)
    }
}

pub(crate) fn mask_or_all<B: Backend>(
    mask: Option<Tensor<B, 2, Bool>>,
    dims: [usize; 2],
    device: &B::Device,
) -> Tensor<B, 2, Bool> {
    assert!(!dims.contains(&0), "expected at least one list and one item, got {dims:?}");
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
        DType::F64 => values,
        _ => cast(values, DType::F32),
    }
}

/// Adds no step to the autodiff graph if there is nothing to do.
pub(crate) fn cast<B: Backend, const D: usize>(values: Tensor<B, D>, dtype: DType) -> Tensor<B, D> {
    if values.dtype() == dtype { values } else { values.cast(FloatDType::from(dtype)) }
}

/// 1 where `mask` holds and 0 elsewhere, in the precision of `like`.
pub(crate) fn indicator<B: Backend, const D: usize, const E: usize>(
    mask: Tensor<B, D, Bool>,
    like: &Tensor<B, E>,
) -> Tensor<B, D> {
    cast(mask.float(), like.dtype())
}

/// Each list's largest value where `mask` holds, without gradient; 0 if it holds nowhere.
pub(crate) fn largest<B: Backend, const D: usize>(
    values: Tensor<B, D>,
    mask: Tensor<B, D, Bool>,
) -> Tensor<B, D> {
    let largest = values.detach().mask_fill(mask.bool_not(), f32::MIN).max_dim(D - 1);
    largest.clone().mask_fill(largest.equal_elem(f32::MIN), 0.0)
}

/// `1, 2, …` for the items of `like`, as `[1, items]`.
pub(crate) fn positions<B: Backend>(like: &Tensor<B, 2>) -> Tensor<B, 2> {
    let numbers = Tensor::<B, 1, Int>::arange(1..like.dims()[1] as i64 + 1, &like.device());
    numbers.cast(FloatDType::from(like.dtype())).unsqueeze()
}

/// `x_i − x_j` at `[list, i, j]`.
pub(crate) fn differences<B: Backend>(values: Tensor<B, 2>) -> Tensor<B, 3> {
    values.clone().unsqueeze_dim::<3>(2) - values.unsqueeze_dim(1)
}
