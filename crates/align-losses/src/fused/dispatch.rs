//! Which path the losses take, and the way from their tensors to a kernel.

use burn::prelude::*;
use burn::tensor::DType;
use fused_ops::Target;

use super::Op;
use crate::lists::{PerList, cast};

/// How a backend computes the losses; see [`path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// One pass over each list in SIMD, on all threads, with O(items) memory per list.
    FusedCpu,
    /// CubeCL kernels for all work on pairs of items, with O(items) memory per list and no copy to
    /// the host. Work that is linear in the items is left to Burn's operations.
    FusedGpu,
    /// Burn's operations alone, with O(items²) memory per list.
    Composed,
}

/// The path that the losses take on backend `B`. f64 tensors are always composed.
///
/// | Backend, also under `Autodiff` | Path |
/// |---|---|
/// | `Flex` | [`Path::FusedCpu`] |
/// | `Wgpu` or `Cuda`, with this crate's feature of that name, with or without `Fusion` | [`Path::FusedGpu`] |
/// | any other | [`Path::Composed`] |
///
/// Under `Autodiff`, a GPU backend's elements must be f32, f16 or bf16, and i32.
///
/// ```
/// use align_losses::{Path, path};
///
/// assert_eq!(path::<burn::backend::Autodiff<burn_flex::Flex>>(), Path::FusedCpu);
/// ```
pub fn path<B: Backend>() -> Path {
    match fused_ops::target::<B>() {
        Some(Target::Cpu) => Path::FusedCpu,
        Some(Target::Gpu) if cfg!(feature = "gpu") => Path::FusedGpu,
        _ => Path::Composed,
    }
}

/// Runs `work` with the kernels turned off on this thread, to compare them with the reference.
/// The backward pass of a loss follows its forward pass, wherever it runs.
///
/// ```
/// use align_losses::{Path, composed, path};
///
/// assert_eq!(composed(path::<burn_flex::Flex>), Path::Composed);
/// ```
pub fn composed<T>(work: impl FnOnce() -> T) -> T {
    fused_ops::plain(work)
}

/// An operation, ready to run on `B`.
pub(crate) struct Kernel<B: Backend>(Op, fused_ops::Kernel<B>);

/// The kernel for inputs of `dtype`, or `None` if the caller has to compose the operation.
pub(crate) fn kernel<B: Backend>(op: Op, dtype: DType) -> Option<Kernel<B>> {
    let kernel = fused_ops::Kernel::find(&op).filter(|_| dtype != DType::F64)?;
    Some(Kernel(op, kernel))
}

impl<B: Backend> Kernel<B> {
    pub fn run<const N: usize>(
        self,
        inputs: [Tensor<B, 2>; N],
        mask: Tensor<B, 2, Bool>,
    ) -> Vec<Tensor<B, 2>> {
        let mut inputs = Vec::from(inputs.map(|input| cast(input, DType::F32)));
        // Labels get no gradient, so nothing that they came from may wait for one.
        if matches!(self.0, Op::Ranking(_)) {
            inputs[1].inplace(Tensor::detach);
        }
        inputs.push(cast(mask.float(), DType::F32));
        self.1.run(self.0, inputs)
    }

    pub fn per_list<const N: usize>(
        self,
        inputs: [Tensor<B, 2>; N],
        mask: Tensor<B, 2, Bool>,
    ) -> PerList<B> {
        let mut outputs = self.run(inputs, mask);
        let counts = outputs.swap_remove(1);
        PerList { values: outputs.swap_remove(0), counts }
    }
}
