//! Smoothed and exact ranks.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use crate::fused::{self, Op};
use crate::lists::{cast, clean, differences, indicator, mask_or_all, positions};

/// The smoothed rank of each item (Qin, Liu and Li, 2010), from which to build other losses. It
/// tends to the exact rank as α grows, and is 1 on padding.
///
/// ```text
/// r_i = 1 + Σ_{j≠i} σ(α (s_j − s_i))
/// ```
///
/// # Shapes
///
/// - scores, mask and output: `[lists, items]`
///
/// # Panics
///
/// If the shapes differ, an axis is empty, or α is not positive.
///
/// ```
/// use burn::prelude::*;
///
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[0.0, 9.0, 0.0]], &Default::default());
/// let ranks = align_losses::approx_ranks(scores, None, 10.0);
/// assert_eq!(ranks.into_data().to_vec::<f32>().unwrap(), [2.5, 1.0, 2.5]);
/// ```
pub fn approx_ranks<B: Backend>(
    scores: Tensor<B, 2>,
    mask: Option<Tensor<B, 2, Bool>>,
    alpha: f64,
) -> Tensor<B, 2> {
    let (dtype, mask) = (scores.dtype(), mask_or_all(mask, scores.dims(), &scores.device()));
    if let Some(kernel) = fused::kernel::<B>(Op::Ranks { alpha: checked_alpha(alpha) }, dtype) {
        return cast(kernel.run([scores], mask).swap_remove(0), dtype);
    }
    let scores = clean(scores, &mask);
    let others = indicator(differences(positions(&scores)).not_equal_elem(0.0), &scores);
    let rivals = others * indicator(mask.clone(), &scores).unsqueeze_dim(1);
    let ranks = (sigmoid(differences(scores) * -alpha) * rivals).sum_dim(2).squeeze_dim(2) + 1.0;
    cast(ranks.mask_fill(mask.bool_not(), 1.0), dtype)
}

pub(crate) fn checked_alpha(alpha: f64) -> f64 {
    assert!(alpha > 0.0 && alpha.is_finite(), "alpha must be positive, got {alpha}");
    alpha
}

/// True at `[list, i, j]` if item j comes before item i by falling key, and then by position.
pub(super) fn comes_before<B: Backend>(keys: Tensor<B, 2>) -> Tensor<B, 3, Bool> {
    let (earlier, leads) = (differences(positions(&keys)), differences(keys.detach()));
    let earlier = earlier.greater_elem(0.0).expand(leads.shape());
    leads.clone().lower_elem(0.0).bool_or(leads.equal_elem(0.0).bool_and(earlier))
}

/// Each item's place in that order among the real items, from 1.
pub(super) fn places<B: Backend>(keys: Tensor<B, 2>, mask: Tensor<B, 2, Bool>) -> Tensor<B, 2> {
    let real = indicator(mask, &keys).unsqueeze_dim::<3>(1);
    (indicator(comes_before(keys), &real) * real).sum_dim(2).squeeze_dim(2) + 1.0
}
