//! The layers' operations. Each has a plain form, made of Burn's operations, and kernels in `cpu`
//! and `gpu` that must equal it in value and gradient.

/// Completes an `impl Operation` with the kernels of these names.
macro_rules! kernels {
    ($module:ident::$kernel:ident) => {
        fn runs_on(&self, target: fused_ops::Target) -> bool {
            super::runs_on(target)
        }

        fn cpu(self, inputs: Vec<fused_ops::Matrix>) -> fused_ops::Outputs<fused_ops::Matrix> {
            super::cpu::$module::$kernel(self, inputs)
        }

        kernels!(gpu $module::$kernel);
    };
    (gpu $module:ident::$kernel:ident) => {
        #[cfg(feature = "gpu")]
        fn gpu<R: burn_cubecl::CubeRuntime>(
            self,
            inputs: Vec<burn_cubecl::tensor::CubeTensor<R>>,
        ) -> fused_ops::Outputs<burn_cubecl::tensor::CubeTensor<R>> {
            super::gpu::$module::$kernel(self, inputs)
        }
    };
}

mod adapted;
mod attention;
pub mod checks;
mod constant;
mod convolution;
mod cpu;
mod dense;
#[cfg(feature = "gpu")]
mod gpu;
mod llama;
mod lstm;
mod mask;
mod pool;
mod product;
mod residual;
mod rows;
#[cfg(test)]
pub mod tests;
mod weights;

use burn::prelude::*;
use burn::tensor::{DType, Element};
use fused_ops::{Kernel, Operation, Target};

pub use adapted::{Adapted, LogLikelihood};
pub use attention::Attention;
pub use constant::Constant;
pub use convolution::{Convolve, Grid, MaxPool};
pub use cpu::convolution::Filter;
pub use cpu::fixed_point::FixedPoint;
pub use dense::{Dense, Dropout, FrozenNorm, Gelu, LayerNorm, Tail};
pub use llama::{RmsNorm, Rotary, SwiGlu};
pub use lstm::Lstm;
pub use mask::Mask;
pub use pool::Pool;
pub use product::Product;
pub use residual::{Block, Eager, Pass, Residual, with_gradient_checkpointing};
pub use rows::SumRows;
pub use weights::{Prepared, with_fixed_weights};

/// An operation with one output, on tensors of `D` axes.
pub trait Layer<const D: usize>: Operation {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, D>>) -> Tensor<B, D>;

    /// By a kernel where there is one.
    fn apply<B: Backend>(self, inputs: Vec<Tensor<B, D>>) -> Tensor<B, D> {
        match Kernel::find(&self) {
            Some(kernel) if B::FloatElem::dtype() == DType::F32 => {
                kernel.run(self, inputs).remove(0)
            }
            _ => self.plain(inputs),
        }
    }
}

/// The kernels that the layers use on `B` in the current precision.
pub fn target<B: Backend>() -> Option<Target> {
    fused_ops::target::<B>()
        .filter(|&target| runs_on(target) && B::FloatElem::dtype() == DType::F32)
}

/// The CPU has no arithmetic below f32, so it leaves that to the plain forms, which emulate it.
fn runs_on(target: Target) -> bool {
    match target {
        Target::Cpu => crate::layers::product_type() == DType::F32,
        Target::Gpu => cfg!(feature = "gpu"),
    }
}

/// A known number of inputs.
fn unpack<T, const N: usize>(inputs: Vec<T>) -> [T; N] {
    let count = inputs.len();
    inputs.try_into().unwrap_or_else(|_| panic!("expected {N} inputs, got {count}"))
}
