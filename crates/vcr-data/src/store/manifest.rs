//! `store.json`: what a store was built from.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Provenance;
use crate::dataset::record::parse_json;
use crate::files::{self, Fingerprint};
use crate::{Problem, Result};

const FORMAT_VERSION: u32 = 1;
pub(super) const FILE: &str = "store.json";
const MAX_FILE_MIB: u64 = 1;
/// VCR's largest store has 426,000 entries.
const MAX_ENTRIES: usize = 1 << 24;
/// A shard is computed in memory.
const MAX_ENTRIES_PER_SHARD: usize = 4096;
const MAX_WIDTH: usize = 1 << 20;
const REMEDY: &str = "delete this store to rebuild it";

/// What a store holds, and what it was computed from.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Manifest {
    /// The version of the store format.
    pub format_version: u32,
    /// What an entry is, such as `regions` or `words`.
    pub content: String,
    /// The encoder's name, for people.
    pub encoder: String,
    /// A digest of the encoder's weights and settings.
    pub encoder_fingerprint: String,
    /// A digest of the encoder's input.
    pub data_fingerprint: String,
    /// Values per row.
    pub width: usize,
    /// Entries in the store.
    pub entries: usize,
    /// Entries in each shard but the last.
    pub entries_per_shard: usize,
    /// Present if the features came from another tool's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<Provenance>,
}

impl Manifest {
    /// Describes a store of `entries` matrices with `width` columns.
    pub fn new(content: &str, entries: usize, width: usize) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            content: content.into(),
            encoder: String::new(),
            encoder_fingerprint: String::new(),
            data_fingerprint: String::new(),
            width,
            entries,
            // Small enough that an interruption loses little, large enough for few files.
            entries_per_shard: entries.div_ceil(256).clamp(128, 512),
            imported: None,
        }
    }

    /// Names the encoder.
    pub fn with_encoder(self, name: &str, fingerprint: &str) -> Self {
        Self { encoder: name.into(), encoder_fingerprint: fingerprint.into(), ..self }
    }

    /// Names the data.
    pub fn with_data(self, fingerprint: &str) -> Self {
        Self { data_fingerprint: fingerprint.into(), ..self }
    }

    /// A folder name that differs whenever the data or the encoder does.
    pub fn folder_name(&self) -> String {
        let mut digest = Fingerprint::default();
        digest.add(&self.encoder_fingerprint).add(&self.data_fingerprint);
        format!("{}-{}", self.content, digest.hex())
    }

    /// Reads the manifest of the store in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Version {
            format_version: u32,
        }
        let path = folder.join(FILE);
        let bytes = files::read_at_most(&path, MAX_FILE_MIB)?;
        let damaged = |problem: Problem| Problem {
            message: format!("the file is damaged ({}); {REMEDY}", problem.message),
            ..problem
        };
        let version = parse_json::<Version>(&bytes, &path).map_err(damaged)?.format_version;
        if version != FORMAT_VERSION {
            let message =
                format!("is {version}, and this release reads {FORMAT_VERSION}; upgrade it");
            return Err(Problem::new(&path, message).in_field("format_version").into());
        }
        let manifest: Self = parse_json(&bytes, &path).map_err(damaged)?;
        manifest.check_counts(&path).map_err(damaged)?;
        Ok(manifest)
    }

    fn check_counts(&self, path: &Path) -> Result<(), Problem> {
        for (field, count, least, most) in [
            ("width", self.width, 1, MAX_WIDTH),
            ("entries", self.entries, 0, MAX_ENTRIES),
            ("entries_per_shard", self.entries_per_shard, 1, MAX_ENTRIES_PER_SHARD),
        ] {
            if !(least..=most).contains(&count) {
                let message = format!("{count} is not between {least} and {most}");
                return Err(Problem::new(path, message).in_field(field));
            }
        }
        Ok(())
    }

    /// A digest of all that gives the stored values their meaning. Shards hold it, so it is part
    /// of the format: a field added to [`Provenance`] must be left out of the JSON when absent.
    pub(super) fn identity(&self) -> Fingerprint {
        let mut digest = Fingerprint::default();
        digest.add(&self.content).add(&self.encoder_fingerprint).add(&self.data_fingerprint);
        digest.add_number(self.width as u64).add_number(self.entries as u64);
        digest.add(serde_json::to_vec(&self.imported).expect("plain data can be written as JSON"));
        digest
    }

    pub(super) fn read_matching(folder: &Path, expected: &Self) -> Result<Self> {
        let found = Self::read(folder)?;
        let shape = |m: &Self| format!("{} {} entries of width {}", m.entries, m.content, m.width);
        let encoder = |m: &Self| format!("{} ({})", m.encoder, m.encoder_fingerprint);
        let difference = if found.encoder_fingerprint != expected.encoder_fingerprint {
            format!("by another encoder: {}, not {}", encoder(&found), encoder(expected))
        } else if found.data_fingerprint != expected.data_fingerprint {
            format!(
                "from other data: {}, not {}",
                found.data_fingerprint, expected.data_fingerprint
            )
        } else if found.imported != expected.imported {
            "from other files".into()
        } else if shape(&found) != shape(expected) {
            format!("with {}, not {}", shape(&found), shape(expected))
        } else {
            return Ok(found);
        };
        let message =
            format!("these features were built {difference}; move this store away to rebuild it");
        Err(Problem::new(folder, message).into())
    }

    pub(super) fn stored_or(folder: &Path, expected: &Self) -> Result<Self> {
        let path = folder.join(FILE);
        if path.exists() {
            return Self::read_matching(folder, expected);
        }
        expected.check_counts(&path)?;
        Ok(expected.clone())
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        files::write_atomically(&folder.join(FILE), |file| {
            Ok(serde_json::to_writer_pretty(file, self)?)
        })
    }

    /// Each shard's file and entries.
    pub(super) fn shards(&self, folder: &Path) -> impl Iterator<Item = (PathBuf, Range<usize>)> {
        (0..self.entries).step_by(self.entries_per_shard).enumerate().map(move |(number, start)| {
            let end = self.entries.min(start.saturating_add(self.entries_per_shard));
            (folder.join(format!("shard-{number:05}.safetensors")), start..end)
        })
    }
}
