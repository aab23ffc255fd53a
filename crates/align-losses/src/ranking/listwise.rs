//! Losses on a softmax over the list.

use burn::prelude::*;

use super::ranks::comes_before;
use super::{Formula, RankingLoss};
use crate::lists::{Lists, indicator, largest};

/// ListMLE (Xia et al., 2008): how unlikely the labels' order is under a Plackett–Luce model.
/// Items with equal labels keep their order in the list, so shuffle it if that order means nothing.
///
/// ```text
/// L = Σ_k [ln Σ_{m≥k} exp(s_(m)) − s_(k)]        s_(k): the score with the k-th largest label
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::from_floats([[1.5, 0.3]], &device);
/// let labels = Tensor::from_floats([[2.0, 1.0]], &device);
/// let loss = align_losses::ListMleLossConfig::new().init();
/// assert!((loss.forward_no_reduction(scores, labels, None).into_scalar() - 0.2633).abs() < 1e-4);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ListMleLossConfig {}

impl ListMleLossConfig {
    /// Builds the loss.
    pub fn init(&self) -> RankingLoss {
        RankingLoss(Formula::ListMle)
    }
}

/// The softmax cross-entropy, with the labels as they are and not normalised.
///
/// ```text
/// L = −Σ_i t_i ln softmax(s)_i
/// ```
///
/// ```
/// use burn::prelude::*;
///
/// let device = Default::default();
/// let scores = Tensor::<burn_flex::Flex, 2>::zeros([1, 4], &device);
/// let labels = Tensor::from_floats([[0.0, 1.0, 0.0, 0.0]], &device);
/// let loss = align_losses::SoftmaxLossConfig::new().init();
/// assert!((loss.forward_no_reduction(scores, labels, None).into_scalar() - 4f32.ln()).abs() < 1e-6);
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct SoftmaxLossConfig {}

impl SoftmaxLossConfig {
    /// Builds the loss.
    pub fn init(&self) -> RankingLoss {
        RankingLoss(Formula::Softmax)
    }
}

pub(super) fn softmax<B: Backend>(Lists { scores, labels, mask }: &Lists<B>) -> Tensor<B, 2> {
    let (best, log_sum) = log_sum_exp(scores.clone(), mask.clone());
    ((best - scores.clone() + log_sum) * labels.clone()).sum_dim(1)
}

pub(super) fn list_mle<B: Backend>(Lists { scores, labels, mask }: &Lists<B>) -> Tensor<B, 2> {
    let placed = comes_before(labels.clone());
    let pairs = placed.shape();
    let remaining =
        placed.bool_not().bool_and(mask.clone().unsqueeze_dim::<3>(1).expand(pairs.clone()));
    let (best, log_sum) =
        log_sum_exp(scores.clone().unsqueeze_dim::<3>(1).expand(pairs), remaining);
    let terms = best.squeeze_dim::<2>(2) - scores.clone() + log_sum.squeeze_dim(2);
    (terms * indicator(mask.clone(), scores)).sum_dim(1)
}

/// `ln Σ exp` over the last axis in two parts, the largest value and the rest, so that the rest
/// is not rounded away. Both are 0 for no values.
fn log_sum_exp<B: Backend, const D: usize>(
    values: Tensor<B, D>,
    mask: Tensor<B, D, Bool>,
) -> (Tensor<B, D>, Tensor<B, D>) {
    let best = largest(values.clone(), mask.clone());
    let sums = (values - best.clone()).mask_fill(mask.bool_not(), -1e4).exp().sum_dim(D - 1);
    (best, sums.clone().mask_fill(sums.equal_elem(0.0), 1.0).log())
}
