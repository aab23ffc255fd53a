//! Losses and metrics over lists of scored items. Each file holds one family's configuration and
//! its composed form, which is the reference for the fused kernels.

mod listwise;
mod mrr;
mod ndcg;
mod pairwise;
mod ranks;

use burn::nn::loss::Reduction;
use burn::prelude::*;

use crate::fused::{self, Op};
use crate::lists::{Lists, PerList, mask_or_all};
pub use listwise::{ListMleLossConfig, SoftmaxLossConfig};
pub use mrr::{ApproxMrrLossConfig, MrrConfig};
pub(crate) use ndcg::Ndcg;
pub use ndcg::{ApproxNdcgLossConfig, Gain, NdcgConfig};
pub(crate) use pairwise::Penalty;
pub use pairwise::{PairwiseHingeLossConfig, PairwiseLogisticLossConfig};
pub use ranks::approx_ranks;
pub(crate) use ranks::checked_alpha;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Formula {
    ApproxNdcg { alpha: f64, ndcg: Ndcg },
    ApproxMrr { alpha: f64 },
    ListMle,
    Softmax,
    Pairwise { penalty: Penalty, weights: Option<Ndcg> },
}

impl Formula {
    pub fn per_list<B: Backend>(
        self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Tensor<B, 2, Bool>,
    ) -> PerList<B> {
        if let Some(kernel) = fused::kernel::<B>(Op::Ranking(self), scores.dtype()) {
            return kernel.per_list([scores, labels], mask);
        }
        let lists = Lists::new(scores, labels, mask);
        match self {
            Self::ApproxNdcg { alpha, ndcg } => lists.one_each(-ndcg.smoothed(&lists, alpha)),
            Self::ApproxMrr { alpha } => lists.one_each(-mrr::smoothed(&lists, alpha)),
            Self::ListMle => lists.one_each(listwise::list_mle(&lists)),
            Self::Softmax => lists.one_each(listwise::softmax(&lists)),
            Self::Pairwise { penalty, weights } => pairwise::pairwise(&lists, penalty, weights),
        }
    }
}

fn checked_mask<B: Backend>(
    scores: &Tensor<B, 2>,
    labels: &Tensor<B, 2>,
    mask: Option<Tensor<B, 2, Bool>>,
) -> Tensor<B, 2, Bool> {
    assert_eq!(labels.dims(), scores.dims(), "there must be one label per score");
    mask_or_all(mask, scores.dims(), &scores.device())
}

/// Any ranking loss; lower is better. A configuration's `init` builds it, and gives its formula:
/// [`ApproxNdcgLossConfig`], [`ApproxMrrLossConfig`], [`ListMleLossConfig`],
/// [`SoftmaxLossConfig`], [`PairwiseLogisticLossConfig`] or [`PairwiseHingeLossConfig`].
///
/// Labels get no gradient. Padding has no effect, even if it holds NaN. f16 and bf16 scores are
/// computed in f32, and the result has their type again.
///
/// ```
/// use align_losses::{ListMleLossConfig, RankingLoss, SoftmaxLossConfig};
/// use burn::{nn::loss::Reduction, prelude::*};
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[0.0, 0.0, f32::NAN]], &device);
/// let labels = Tensor::from_floats([[1.0, 0.0, 0.0]], &device);
/// let mask = Tensor::from_data([[true, true, false]], &device);
///
/// let losses: [RankingLoss; 2] = [ListMleLossConfig::new().init(), SoftmaxLossConfig::new().init()];
/// for loss in losses {
///     let value = loss.forward(scores.clone(), labels.clone(), Some(mask.clone()), Reduction::Mean);
///     assert!((value.into_scalar() - 2f32.ln()).abs() < 1e-6);
/// }
/// ```
#[derive(Clone, Debug)]
pub struct RankingLoss(Formula);

impl RankingLoss {
    /// The loss of the batch. `Mean` and `Auto` divide the sum by the lists that have a real
    /// item or, for a pairwise loss, by the pairs. `BatchMean` divides it by all lists.
    ///
    /// # Shapes
    ///
    /// - scores, labels: `[lists, items]`
    /// - mask: `[lists, items]`, true for a real item
    /// - output: `[1]`
    ///
    /// # Panics
    ///
    /// If the shapes differ, or an axis is empty.
    pub fn forward<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Reduction,
    ) -> Tensor<B, 1> {
        let (dtype, mask) = (scores.dtype(), checked_mask(&scores, &labels, mask));
        self.0.per_list(scores, labels, mask).reduce(Some(reduction), dtype)
    }

    /// The loss of each list: for a pairwise loss the sum over its pairs, and 0 for a list that
    /// is all padding.
    ///
    /// # Shapes
    ///
    /// - inputs: as for [`forward`](Self::forward)
    /// - output: `[lists]`
    pub fn forward_no_reduction<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
    ) -> Tensor<B, 1> {
        let (dtype, mask) = (scores.dtype(), checked_mask(&scores, &labels, mask));
        self.0.per_list(scores, labels, mask).reduce(None, dtype)
    }
}

/// An exact metric, from [`NdcgConfig`] or [`MrrConfig`]; higher is better. It has no gradient.
///
/// Tied scores get the mean over all their orders, so a constant ranker cannot profit from the
/// order of its input. A NaN score makes its list's metric NaN.
#[derive(Clone, Debug)]
pub struct RankingMetric(Metric);

#[derive(Clone, Debug)]
enum Metric {
    Ndcg(Ndcg),
    Mrr,
}

impl RankingMetric {
    /// The metric of the batch. A mean counts the lists that have a real item.
    ///
    /// # Shapes
    ///
    /// As for [`RankingLoss::forward`].
    pub fn forward<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Reduction,
    ) -> Tensor<B, 1> {
        self.compute(scores, labels, mask, Some(reduction))
    }

    /// The metric of each list; 0 for one without a relevant item.
    ///
    /// # Shapes
    ///
    /// As for [`RankingLoss::forward_no_reduction`].
    pub fn forward_no_reduction<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
    ) -> Tensor<B, 1> {
        self.compute(scores, labels, mask, None)
    }

    fn compute<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Option<Reduction>,
    ) -> Tensor<B, 1> {
        let (dtype, mask) = (scores.dtype(), checked_mask(&scores, &labels, mask));
        let mut lists = Lists::new(scores.detach().set_require_grad(false), labels, mask);
        let is_nan = lists.scores.clone().is_nan();
        // Infinite scores then have differences, and still come before the padding.
        lists.scores =
            lists.scores.mask_fill(is_nan.clone(), 0.0).clamp(f32::MIN / 2.0, f32::MAX / 2.0);
        let values = match self.0 {
            Metric::Ndcg(ndcg) => ndcg.exact(&lists),
            Metric::Mrr => mrr::exact(&lists),
        };
        lists.one_each(values.mask_fill(is_nan.any_dim(1), f32::NAN)).reduce(reduction, dtype)
    }
}
