//! Losses over lists of scored items.

mod ndcg;
mod ranks;

use burn::nn::loss::Reduction;
use burn::prelude::*;

pub(crate) use ndcg::approx_ndcg;
pub use ndcg::{ApproxNdcgLoss, ApproxNdcgLossConfig, Gain};
pub use ranks::approx_ranks;

/// The one signature of every ranking loss.
pub trait RankingLoss {
    /// The loss of the batch.
    fn forward<B: Backend>(
        &self,
        scores: Tensor<B, 2>,
        labels: Tensor<B, 2>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Reduction,
    ) -> Tensor<B, 1>;
}
