//! The product as its users meet it. One binary, because each takes long to link.

mod alignment;
mod attention;
mod backbones;
mod bad_input;
mod chromium;
mod comparisons;
mod controls;
mod formats;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod hub;
mod independence;
mod mutations;
mod originals;
mod own_inputs;
mod page;
mod photographs;
mod plain;
mod precision;
mod pretrained;
#[cfg(unix)]
mod processes;
mod real_data;
mod recurrent_originals;
mod run_folders;
mod safeguards;
mod scaling;
mod sharing;
mod smolvlm;
mod studies;
mod support;
#[cfg(unix)]
mod survival;
#[cfg(unix)]
mod tutorial;
mod users_files;
mod workflow;
