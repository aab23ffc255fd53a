#![doc = include_str!("../README.md")]

mod alignment;
mod fused;
mod lists;
mod ranking;

pub use alignment::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse, Rank,
    RankConfig, Similarity,
};
pub use fused::{Path, composed, path};
pub use ranking::{
    ApproxMrrLossConfig, ApproxNdcgLossConfig, Gain, ListMleLossConfig, MrrConfig, NdcgConfig,
    PairwiseHingeLossConfig, PairwiseLogisticLossConfig, RankingLoss, RankingMetric,
    SoftmaxLossConfig, approx_ranks,
};
