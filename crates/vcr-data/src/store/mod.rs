//! Frozen features, computed once and memory-mapped.
//!
//! A store is a list of entries, each a matrix of f16 with any number of rows. Its folder holds
//! `store.json` and safetensors shards with a fixed number of entries each.

mod imported;
mod manifest;
mod shard;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub use half::f16;
pub use imported::{IMPORTED, Layout, Origin, Provenance};
pub use manifest::Manifest;
use shard::Shard;

use crate::{Error, Part, Problem, Result};

/// A complete store, open for reading.
#[derive(Debug)]
pub struct FeatureStore {
    folder: PathBuf,
    manifest: Manifest,
    shards: Vec<Shard>,
}

impl FeatureStore {
    /// Opens the store in `folder`, and refuses it unless it is what `expected` describes.
    pub fn open(folder: &Path, expected: &Manifest) -> Result<Self> {
        let manifest = Manifest::read_matching(folder, expected)?;
        let shards = (manifest.shards(folder))
            .map(|(path, entries)| Shard::open(&path, entries.len(), manifest.width))
            .collect::<Result<_>>()?;
        Ok(Self { folder: folder.into(), manifest, shards })
    }

    /// The entries that a part of the store in `folder` still lacks: all if there is no store.
    pub fn missing_entries(folder: &Path, expected: &Manifest, part: Part) -> Result<Vec<usize>> {
        let manifest = Manifest::stored_or(folder, expected)?;
        let shards = part.of(manifest.shards(folder)).filter(|(path, _)| !path.exists());
        Ok(shards.flat_map(|shard| shard.1).collect())
    }

    /// Writes the missing shards of a part, so an interrupted call can be repeated. `compute`
    /// returns the row-major values of each entry in a range.
    pub fn fill<E: From<Error>>(
        folder: &Path,
        expected: &Manifest,
        part: Part,
        mut compute: impl FnMut(Range<usize>) -> Result<Vec<Vec<f16>>, E>,
    ) -> Result<(), E> {
        // Parts work side by side. A process that wants the whole waits, and finds the work done.
        let lock = || {
            std::fs::create_dir_all(folder)?;
            let file =
                File::options().read(true).append(true).create(true).open(folder.join(".lock"))?;
            if part == Part::WHOLE { file.lock() } else { file.lock_shared() }.map(|()| file)
        };
        let _lock = lock().map_err(Error::io(folder))?;

        let manifest = Manifest::stored_or(folder, expected)?;
        manifest.write(folder)?;
        for (path, entries) in part.of(manifest.shards(folder)).filter(|(path, _)| !path.exists()) {
            let values = compute(entries.clone())?;
            assert_eq!(values.len(), entries.len(), "`compute` must return every entry asked for");
            if let Some(offset) = values.iter().position(|entry| !all_finite(entry)) {
                let message = format!(
                    "{} gave entry {} a feature that is NaN or too large for f16; check its weights",
                    manifest.encoder,
                    entries.start + offset
                );
                return Err(Error::from(Problem::new(folder, message)).into());
            }
            Shard::write(&path, &values, manifest.width)?;
        }
        Ok(())
    }

    /// What the store holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The row-major values of an entry; an error if any is not finite.
    pub fn entry(&self, index: usize) -> Result<&[f16]> {
        let per_shard = self.manifest.entries_per_shard;
        let shard = &self.shards[index / per_shard];
        let values = shard.entry(index % per_shard);
        match all_finite(values) {
            true => Ok(values),
            false => Err(shard.damaged(format!("entry {index} holds a NaN or infinite feature"))),
        }
    }

    /// Lets the system fetch entries side by side. Unannounced, each page of a shuffled read
    /// waits for the disk in turn and drags in its neighbours.
    pub(crate) fn will_read(&self, entries: impl Iterator<Item = usize>) {
        let per_shard = self.manifest.entries_per_shard;
        entries.for_each(|index| self.shards[index / per_shard].will_read(index % per_shard));
    }

    /// Like [`entry`](Self::entry), for a caller that knows how many rows there must be.
    pub(crate) fn entry_of_rows(&self, index: usize, rows: usize) -> Result<&[f16]> {
        let values = self.entry(index)?;
        let found = values.len() / self.manifest.width;
        if found != rows {
            let message = format!(
                "entry {index} has {found} rows, but the data needs {rows}; delete this store to rebuild it"
            );
            return Err(Problem::new(&self.folder, message).into());
        }
        Ok(values)
    }
}

fn all_finite(values: &[f16]) -> bool {
    // No early exit, so that the loop vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}
