//! The Visual Commonsense Reasoning dataset: what is on disk and how it becomes a Burn batch.
//!
//! A [`Split`] holds the [`Record`]s of one file, in VCR's format or a plain one. Frozen features live in a
//! [`store::FeatureStore`]. [`batch::Examples`] joins the two into batches that pair both tasks
//! over one object list.

pub mod batch;
mod dataset;
mod error;
pub mod files;
pub mod import;
pub mod leaderboard;
mod part;
pub mod published;
pub mod scenes;
pub mod store;
mod text;

pub use dataset::boxes::{BoxOrigin, DefaultBoxes, DetectorSettings, grid_cells};
pub use dataset::detections::{Detections, Object};
pub use dataset::images::{AnnotatedImage, ImageCheck};
pub use dataset::metadata::Metadata;
pub use dataset::outlines::{Outline, read_outlines};
pub use dataset::record::{CHOICES, Labels, Record};
pub use dataset::sentence::{Sentence, Token};
pub use dataset::split::{MadeRationales, Overlap, SPLITS, Split};
pub use error::{Error, Problem, Result};
pub use part::Part;
pub use text::vocabulary::Vocabulary;
pub use text::words::{Phrasing, Task, Word};
