//! From `B: Backend` to its kernels. That trait has no hook for them, so this looks the type of
//! the backend's tensors up in a list.

use std::any::Any;
use std::cell::RefCell;
use std::sync::LazyLock;

use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn::tensor::ops::FloatTensor;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use burn_cubecl::{BoolElement, CubeBackend, FloatElement, tensor::CubeTensor};
use burn_flex::{Flex, FlexTensor};
#[cfg(feature = "cuda")]
use cubecl::cuda::CudaRuntime;
#[cfg(feature = "wgpu")]
use cubecl::wgpu::WgpuRuntime;

use crate::{Layout, Matrix, Operation, Outputs};

/// The kind of kernel that a backend runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// `Flex`.
    Cpu,
    /// `Wgpu` or `Cuda`.
    Gpu,
}

/// The kernels that `B` runs, with or without `Autodiff`.
pub fn target<B: Backend>() -> Option<Target> {
    find::<B>().map(|(target, _)| target)
}

/// Runs `work` with the kernels turned off on this thread. A backward pass follows its forward
/// pass, wherever it runs.
pub fn plain<T>(work: impl FnOnce() -> T) -> T {
    crate::with_switch(&IS_PLAIN, true, work)
}

thread_local! {
    static IS_PLAIN: RefCell<bool> = const { RefCell::new(false) };
}

/// A backend's way to run operations.
pub struct Kernel<B: Backend>(Run<B>);

impl<B: Backend> Kernel<B> {
    /// `None` if the caller has to use the operation's plain form.
    pub fn find(operation: &impl Operation) -> Option<Self> {
        let (target, run) = find::<B>()?;
        operation.runs_on(target).then_some(Self(run))
    }

    /// Runs `operation`, as one step of the autodiff graph if `B` has one.
    pub fn run<const D: usize>(
        self,
        operation: impl Operation,
        inputs: Vec<Tensor<B, D>>,
    ) -> Vec<Tensor<B, D>> {
        let inputs = inputs.into_iter().map(|input| input.into_primitive().tensor()).collect();
        let outputs = (self.0)(Box::new(operation), inputs).tensors.into_iter();
        outputs.map(|output| Tensor::from_primitive(TensorPrimitive::Float(output))).collect()
    }
}

/// An [`Operation`] as a trait object, so that the list of backends is compiled only once.
pub(crate) trait AnyOperation: Send {
    #[allow(dead_code, reason = "only `Fusion` asks")]
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout>;
    #[allow(dead_code, reason = "only `Fusion` asks")]
    fn has_gradient(&self) -> bool;
    fn cpu(self: Box<Self>, inputs: Vec<FlexTensor>) -> Outputs<FlexTensor>;
    #[cfg(feature = "wgpu")]
    fn wgpu(self: Box<Self>, inputs: Tensors<WgpuRuntime>) -> Outputs<CubeTensor<WgpuRuntime>>;
    #[cfg(feature = "cuda")]
    fn cuda(self: Box<Self>, inputs: Tensors<CudaRuntime>) -> Outputs<CubeTensor<CudaRuntime>>;
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
type Tensors<R> = Vec<CubeTensor<R>>;

impl<O: Operation> AnyOperation for O {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        Operation::outputs(self, inputs)
    }

    fn has_gradient(&self) -> bool {
        Operation::has_gradient(self)
    }

    fn cpu(self: Box<Self>, inputs: Vec<FlexTensor>) -> Outputs<FlexTensor> {
        let outputs = Operation::cpu(*self, inputs.into_iter().map(Matrix::from_tensor).collect());
        outputs.convert(Matrix::into_tensor, Matrix::from_tensor)
    }

    #[cfg(feature = "wgpu")]
    fn wgpu(self: Box<Self>, inputs: Tensors<WgpuRuntime>) -> Outputs<CubeTensor<WgpuRuntime>> {
        crate::gpu::run(*self, inputs)
    }

    #[cfg(feature = "cuda")]
    fn cuda(self: Box<Self>, inputs: Tensors<CudaRuntime>) -> Outputs<CubeTensor<CudaRuntime>> {
        crate::gpu::run(*self, inputs)
    }
}

/// A backend that runs kernels, itself or through the one that it wraps.
pub(crate) trait Kernels: Backend {
    fn run(
        operation: Box<dyn AnyOperation>,
        inputs: Vec<FloatTensor<Self>>,
    ) -> Outputs<FloatTensor<Self>>;
}

impl Kernels for Flex {
    fn run(operation: Box<dyn AnyOperation>, inputs: Vec<FlexTensor>) -> Outputs<FlexTensor> {
        operation.cpu(inputs)
    }
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
macro_rules! gpu_kernels {
    ($runtime:ty, $method:ident) => {
        impl<F: FloatElement, BT: BoolElement> Kernels for CubeBackend<$runtime, F, i32, BT> {
            fn run(
                operation: Box<dyn AnyOperation>,
                inputs: Tensors<$runtime>,
            ) -> Outputs<CubeTensor<$runtime>> {
                operation.$method(inputs)
            }
        }
    };
}
#[cfg(feature = "wgpu")]
gpu_kernels!(WgpuRuntime, wgpu);
#[cfg(feature = "cuda")]
gpu_kernels!(CudaRuntime, cuda);

type Run<B> = fn(Box<dyn AnyOperation>, Vec<FloatTensor<B>>) -> Outputs<FloatTensor<B>>;
/// A target with its backend's [`Run`].
type Entry = (Target, Box<dyn Any + Send + Sync>);

/// The type of an autodiff tensor does not depend on the checkpointing strategy.
fn entries<B: Kernels>(target: Target) -> [Entry; 2] {
    let (plain, differentiable): (Run<B>, Run<Autodiff<B>>) = (B::run, Autodiff::<B>::run);
    [(target, Box::new(plain)), (target, Box::new(differentiable))]
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
macro_rules! gpu_entries {
    ($runtime:ty, $bool:ty) => {
        gpu_entries!($runtime, $bool: f32, burn::tensor::f16, burn::tensor::bf16)
    };
    ($runtime:ty, $bool:ty: $($float:ty),*) => {
        vec![$(
            entries::<CubeBackend<$runtime, $float, i32, $bool>>(Target::Gpu),
            #[cfg(feature = "fusion")]
            entries::<burn_fusion::Fusion<CubeBackend<$runtime, $float, i32, $bool>>>(Target::Gpu),
        )*]
    };
}

static KNOWN: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let families = [
        vec![entries::<Flex>(Target::Cpu)],
        #[cfg(feature = "wgpu")]
        gpu_entries!(WgpuRuntime, u32),
        // Burn's `Vulkan` and `Metal` store booleans in bytes.
        #[cfg(feature = "wgpu")]
        gpu_entries!(WgpuRuntime, u8),
        #[cfg(feature = "cuda")]
        gpu_entries!(CudaRuntime, u8),
    ];
    families.into_iter().flatten().flatten().collect()
});

fn find<B: Backend>() -> Option<(Target, Run<B>)> {
    if IS_PLAIN.with_borrow(|value| *value) {
        return None;
    }
    KNOWN.iter().find_map(|(target, run)| Some((*target, *run.downcast_ref::<Run<B>>()?)))
}
