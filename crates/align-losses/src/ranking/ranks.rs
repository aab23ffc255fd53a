//! Smoothed ranks.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use crate::lists::{clean, indicator, mask_or_all};

/// The smoothed rank `r_i = 1 + Σ_{j≠i} σ(α (s_j − s_i))` of each item (Qin et al., 2010).
///
/// # Shapes
///
/// - scores, mask and output: `[lists, items]`
pub fn approx_ranks<B: Backend>(
    scores: Tensor<B, 2>,
    mask: Option<Tensor<B, 2, Bool>>,
    alpha: f64,
) -> Tensor<B, 2> {
    let mask = mask_or_all(mask, scores.dims(), &scores.device());
    let scores = clean(scores, &mask);
    let [lists, items] = scores.dims();
    let device = scores.device();
    let others = Tensor::<B, 2, Bool>::diag_mask([items, items], 0, &device).unsqueeze::<3>();
    let rivals = indicator(others, &scores) * indicator(mask.clone(), &scores).unsqueeze_dim(1);
    let leads = scores.clone().unsqueeze_dim::<3>(1) - scores.unsqueeze_dim(2);
    let ranks = (sigmoid(leads * alpha) * rivals).sum_dim(2) + 1.0;
    ranks.reshape([lists, items]).mask_fill(mask.bool_not(), 1.0)
}
