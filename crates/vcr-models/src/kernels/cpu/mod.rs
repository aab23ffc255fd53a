//! The CPU kernels. No sum's order depends on the number of threads.

pub mod adapted;
pub mod attention;
mod branches;
pub mod convolution;
pub mod dense;
pub mod fixed_point;
pub mod llama;
pub mod lstm;
mod narrow_heads;
pub mod norm;
pub mod pool;
mod product;
pub mod rows;
