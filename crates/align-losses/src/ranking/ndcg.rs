//! Normalised discounted cumulative gain.

use std::f64::consts::LN_2;

use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::FloatDType;

use super::{RankingLoss, approx_ranks};
use crate::lists::{Lists, indicator, mask_or_all, reduce};

/// What an item with label `t` is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gain {
    /// `2^t − 1`
    Pow2,
    /// `e^t`
    Exp,
}

/// Configuration of an [`ApproxNdcgLoss`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ApproxNdcgLossConfig {
    /// Steepness α of the smoothed rank.
    #[config(default = 10.0)]
    pub alpha: f64,
    /// The gain function.
    #[config(default = "Gain::Pow2")]
    pub gain: Gain,
}

impl ApproxNdcgLossConfig {
    /// Builds the loss.
    pub fn init(&self) -> ApproxNdcgLoss {
        ApproxNdcgLoss(self.clone())
    }
}

/// Minus the smoothed NDCG, `−Σ_i G(t_i) / log2(1 + r_i) / ideal DCG`.
#[derive(Clone, Debug)]
pub struct ApproxNdcgLoss(ApproxNdcgLossConfig);

impl RankingLoss for ApproxNdcgLoss {
    fn forward<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Reduction,
    ) -> Tensor<B, 1> {
        let mask = mask_or_all(mask, scores.dims(), &scores.device());
        let counted = mask.clone().any_dim(1).squeeze_dim(1);
        let values = -approx_ndcg(Lists::new(scores, labels, mask), self.0.alpha, self.0.gain);
        let weights = indicator(counted, &values);
        reduce(values, weights, reduction)
    }
}

pub(crate) fn approx_ndcg<B: Backend>(lists: Lists<B>, alpha: f64, gain: Gain) -> Tensor<B, 1> {
    let Lists { scores, labels, mask } = lists;
    let items = scores.dims()[1] as i64;
    // NDCG is a ratio, so gains may be scaled to stay finite for large labels.
    let top = labels.clone().max_dim(1).clamp_min(0.0);
    let gains = match gain {
        Gain::Pow2 => ((labels - top.clone()) * LN_2).exp() - (top * -LN_2).exp(),
        Gain::Exp => (labels - top).exp(),
    }
    .mask_fill(mask.clone().bool_not(), 0.0);
    let places = Tensor::<B, 1, Int>::arange(1..items + 1, &gains.device())
        .float()
        .cast(FloatDType::from(gains.dtype()))
        .unsqueeze();
    let dcg = |gains: Tensor<B, 2>, ranks: Tensor<B, 2>| (gains / ranks.log1p()).sum_dim(1);
    let ideal = dcg(gains.clone().sort_descending(1), places);
    let ideal = ideal.clone().mask_fill(ideal.equal_elem(0.0), 1.0);
    (dcg(gains, approx_ranks(scores, Some(mask), alpha)) / ideal).squeeze_dim(1)
}
