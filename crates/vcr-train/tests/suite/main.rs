//! The product as its users meet it. One binary, because each takes long to link.

mod alignment;
mod as_given;
mod attention;
mod backbones;
mod bad_input;
mod box_origins;
mod chromium;
mod colours;
mod comparisons;
mod controls;
mod explanations;
mod formats;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod hub;
mod hub_datasets;
mod independence;
mod kept_files;
mod model_folders;
mod mutations;
mod originals;
mod own_inputs;
mod page;
mod page_reading;
mod photographs;
mod pixels;
mod plain;
mod precision;
mod predictions;
mod pretrained;
#[cfg(unix)]
mod processes;
mod published;
mod published_faults;
mod real_data;
mod recurrent_originals;
mod run_folders;
mod safeguards;
mod scaling;
mod sharing;
mod siglip_head;
mod smolvlm;
mod studies;
mod support;
#[cfg(unix)]
mod survival;
mod true_scores;
#[cfg(unix)]
mod tutorial;
mod users_files;
mod workflow;
