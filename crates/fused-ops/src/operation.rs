//! What an operation provides.

use burn::tensor::{DType, Shape};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};

use crate::{Matrix, Target};

/// A tensor's shape and type of number.
pub type Layout = (Shape, DType);

/// From the first output's gradient, and which inputs need one, to the gradients of the first
/// inputs. Each has its input's layout. An input that gets none must have been detached.
pub type Backward<T> = Box<dyn FnOnce(T, &[bool]) -> Vec<Option<T>> + Send>;

/// What a kernel returns.
pub struct Outputs<T> {
    /// Only the first can have a gradient.
    pub tensors: Vec<T>,
    /// `None` if nothing flows back.
    pub backward: Option<Backward<T>>,
}

impl<T: 'static> Outputs<T> {
    /// One output, with its backward pass.
    pub fn new(
        output: T,
        backward: impl FnOnce(T, &[bool]) -> Vec<Option<T>> + Send + 'static,
    ) -> Self {
        Self { tensors: vec![output], backward: Some(Box::new(backward)) }
    }

    /// Outputs without a gradient.
    pub fn constant(tensors: Vec<T>) -> Self {
        Self { tensors, backward: None }
    }

    pub(crate) fn convert<U: 'static>(self, to: fn(T) -> U, from: fn(U) -> T) -> Outputs<U> {
        let backward = self.backward.map(|backward| -> Backward<U> {
            Box::new(move |upstream, needed| {
                let gradients = backward(from(upstream), needed);
                gradients.into_iter().map(|gradient| gradient.map(to)).collect()
            })
        });
        Outputs { tensors: self.tensors.into_iter().map(to).collect(), backward }
    }
}

/// A function of float tensors that has kernels. The kernels get contiguous inputs, unless the
/// operation [takes strides](Self::TAKES_STRIDES).
pub trait Operation: Send + Sized + 'static {
    /// Whether the GPU kernel gets its inputs as they lie in memory.
    const TAKES_STRIDES: bool = false;

    /// Whether its kernels return a backward pass.
    fn has_gradient(&self) -> bool {
        true
    }

    /// Whether it has a kernel for `target`. Cargo may turn this crate's GPU features on for a
    /// crate that has its own turned off, so a GPU kernel must be declared.
    fn runs_on(&self, target: Target) -> bool {
        target == Target::Cpu
    }

    /// The outputs' layouts, which Burn's `Fusion` needs before anything runs.
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout>;

    /// The CPU kernel, on f32.
    fn cpu(self, _inputs: Vec<Matrix>) -> Outputs<Matrix> {
        unreachable!("`runs_on` declares no CPU kernel")
    }

    /// The CubeCL kernel.
    #[cfg(feature = "gpu")]
    fn gpu<R: CubeRuntime>(self, _inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        unreachable!("`runs_on` declares no GPU kernel")
    }
}
