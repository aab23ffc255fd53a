//! Losses on each pair of items with different labels.

use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, relu};

use super::ranks::places;
use super::{Formula, Ndcg, NdcgConfig, RankingLoss};
use crate::lists::{Lists, PerList, differences, indicator};

/// The pairwise logistic loss of RankNet or, with weights, LambdaRank.
///
/// ```text
/// L = Σ_{t_i > t_j} w_ij ln(1 + exp(−(s_i − s_j)))
/// ```
///
/// `w_ij` is 1 or, with `lambda_rank`, the change in that NDCG if i and j swapped places:
/// `|G(t_i) − G(t_j)| |D(rank_i) − D(rank_j)| / ideal DCG`. There, tied scores keep their order in
/// the list. The weights get no gradient. They are not multiplied by the list's padded length, as
/// Rax's are.
///
/// ```
/// use align_losses::{NdcgConfig, PairwiseLogisticLossConfig};
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::zeros([1, 2], &device);
/// let labels = Tensor::from_floats([[0.0, 1.0]], &device);
/// let loss = PairwiseLogisticLossConfig::new().with_lambda_rank(Some(NdcgConfig::new())).init();
/// let expected = (1.0 - 1.0 / 3f32.log2()) * 2f32.ln();
/// assert!((loss.forward_no_reduction(scores, labels, None).into_scalar() - expected).abs() < 1e-6);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct PairwiseLogisticLossConfig {
    /// Weights each pair by its effect on this NDCG.
    pub lambda_rank: Option<NdcgConfig>,
}

impl PairwiseLogisticLossConfig {
    /// Builds the loss.
    pub fn init(&self) -> RankingLoss {
        Penalty::Logistic.weighted(&self.lambda_rank)
    }
}

/// The pairwise hinge loss, with the weights of [`PairwiseLogisticLossConfig`].
///
/// ```text
/// L = Σ_{t_i > t_j} w_ij max(0, 1 − (s_i − s_j))
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[0.75, 0.5]], &device);
/// let labels = Tensor::from_floats([[1.0, 0.0]], &device);
/// let loss = align_losses::PairwiseHingeLossConfig::new().init();
/// assert_eq!(loss.forward_no_reduction(scores, labels, None).into_scalar(), 0.75);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct PairwiseHingeLossConfig {
    /// Weights each pair by its effect on this NDCG.
    pub lambda_rank: Option<NdcgConfig>,
}

impl PairwiseHingeLossConfig {
    /// Builds the loss.
    pub fn init(&self) -> RankingLoss {
        Penalty::Hinge.weighted(&self.lambda_rank)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Penalty {
    Logistic,
    Hinge,
}

impl Penalty {
    fn weighted(self, weights: &Option<NdcgConfig>) -> RankingLoss {
        let weights = weights.as_ref().map(|ndcg| Ndcg::new(ndcg.gain, ndcg.top));
        RankingLoss(Formula::Pairwise { penalty: self, weights })
    }
}

pub(super) fn pairwise<B: Backend>(
    lists: &Lists<B>,
    penalty: Penalty,
    weights: Option<Ndcg>,
) -> PerList<B> {
    let Lists { scores, labels, mask } = lists;
    let real = indicator(mask.clone(), scores);
    let pairs = indicator(differences(labels.clone()).greater_elem(0.0), scores)
        * real.clone().unsqueeze_dim::<3>(1)
        * real.unsqueeze_dim(2);
    let leads = differences(scores.clone());
    let mut terms = pairs.clone()
        * match penalty {
            Penalty::Logistic => -log_sigmoid(leads),
            Penalty::Hinge => relu(1.0 - leads),
        };
    if let Some(ndcg) = weights {
        let discounts = ndcg.discounts(places(scores.clone(), mask.clone()));
        terms = terms * (differences(ndcg.shares(lists)) * differences(discounts)).abs();
    }
    let total = |terms: Tensor<B, 3>| terms.sum_dim(2).sum_dim(1).squeeze_dim(2);
    PerList { values: total(terms), counts: total(pairs) }
}
