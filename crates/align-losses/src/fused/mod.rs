//! Fused kernels, and how generic code reaches them.

mod autodiff;
mod cpu;
mod dispatch;
#[cfg(feature = "gpu")]
mod fusion;
#[cfg(feature = "gpu")]
mod gpu;

use burn::prelude::Backend;
use burn::tensor::ops::FloatTensor;

use crate::alignment::Alignment;
use crate::ranking::Formula;
pub(crate) use dispatch::kernel;
pub use dispatch::{Path, composed, path};

/// The work of one kernel. Its tensors are all f32 with one row per list, and its last input is
/// the mask, as 1 or 0. A loss returns its gradients with its values, since they share most of
/// their work.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    /// Scores and labels to values, counts and the scores' gradient.
    Ranking(Formula),
    /// Each task's maps and then each task's labels, to values, counts and the maps' gradients.
    Alignment(Alignment),
    /// Scores to smoothed ranks.
    Ranks { alpha: f64 },
    /// Scores and the ranks' gradient to the scores' gradient.
    RanksBackward { alpha: f64 },
}

impl Op {
    /// The columns of each output, given those of each input.
    fn output_widths(self, inputs: &[usize]) -> Vec<usize> {
        match self {
            Self::Ranking(_) => vec![1, 1, inputs[0]],
            Self::Alignment(_) => vec![1, 1, inputs[0], inputs[1]],
            Self::Ranks { .. } | Self::RanksBackward { .. } => vec![inputs[0]],
        }
    }
}

/// A backend that runs kernels, itself or through the one that it wraps.
trait Kernels: Backend {
    const PATH: Path;

    fn run(op: Op, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>>;
}
