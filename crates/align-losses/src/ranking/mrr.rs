//! The reciprocal rank of the first relevant item, exact and smoothed.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use super::{Formula, Metric, RankingLoss, RankingMetric, checked_alpha};
use crate::lists::{Lists, indicator, largest, positions};

/// The exact mean reciprocal rank. An item is relevant if its label is at least 1.
///
/// ```text
/// RR = max over relevant i of 1 / rank_i
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let tied = Tensor::<burn_flex::Flex, 2>::from_floats([[0.3, 0.3]], &device);
/// let labels = Tensor::from_floats([[1.0, 0.0]], &device);
/// let mrr = align_losses::MrrConfig::new().init();
/// assert_eq!(mrr.forward_no_reduction(tied, labels, None).into_scalar(), 0.75);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct MrrConfig {}

impl MrrConfig {
    /// Builds the metric.
    pub fn init(&self) -> RankingMetric {
        RankingMetric(Metric::Mrr)
    }
}

/// Minus the smoothed MRR: [`MrrConfig`]'s formula on the ranks `r` of
/// [`approx_ranks`](crate::approx_ranks). Relevant items that tie for the lead share its gradient.
///
/// ```text
/// L = −max over relevant i of 1 / r_i
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[1.0, 9.0]], &device);
/// let labels = Tensor::from_floats([[1.0, 0.0]], &device);
/// let loss = align_losses::ApproxMrrLossConfig::new().init();
/// assert_eq!(loss.forward_no_reduction(scores, labels, None).into_scalar(), -0.5);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ApproxMrrLossConfig {
    /// Steepness α of the smoothed rank.
    #[config(default = 10.0)]
    pub alpha: f64,
}

impl ApproxMrrLossConfig {
    /// Builds the loss.
    ///
    /// # Panics
    ///
    /// If `alpha` is not positive.
    pub fn init(&self) -> RankingLoss {
        RankingLoss(Formula::ApproxMrr { alpha: checked_alpha(self.alpha) })
    }
}

/// Either rank falls as the score rises, so only the relevant items with the best score matter.
struct Leaders<B: Backend> {
    /// Each item's score less theirs.
    leads: Tensor<B, 2>,
    /// 1 for each of them.
    members: Tensor<B, 2>,
    /// 1 for each other real item.
    rivals: Tensor<B, 2>,
    /// `[lists, 1]`
    count: Tensor<B, 2>,
}

impl<B: Backend> Leaders<B> {
    fn new(Lists { scores, labels, mask }: &Lists<B>) -> Self {
        let is_relevant = labels.clone().greater_equal_elem(1.0);
        let best = largest(scores.clone(), is_relevant.clone()).expand(scores.shape());
        let members = indicator(scores.clone().equal(best.clone()).bool_and(is_relevant), scores);
        Self {
            leads: scores.clone() - best,
            rivals: indicator(mask.clone(), scores) - members.clone(),
            count: members.clone().sum_dim(1),
            members,
        }
    }
}

pub(super) fn smoothed<B: Backend>(lists: &Lists<B>, alpha: f64) -> Tensor<B, 2> {
    let Leaders { leads, members, rivals, count } = Leaders::new(lists);
    // This is 0, and carries the leaders' gradient.
    let own = (leads.clone() * members).sum_dim(1) / count.clone().clamp_min(1.0);
    let ranks = (sigmoid((leads - own) * alpha) * rivals).sum_dim(1) + (count.clone() + 1.0) / 2.0;
    count.clamp_max(1.0) / ranks
}

pub(super) fn exact<B: Backend>(lists: &Lists<B>) -> Tensor<B, 2> {
    let Leaders { leads, rivals, count, .. } = Leaders::new(lists);
    let rivals = |are: Tensor<B, 2, Bool>| (indicator(are, &leads) * rivals.clone()).sum_dim(1);
    let (above, tied) =
        (rivals(leads.clone().greater_elem(0.0)), rivals(leads.clone().equal_elem(0.0)));
    // The chance that a random order of the tie begins with k rivals, each of which moves the
    // first relevant item one place down.
    let k = positions(&leads);
    let left = (tied - k.clone() + 1.0).clamp_min(0.0);
    let delayed = (left.clone() / (left + count.clone()).clamp_min(1.0)).cumprod(1);
    let place = above.clone() + k;
    let lost = (delayed / (place.clone() * (place + 1.0))).sum_dim(1);
    ((above + 1.0).recip() - lost) * count.clamp_max(1.0)
}
