//! Custom kernels for code that is generic over Burn's backend: the mechanism that `align-losses`
//! and `vcr-models` share. It has no stable interface of its own.
//!
//! An [`Operation`] has a CPU kernel and a CubeCL kernel, each of which returns its outputs with
//! its backward pass. [`Kernel::find`] says whether it can run on a backend. Where it cannot, the
//! caller uses the plain form, which is made of Burn's operations and is the kernels' reference.

mod autodiff;
mod dispatch;
#[cfg(all(any(feature = "wgpu", feature = "cuda"), feature = "fusion"))]
mod fusion;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod lanes;
pub mod math;
mod matrix;
mod operation;
mod switch;

pub use dispatch::{Kernel, Target, plain, target};
pub use matrix::{Matrix, in_parallel};
pub use operation::{Backward, Layout, Operation, Outputs};
pub use switch::with_switch;
