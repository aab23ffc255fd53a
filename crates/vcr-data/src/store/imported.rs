//! What a store records when its features came from another tool's files.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Manifest;

/// What the name of an imported store's encoder begins with.
pub const IMPORTED: &str = "imported:";

/// Where an imported store came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// A digest of the files that were read.
    pub source_fingerprint: String,
    /// For a store of regions, what its rows are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
}

/// An entry's rows are always the whole image, then each annotated object, then any detections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Where the first row came from.
    pub whole_image: Origin,
    /// Where the annotated objects' rows came from.
    pub annotated: Origin,
    /// Whether detections follow them.
    pub detections: bool,
}

/// Where a row's features came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// The source holds them.
    Given,
    /// They were made from the source's detections.
    Derived,
    /// The row is zeros, and no model attends to it.
    Absent,
}

impl Manifest {
    /// Marks the store as imported under `name`.
    pub fn with_import(self, name: &str, provenance: Provenance) -> Self {
        let encoder = format!("{IMPORTED}{name}");
        Self { imported: Some(provenance), ..self.with_encoder(&encoder, &encoder) }
    }

    /// Where the store is that was imported under `name` for the data with this fingerprint.
    pub fn imported_folder(features: &Path, content: &str, name: &str, data: &str) -> PathBuf {
        let encoder = format!("{IMPORTED}{name}");
        let manifest = Self::new(content, 0, 0).with_encoder(&encoder, &encoder).with_data(data);
        features.join(manifest.folder_name())
    }
}
