//! CubeCL's cache files as lists of records. It only ever appends to them: CBOR for compiled
//! kernels, and lines of JSON for tuning results.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use vcr_data::files::Fingerprint;

/// One compiled kernel or tuning result.
pub struct Record {
    /// Its file within the cache's folder, and then a digest of its key: `cuda/…/chunk0.cbor/1f…`.
    pub name: String,
    pub bytes: Vec<u8>,
}

#[derive(Deserialize)]
struct Keyed<K> {
    key: K,
}

/// The folder that CubeCL reads and writes.
pub struct Folder {
    pub path: PathBuf,
    /// How much of each file has been put there or taken from it.
    known_bytes: HashMap<PathBuf, u64>,
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, known_bytes: HashMap::new() }
    }

    /// Only before CubeCL starts.
    pub fn put(&mut self, record: &Record) -> Result<()> {
        let file = self.path.join(record.name.rsplit_once('/').context("a record has a file")?.0);
        fs::create_dir_all(file.parent().unwrap_or(&self.path))?;
        File::options().create(true).append(true).open(&file)?.write_all(&record.bytes)?;
        *self.known_bytes.entry(file).or_default() += record.bytes.len() as u64;
        Ok(())
    }

    /// The records that CubeCL has added since the last call. One that it is still writing waits.
    pub fn take_new(&mut self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for path in files_in(&self.path)? {
            let parts = path.strip_prefix(&self.path)?.iter().map(|part| part.to_string_lossy());
            let name = Vec::from_iter(parts).join("/");
            let first_record = match name.rsplit('/').next() {
                // It lists the kernels, which CubeCL also finds without it.
                Some("toc.json.log") => continue,
                Some(file) if file.ends_with(".cbor") => first_of_cbor,
                Some(file) if file.ends_with(".json.log") => first_line,
                _ => continue,
            };
            let (mut file, mut added) = (File::open(&path)?, Vec::new());
            let known = self.known_bytes.entry(path).or_default();
            file.seek(SeekFrom::Start(*known))?;
            file.read_to_end(&mut added)?;
            let mut rest = &added[..];
            while let Some((key, length)) = first_record(rest) {
                let name = format!("{name}/{}", Fingerprint::default().add(key).hex());
                records.push(Record { name, bytes: rest[..length].into() });
                (rest, *known) = (&rest[length..], *known + length as u64);
            }
        }
        Ok(records)
    }
}

/// The key and the length of the first record, if it is whole.
fn first_of_cbor(bytes: &[u8]) -> Option<(String, usize)> {
    let mut rest = bytes;
    let Keyed::<ciborium::Value> { key } = ciborium::from_reader(&mut rest).ok()?;
    Some((format!("{key:?}"), bytes.len() - rest.len()))
}

fn first_line(bytes: &[u8]) -> Option<(String, usize)> {
    let length = bytes.iter().position(|&byte| byte == b'\n')? + 1;
    let Keyed::<serde_json::Value> { key } = serde_json::from_slice(&bytes[..length]).ok()?;
    Some((key.to_string(), length))
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_in(&path)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}
