//! Frozen features, computed once and memory-mapped.
//!
//! A store is a list of entries, each a matrix of f16 with any number of rows. Its folder holds
//! `store.json` and safetensors shards with a fixed number of entries each.

mod imported;
mod lock;
mod manifest;
mod shard;

use std::ops::Range;
use std::path::{Path, PathBuf};

pub use half::f16;
pub use imported::{IMPORTED, Layout, Origin, Provenance};
use lock::StoreLock;
pub use manifest::Manifest;
use shard::{Shard, Slot};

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
            .map(|(path, entries)| Shard::open(&path, Slot::new(&manifest, entries)))
            .collect::<Result<_>>()?;
        Ok(Self { folder: folder.into(), manifest, shards })
    }

    /// A store of these `entries` that is never written.
    pub fn in_memory(manifest: Manifest, entries: &[Vec<f16>]) -> Result<Self> {
        let folder = PathBuf::from(manifest.folder_name());
        check_finite(entries, 0, &manifest, &folder)?;
        let shard = |(path, own): (PathBuf, Range<usize>)| {
            Shard::in_memory(&path, Slot::new(&manifest, own.clone()), &entries[own])
        };
        let shards = manifest.shards(&folder).map(shard).collect::<Result<_>>()?;
        Ok(Self { folder, manifest, shards })
    }

    /// The entries that a part of the store in `folder` still lacks: all if there is no store.
    pub fn missing_entries(folder: &Path, expected: &Manifest, part: Part) -> Result<Vec<usize>> {
        let manifest = Manifest::stored_or(folder, expected)?;
        let shards = part.of(manifest.shards(folder)).filter(|(path, _)| !path.exists());
        Ok(shards.flat_map(|shard| shard.1).collect())
    }

    /// Reads all that a part of the store in `folder` has so far, and names the first damaged shard.
    pub fn verify(folder: &Path, expected: &Manifest, part: Part) -> Result<()> {
        let manifest = Manifest::stored_or(folder, expected)?;
        for (path, entries) in part.of(manifest.shards(folder)).filter(|(path, _)| path.exists()) {
            let shard = Shard::open(&path, Slot::new(&manifest, entries.clone()))?;
            for index in 0..entries.len() {
                shard.entry(index)?;
            }
        }
        Ok(())
    }

    /// Writes the missing shards of a part, so an interrupted call can be repeated. `compute`
    /// returns the row-major values of each entry in a range.
    pub fn fill<E: From<Error>>(
        folder: &Path,
        expected: &Manifest,
        part: Part,
        mut compute: impl FnMut(Range<usize>) -> Result<Vec<Vec<f16>>, E>,
    ) -> Result<(), E> {
        let lock = StoreLock::wait(folder, part)?;
        let wanted = Manifest::stored_or(folder, expected)?;
        lock.write_once(&folder.join(manifest::FILE), || wanted.write(folder))?;
        // Another part may have been first to write it.
        let manifest = Manifest::read_matching(folder, expected)?;
        for (path, entries) in part.of(manifest.shards(folder)) {
            lock.write_once(&path, || -> Result<(), E> {
                let values = compute(entries.clone())?;
                assert_eq!(values.len(), entries.len(), "`compute` must return every entry");
                check_finite(&values, entries.start, &manifest, folder)?;
                Ok(Shard::write(&path, &Slot::new(&manifest, entries), &values)?)
            })?;
        }
        Ok(())
    }

    /// What the store holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The row-major values of an entry; an error if they are not finite, or not what was written.
    pub fn entry(&self, index: usize) -> Result<&[f16]> {
        let Some((shard, index)) = self.locate(index) else {
            let message = format!(
                "has {} entries, but the data needs entry {index}; delete this store to rebuild it",
                self.manifest.entries
            );
            return Err(Problem::new(&self.folder, message).into());
        };
        shard.entry(index)
    }

    /// An entry's rows, without reading them.
    pub(crate) fn rows(&self, index: usize) -> usize {
        self.locate(index).map_or(0, |(shard, index)| shard.rows(index))
    }

    /// An entry's shard, and its index there.
    fn locate(&self, index: usize) -> Option<(&Shard, usize)> {
        let Manifest { entries, entries_per_shard, .. } = self.manifest;
        (index < entries)
            .then(|| (&self.shards[index / entries_per_shard], index % entries_per_shard))
    }

    /// Lets the system fetch entries side by side. Unannounced, each page of a shuffled read
    /// waits for the disk in turn and drags in its neighbours.
    pub(crate) fn will_read(&self, entries: impl Iterator<Item = usize>) {
        for (shard, index) in entries.filter_map(|index| self.locate(index)) {
            shard.will_read(index);
        }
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

fn check_finite(
    values: &[Vec<f16>],
    first: usize,
    manifest: &Manifest,
    folder: &Path,
) -> Result<()> {
    if let Some(offset) = values.iter().position(|entry| !all_finite(entry)) {
        let message = format!(
            "{} gave entry {} a feature that is NaN or too large for f16; check its weights",
            manifest.encoder,
            first + offset
        );
        return Err(Problem::new(folder, message).into());
    }
    Ok(())
}

fn all_finite(values: &[f16]) -> bool {
    // No early exit, so that the loop vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}
