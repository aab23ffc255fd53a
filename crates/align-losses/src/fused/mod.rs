//! Fused kernels, and how generic code reaches them.

mod cpu;
mod dispatch;
#[cfg(feature = "gpu")]
mod gpu;

use burn::tensor::DType;
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use fused_ops::{Layout, Matrix, Operation, Outputs, Target};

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

    /// Runs a device's `kernel`, and pairs its outputs with their backward pass. `scale_rows`
    /// multiplies each row of its first argument by that row's one number in the second.
    fn differentiate<T: Clone + Send + 'static>(
        self,
        mut inputs: Vec<T>,
        kernel: fn(Self, Vec<T>) -> Vec<T>,
        scale_rows: fn(T, T) -> T,
    ) -> Outputs<T> {
        let mut tensors = kernel(self, inputs.clone());
        if let Self::Ranks { alpha } = self {
            return Outputs::new(tensors.remove(0), move |upstream, _| {
                inputs.insert(1, upstream);
                vec![kernel(Self::RanksBackward { alpha }, inputs).pop()]
            });
        }
        let gradients = tensors.split_off(2);
        let backward = move |upstream: T, _: &[bool]| {
            let scaled = |gradient| Some(scale_rows(gradient, upstream.clone()));
            gradients.into_iter().map(scaled).collect()
        };
        Outputs { tensors, backward: Some(Box::new(backward)) }
    }
}

impl Operation for Op {
    /// On a GPU, work that is linear in the items is left to Burn's operations.
    fn runs_on(&self, target: Target) -> bool {
        let is_linear = matches!(
            self,
            Self::Alignment(_) | Self::Ranking(Formula::Softmax | Formula::ApproxMrr { .. })
        );
        target == Target::Cpu || (cfg!(feature = "gpu") && !is_linear)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        match self {
            Self::Ranking(_) | Self::Alignment(_) => {
                vec![([inputs[0].0[0], 1].into(), DType::F32); 2]
            }
            Self::Ranks { .. } | Self::RanksBackward { .. } => vec![inputs[0].clone()],
        }
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        self.differentiate(inputs, cpu::run, cpu::scale_rows)
    }

    #[cfg(feature = "gpu")]
    fn gpu<R: CubeRuntime>(self, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        self.differentiate(inputs, gpu::run, burn_cubecl::ops::numeric::mul)
    }
}
