//! From a dataset folder and the settings to batches.

mod check;
mod checked;
pub mod detection;
mod encoders;
mod features;
mod hub;
mod imported;
mod loader;
mod micro_batches;
mod prefetch;
mod sources;
mod stores;

pub use check::{CheckReport, check};
pub use checked::{CheckedSplit, Images, Skip};
pub use encoders::{Encoders, rounded, text_encoding, word_rows};
pub use features::{Features, data_fingerprint, prepare, prepare_subsets};
pub use loader::DataLoader;
pub use prefetch::prefetch;
pub use sources::{Input, Sources, find_files, model_type};
