//! The stores that `import` has written, which nothing here can compute.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vcr_data::Part;
use vcr_data::store::{FeatureStore, Manifest};

use super::CheckedSplit;
use crate::Settings;

const DAMAGED: &str = "an import is unfinished or damaged; repeat it";

/// A split's imported stores, of those that the settings ask for.
pub struct Imported {
    pub regions: Option<FeatureStore>,
    pub new_tags: Option<FeatureStore>,
    pub words: Option<FeatureStore>,
    folders: Vec<PathBuf>,
}

impl Imported {
    pub fn open(features: &Path, checked: &CheckedSplit, settings: &Settings) -> Result<Self> {
        let (CheckedSplit { split, images, .. }, Settings { objects, text, .. }) =
            (checked, settings);
        let (questions, mut folders) = (split.records().len(), Vec::new());
        let mut open = |content: &str, name: &str, data: &str, entries: &[usize]| {
            let folder = Manifest::imported_folder(features, content, name, data);
            ensure!(
                folder.exists(),
                "{} has no {content} imported as `{name}` for {}; run `vcr-train import` with --split {}, or name their folder with --features",
                features.display(),
                split.path().display(),
                split.name()
            );
            let open = || {
                let manifest = Manifest::read(&folder)?;
                let is_expected = manifest.content == content
                    && manifest.data_fingerprint == data
                    && entries.contains(&manifest.entries);
                ensure!(is_expected, "{} holds features of other data", folder.display());
                Ok(FeatureStore::open(&folder, &manifest)?)
            };
            let store = open().context(DAMAGED);
            folders.push(folder);
            store
        };
        let name = objects.imported();
        let regions =
            name.map(|name| open("regions", name, images, &[split.image_count()])).transpose()?;
        let new_tags = name.filter(|_| objects.new_tags);
        let new_tags = new_tags
            .map(|name| open("tags", name, split.text_fingerprint(), &[questions]))
            .transpose()?;
        let words = text.imported().map(|name| {
            open("words", name, split.text_fingerprint(), &[2 * questions, 5 * questions])
        });
        let words = words.transpose()?;

        let layout = regions.as_ref().and_then(|store| store.manifest().imported.as_ref()?.layout);
        ensure!(
            objects.detections == 0 || layout.is_some_and(|layout| layout.detections),
            "`objects.detections` is {}, but {} was imported without detections; import them too, or set it to 0",
            objects.detections,
            split.name()
        );
        Ok(Self { regions, new_tags, words, folders })
    }

    /// Reads a part of each store, and returns their folders.
    pub fn verify(self, part: Part) -> Result<Vec<PathBuf>> {
        for folder in &self.folders {
            FeatureStore::verify(folder, &Manifest::read(folder)?, part).context(DAMAGED)?;
        }
        Ok(self.folders)
    }

    /// The digests of the files that they came from.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        ([&self.regions, &self.new_tags, &self.words].into_iter().flatten()).filter_map(|store| {
            Some(store.manifest().imported.as_ref()?.source_fingerprint.as_str())
        })
    }
}
