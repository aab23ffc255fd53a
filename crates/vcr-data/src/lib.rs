//! The Visual Commonsense Reasoning dataset: what is on disk and how it becomes a Burn batch.
//!
//! A [`Split`] holds the [`Record`]s of one `.jsonl` file. Frozen features live in a
//! [`store::FeatureStore`]. [`batch::Examples`] joins the two into batches that pair both tasks
//! over one object list.

pub mod batch;
mod error;
pub mod files;
mod images;
pub mod import;
pub mod leaderboard;
mod metadata;
mod outlines;
mod part;
mod record;
pub mod scenes;
mod sentence;
mod split;
pub mod store;
mod typed;
mod vocabulary;
mod words;

pub use error::{Error, Problem, Result};
pub use images::{AnnotatedImage, ImageCheck};
pub use metadata::Metadata;
pub use outlines::{Outline, read_outlines};
pub use part::Part;
pub use record::{CHOICES, Labels, Record};
pub use sentence::{Sentence, Token};
pub use split::{SPLITS, Split};
pub use vocabulary::Vocabulary;
pub use words::{Phrasing, Task, Word};
