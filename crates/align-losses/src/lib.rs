#![doc = include_str!("../README.md")]

mod alignment;
mod lists;
mod ranking;

pub use alignment::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse, Rank,
    RankConfig, Similarity,
};
pub use ranking::{ApproxNdcgLoss, ApproxNdcgLossConfig, Gain, RankingLoss, approx_ranks};
