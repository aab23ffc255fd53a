//! From `B: Backend` to its kernels. That trait has no hook for them, so this looks the type of
//! the backend's tensors up in a list.

use std::any::Any;
use std::cell::Cell;
use std::sync::LazyLock;

use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::ops::FloatTensor;
use burn::tensor::{DType, TensorPrimitive};

use super::{Kernels, Op};
use crate::lists::{PerList, cast};
use crate::ranking::Formula;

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
    find::<B>().map_or(Path::Composed, |(path, _)| path)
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
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_COMPOSED.set(self.0);
        }
    }
    let _restore = Restore(IS_COMPOSED.replace(true));
    work()
}

thread_local! {
    static IS_COMPOSED: Cell<bool> = const { Cell::new(false) };
}

type Run<B> = fn(Op, Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>;
/// A path with its backend's [`Run`].
type Entry = (Path, Box<dyn Any + Send + Sync>);

fn entries<B: Kernels>() -> [Entry; 2] {
    let (plain, differentiable): (Run<B>, Run<Autodiff<B>>) = (B::run, Autodiff::<B>::run);
    [(B::PATH, Box::new(plain)), (B::PATH, Box::new(differentiable))]
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn gpu_entries<R: burn_cubecl::CubeRuntime, Bool: burn_cubecl::BoolElement>() -> Vec<[Entry; 2]> {
    use burn::tensor::{bf16, f16};
    use burn_cubecl::CubeBackend;
    use burn_fusion::Fusion;

    vec![
        entries::<CubeBackend<R, f32, i32, Bool>>(),
        entries::<CubeBackend<R, f16, i32, Bool>>(),
        entries::<CubeBackend<R, bf16, i32, Bool>>(),
        entries::<Fusion<CubeBackend<R, f32, i32, Bool>>>(),
        entries::<Fusion<CubeBackend<R, f16, i32, Bool>>>(),
        entries::<Fusion<CubeBackend<R, bf16, i32, Bool>>>(),
    ]
}

static KNOWN: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let families = [
        vec![entries::<burn_flex::Flex>()],
        #[cfg(feature = "wgpu")]
        gpu_entries::<cubecl::wgpu::WgpuRuntime, u32>(),
        // Burn's `Vulkan` and `Metal` store booleans in bytes.
        #[cfg(feature = "wgpu")]
        gpu_entries::<cubecl::wgpu::WgpuRuntime, u8>(),
        #[cfg(feature = "cuda")]
        gpu_entries::<cubecl::cuda::CudaRuntime, u8>(),
    ];
    families.into_iter().flatten().flatten().collect()
});

fn find<B: Backend>() -> Option<(Path, Run<B>)> {
    let found = KNOWN.iter().find_map(|(path, run)| Some((*path, *run.downcast_ref::<Run<B>>()?)));
    found.filter(|_| !IS_COMPOSED.get())
}

/// An operation, ready to run on `B`.
pub(crate) struct Kernel<B: Backend>(Op, Run<B>);

/// The kernel for inputs of `dtype`, or `None` if the caller has to compose the operation.
pub(crate) fn kernel<B: Backend>(op: Op, dtype: DType) -> Option<Kernel<B>> {
    let (path, run) = find::<B>()?;
    let needs_no_pairs =
        matches!(op, Op::Alignment(_) | Op::Ranking(Formula::Softmax | Formula::ApproxMrr { .. }));
    let is_left_to_burn = dtype == DType::F64 || (path == Path::FusedGpu && needs_no_pairs);
    (!is_left_to_burn).then_some(Kernel(op, run))
}

impl<B: Backend> Kernel<B> {
    pub fn run<const N: usize>(
        self,
        inputs: [Tensor<B, 2>; N],
        mask: Tensor<B, 2, Bool>,
    ) -> Vec<Tensor<B, 2>> {
        let inputs = inputs.into_iter().chain([mask.float()]);
        let inputs = inputs.map(|input| cast(input, DType::F32).into_primitive().tensor());
        let outputs = (self.1)(self.0, inputs.collect()).into_iter();
        outputs.map(|output| Tensor::from_primitive(TensorPrimitive::Float(output))).collect()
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
