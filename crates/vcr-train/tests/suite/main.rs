//! The product as its users meet it. One binary, because each takes long to link.

mod alignment;
mod bad_input;
mod formats;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod independence;
mod pretrained;
mod real_data;
mod safeguards;
mod support;
mod workflow;
