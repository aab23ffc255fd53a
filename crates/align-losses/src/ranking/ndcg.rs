//! Normalised discounted cumulative gain, exact and smoothed.

use std::f64::consts::LN_2;

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp::Add;
use burn::tensor::activation::sigmoid;

use super::{Formula, Metric, RankingLoss, RankingMetric, approx_ranks, checked_alpha};
use crate::lists::{Lists, indicator, largest, positions};

/// What an item with label `t` is worth. NDCG is a ratio, so each list's gains are scaled by its
/// largest, and no label is too large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gain {
    /// `G(t) = 2^t − 1`, and 0 for a negative label.
    Pow2,
    /// `G(t) = e^t`
    Exp,
}

/// The exact NDCG or NDCG@k, as a metric or as LambdaRank's weights.
///
/// ```text
/// NDCG = Σ_i G(t_i) D(rank_i) / Σ_k G(t_(k)) D(k)        t_(k): the k-th largest label
/// D(r) = 1 / log2(1 + r), and 0 for r > top
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let tied = Tensor::<burn_flex::Flex, 2>::from_floats([[0.3, 0.3]], &device);
/// let labels = Tensor::from_floats([[1.0, 0.0]], &device);
/// let ndcg = align_losses::NdcgConfig::new().with_top(Some(1)).init();
/// assert_eq!(ndcg.forward_no_reduction(tied, labels, None).into_scalar(), 0.5);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct NdcgConfig {
    /// The gain function.
    #[config(default = "Gain::Pow2")]
    pub gain: Gain,
    /// The k of NDCG@k; `None` for the whole list.
    pub top: Option<usize>,
}

impl NdcgConfig {
    /// Builds the metric.
    ///
    /// # Panics
    ///
    /// If `top` is 0.
    pub fn init(&self) -> RankingMetric {
        RankingMetric(Metric::Ndcg(Ndcg::new(self.gain, self.top)))
    }
}

/// Minus the smoothed NDCG: [`NdcgConfig`]'s formula on the ranks `r` of [`approx_ranks`].
///
/// ```text
/// L = −Σ_i G(t_i) / log2(1 + r_i) / ideal DCG
/// ```
///
/// With `top` = k and more than k items, each term is multiplied by `σ(α (m − r_i))`, as in Rax.
/// `m` is the mean of the k-th and the next smallest `r`, and gets no gradient.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[3.0, 1.0, 2.0]], &device);
/// let labels = Tensor::from_floats([[2.0, 0.0, 1.0]], &device);
/// let loss = align_losses::ApproxNdcgLossConfig::new().init();
/// assert!(loss.forward_no_reduction(scores, labels, None).into_scalar() < -0.999);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ApproxNdcgLossConfig {
    /// Steepness α of the smoothed rank.
    #[config(default = 10.0)]
    pub alpha: f64,
    /// The gain function.
    #[config(default = "Gain::Pow2")]
    pub gain: Gain,
    /// The k of NDCG@k; `None` for the whole list.
    pub top: Option<usize>,
}

impl ApproxNdcgLossConfig {
    /// Builds the loss.
    ///
    /// # Panics
    ///
    /// If `alpha` is not positive, or `top` is 0.
    pub fn init(&self) -> RankingLoss {
        let ndcg = Ndcg::new(self.gain, self.top);
        RankingLoss(Formula::ApproxNdcg { alpha: checked_alpha(self.alpha), ndcg })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ndcg {
    pub gain: Gain,
    /// `usize::MAX` for the whole list.
    pub top: usize,
}

impl Ndcg {
    pub fn new(gain: Gain, top: Option<usize>) -> Self {
        assert_ne!(top, Some(0), "top must be at least 1, or None for the whole list");
        Self { gain, top: top.unwrap_or(usize::MAX) }
    }

    /// Each item's gain divided by its list's ideal DCG.
    pub(super) fn shares<B: Backend>(self, lists: &Lists<B>) -> Tensor<B, 2> {
        let labels = lists.labels.clone();
        let best = largest(labels.clone(), lists.mask.clone());
        let gains = match self.gain {
            Gain::Pow2 => {
                let best = best.clamp_min(0.0);
                let gains = ((labels.clone() - best.clone()) * LN_2).exp() - (best * -LN_2).exp();
                gains.mask_fill(labels.lower_equal_elem(0.0), 0.0)
            }
            Gain::Exp => (labels - best).exp().mask_fill(lists.mask.clone().bool_not(), 0.0),
        };
        let ideal =
            (gains.clone().sort_descending(1) * self.discounts(positions(&gains))).sum_dim(1);
        gains / ideal.clone().mask_fill(ideal.equal_elem(0.0), 1.0)
    }

    /// The discounts of exact ranks.
    pub(super) fn discounts<B: Backend>(self, places: Tensor<B, 2>) -> Tensor<B, 2> {
        discount(places.clone()).mask_fill(places.greater_elem(self.top as f64), 0.0)
    }

    pub(super) fn smoothed<B: Backend>(self, lists: &Lists<B>, alpha: f64) -> Tensor<B, 2> {
        let ranks = approx_ranks(lists.scores.clone(), Some(lists.mask.clone()), alpha);
        let mut terms = self.shares(lists) * discount(ranks.clone());
        let items = ranks.dims()[1];
        if self.top < items {
            let padding_last =
                ranks.clone().detach().mask_fill(lists.mask.clone().bool_not(), items as f64 + 1.0);
            let edge = padding_last.sort(1).narrow(1, self.top - 1, 2).mean_dim(1);
            let is_short =
                indicator(lists.mask.clone(), &ranks).sum_dim(1).lower_equal_elem(self.top as f64);
            let is_short = is_short.expand(ranks.shape());
            terms = terms * sigmoid((edge - ranks) * alpha).mask_fill(is_short, 1.0);
        }
        terms.sum_dim(1)
    }

    pub(super) fn exact<B: Backend>(self, lists: &Lists<B>) -> Tensor<B, 2> {
        let padding_last = lists.scores.clone().mask_fill(lists.mask.clone().bool_not(), f32::MIN);
        let (sorted, order) = padding_last.sort_descending_with_indices(1);
        let shares = mean_over_ties(self.shares(lists).gather(1, order), sorted.clone());
        (shares * self.discounts(positions(&sorted))).sum_dim(1)
    }
}

fn discount<B: Backend>(ranks: Tensor<B, 2>) -> Tensor<B, 2> {
    (ranks.log1p() / LN_2).recip()
}

/// Replaces each value by the mean over its run of equal `sorted` keys.
fn mean_over_ties<B: Backend>(values: Tensor<B, 2>, sorted: Tensor<B, 2>) -> Tensor<B, 2> {
    let items = sorted.dims()[1];
    let previous = Tensor::cat(vec![sorted.clone().narrow(1, 0, 1), sorted.clone()], 1);
    let runs = previous.narrow(1, 0, items).not_equal(sorted).int().cumsum(1);
    let total = |values: Tensor<B, 2>| {
        values.zeros_like().scatter(1, runs.clone(), values, Add).gather(1, runs.clone())
    };
    total(values.clone()) / total(values.ones_like())
}
