//! The store that an import writes, and what becomes of earlier attempts at it.

use std::fs::{self, File};
use std::path::PathBuf;

use super::{Import, Progress};
use crate::files::Fingerprint;
use crate::store::{FeatureStore, Layout, Manifest, Provenance, f16};
use crate::{Error, Part, Problem, Result};

/// Writing a shard holds it in memory three times, so shards are kept to about this size.
const SHARD_BYTES: usize = 16 << 20;

pub(super) struct Target {
    content: &'static str,
    folder: PathBuf,
    manifest: Manifest,
}

impl Import<'_> {
    /// Only a store of regions has a layout, and only it depends on the images.
    pub(super) fn target(
        &self,
        content: &'static str,
        [entries, width]: [usize; 2],
        source: &Fingerprint,
        layout: Option<Layout>,
    ) -> Target {
        let data =
            layout.map_or_else(|| self.split.text_fingerprint(), |_| self.images_fingerprint);
        let provenance = Provenance { source_fingerprint: source.hex(), layout };
        let manifest = Manifest::new(content, entries, width);
        Target {
            content,
            folder: Manifest::imported_folder(self.features, content, self.name(), data),
            manifest: manifest.with_import(self.name(), provenance).with_data(data),
        }
    }
}

impl Target {
    /// Makes shards small enough for entries of about this many rows.
    pub fn with_typical_rows(mut self, rows: usize) -> Self {
        let fitting = SHARD_BYTES / (rows.max(1) * self.manifest.width * size_of::<f16>());
        self.manifest.entries_per_shard = fitting.clamp(1, self.manifest.entries_per_shard);
        self
    }

    /// An error if a finished store from other files is in the way.
    pub fn check_is_free(&self) -> Result<()> {
        let is_finished = |found: &Manifest| {
            FeatureStore::missing_entries(&self.folder, found, Part::WHOLE)
                .is_ok_and(|missing| missing.is_empty())
        };
        if self.other_import().is_some_and(|found| is_finished(&found)) {
            let message = "holds other files' features under this name; choose another name, or delete this folder";
            return Err(Problem::new(&self.folder, message).into());
        }
        Ok(())
    }

    /// Writes the entries that are missing, and returns the store's folder.
    pub fn write(
        self,
        progress: &mut dyn FnMut(Progress),
        mut entry: impl FnMut(usize) -> Result<Vec<f16>>,
    ) -> Result<PathBuf> {
        let _lock = self.lock()?;
        self.check_is_free()?;
        if self.other_import().is_some() {
            self.remove()?;
        }
        let (stage, total) = (self.content, self.manifest.entries);
        let mut is_refused = false;
        let filled = FeatureStore::fill(&self.folder, &self.manifest, Part::WHOLE, |entries| {
            let read = entries.map(|index| {
                progress(Progress { stage, done: index, total });
                entry(index).inspect_err(|error| is_refused = matches!(error, Error::Invalid(_)))
            });
            read.collect()
        });
        // Corrected files may have the same fingerprint, and must not inherit these shards.
        if is_refused {
            self.remove()?;
        }
        filled?;
        progress(Progress { stage, done: total, total });
        Ok(self.folder)
    }

    fn other_import(&self) -> Option<Manifest> {
        let identity = |manifest: &Manifest| (manifest.imported.clone(), manifest.width);
        Manifest::read(&self.folder)
            .ok()
            .filter(|found| identity(found) != identity(&self.manifest))
    }

    /// The store's own lock is inside the folder, and would go when that is removed.
    fn lock(&self) -> Result<File> {
        let path = self.folder.with_file_name(format!(".{}.lock", self.manifest.folder_name()));
        let lock = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            file.lock().map(|()| file)
        };
        lock().map_err(Error::io(&path))
    }

    fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.folder).map_err(Error::io(&self.folder))
    }
}
