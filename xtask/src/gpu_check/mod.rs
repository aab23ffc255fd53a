//! `gpu-check`: checking and timing a real card, on a machine without Rust.

#[cfg(all(feature = "cuda", target_os = "linux"))]
pub mod ahead;
mod bundle;
mod stages;

pub use bundle::GpuCheck;
pub use stages::{Describe, GpuStages};
