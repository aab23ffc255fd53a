//! Turning other projects' feature files into stores.
//!
//! | content | data fingerprint | an entry | a row |
//! |---|---|---|---|
//! | `regions` | the images' | an image | the whole image, each annotated object, then any detections: corners as shares of the image, then features |
//! | `words` | the text's | a task of a question: Q→A, then QA→R under the correct answer or under each of the four | a word of each candidate in turn, query before response |
//! | `tags` | the text's | a question | sentence (0 question, 1-4 answers, 5-8 rationales), word, detection |
//!
//! [`Manifest::imported_folder`](crate::store::Manifest::imported_folder) says where each is.
//!
//! ```no_run
//! use vcr_data::Split;
//! use vcr_data::import::{Import, Uniter};
//!
//! let split = Split::read("vcr".as_ref(), "val")?;
//! let images = split.check_images(|| ()).fingerprint;
//! let source = Uniter::new("img_db/vcr_gt_val").with_detections("img_db/vcr_val");
//! let imported = Import::new(&split, &images, "features".as_ref()).uniter(&source, |_| ())?;
//! println!("{:?}", imported.layout);
//! # Ok::<(), vcr_data::Error>(())
//! ```

mod bottom_up;
mod formats;
mod new_tags;
mod r2c;
mod regions;
mod tab_vcr;
mod target;
mod uniter;

use std::path::{Path, PathBuf};

pub use bottom_up::BottomUp;
pub use r2c::R2c;
pub use tab_vcr::TabVcr;
pub use uniter::Uniter;

use crate::Split;
use crate::store::Layout;

/// Imports features for one split, with a method for each source.
///
/// An interrupted import resumes when it is repeated, and a refused one takes its work away again.
/// A finished store is never replaced.
#[derive(Clone, Copy, Debug)]
pub struct Import<'a> {
    split: &'a Split,
    images_fingerprint: &'a str,
    features: &'a Path,
    name: Option<&'a str>,
}

impl<'a> Import<'a> {
    /// `images_fingerprint` comes from [`Split::check_images`]. Stores go under `features`.
    pub fn new(split: &'a Split, images_fingerprint: &'a str, features: &'a Path) -> Self {
        Self { split, images_fingerprint, features, name: None }
    }

    /// Replaces the source's own name as the one by which a run asks for the stores.
    pub fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    fn refuse_plain(&self) -> crate::Result<()> {
        let message =
            "is a plain dataset's, and other projects' features describe VCR; use `prepare`";
        if self.split.is_plain() {
            Err(crate::Problem::new(self.split.path(), message).into())
        } else {
            Ok(())
        }
    }

    fn or_named(self, name: &'a str) -> Self {
        self.named(self.name.unwrap_or(name))
    }

    fn name(&self) -> &str {
        self.name.unwrap_or_default()
    }
}

/// What an import has left in the features folder.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Imported {
    /// The name by which a run asks for the stores.
    pub name: String,
    /// The folder of each store.
    pub stores: Vec<PathBuf>,
    /// What the rows of the region store are, if there is one.
    pub layout: Option<Layout>,
    /// What the user should know, a line each.
    pub notes: Vec<String>,
}

/// How far an import has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// What is under way: `files`, `tokens`, or the content of the store being written.
    pub stage: &'static str,
    /// The finished steps of this stage.
    pub done: usize,
    /// All steps of this stage.
    pub total: usize,
}
