//! The product as its users meet it. One binary, because each takes long to link.

mod alignment;
mod attention;
mod backbones;
mod bad_input;
mod chromium;
mod formats;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod independence;
mod mutations;
mod originals;
mod page;
mod pretrained;
mod real_data;
mod recurrent_originals;
mod safeguards;
mod scaling;
mod studies;
mod support;
#[cfg(unix)]
mod survival;
mod users_files;
mod workflow;
