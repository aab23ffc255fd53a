//! From a dataset folder and the settings to batches.

mod artifacts;
mod cache;
mod check;
mod checked;
mod dataset;
pub mod detection;
mod encoders;
mod features;
mod hub;
mod imported;
mod loader;
mod micro_batches;
mod pictures;
mod prefetch;
mod stores;

pub use artifacts::{Artifact, Artifacts, find_files, model_type};
pub use check::{CheckReport, check, refuse_overlap};
pub use checked::{CheckedSplit, Skip, reads_outlines};
pub use dataset::Dataset;
pub use encoders::{Encoders, text_encoding};
pub use features::{DataDigest, Features, data_digest, prepare, prepare_subsets};
pub use hub::name_in as hub_name_in;
pub use loader::DataLoader;
pub use pictures::Images;
pub use prefetch::prefetch;
