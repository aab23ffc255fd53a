//! A ZIP file with an entry for each record. Processes add to it, and it is replaced whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Cursor, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use vcr_data::files::write_atomically;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::records::Record;

pub struct Archive(pub PathBuf);

impl Archive {
    fn open(&self) -> Result<ZipArchive<File>> {
        Ok(ZipArchive::new(File::open(&self.0)?)?)
    }

    pub fn read(&self) -> Result<Vec<Record>> {
        let (mut zip, mut records) = (self.open()?, Vec::new());
        for index in 0..zip.len() {
            let (mut entry, mut bytes) = (zip.by_index(index)?, Vec::new());
            ensure!(entry.enclosed_name().is_some(), "an entry lies outside it");
            entry.read_to_end(&mut bytes)?;
            records.push(Record { name: entry.name().into(), bytes });
        }
        Ok(records)
    }

    /// Of its records; none if it is missing.
    pub fn names(&self) -> HashSet<String> {
        self.open().map(|zip| zip.file_names().map(Into::into).collect()).unwrap_or_default()
    }

    /// Adds those of `records` that it lacks.
    pub fn merge(&self, records: &[Record]) -> Result<()> {
        let folder = self.0.parent().context("an archive has a folder")?;
        fs::create_dir_all(folder)?;
        // Where files cannot be locked, one process's records may be lost and compiled again.
        let lock = File::create(folder.join(".lock"))?;
        _ = lock.lock();

        let (mut merged, mut names) = (ZipWriter::new(Cursor::new(Vec::new())), HashSet::new());
        if let Ok(earlier) = self.open() {
            names.extend(earlier.file_names().map(String::from));
            merged.merge_archive(earlier)?;
        }
        for Record { name, bytes } in records {
            if names.insert(name.clone()) {
                merged.start_file(name, SimpleFileOptions::default().compression_level(Some(1)))?;
                merged.write_all(bytes)?;
            }
        }
        let packed = merged.finish()?.into_inner();
        Ok(write_atomically(&self.0, |file| file.write_all(&packed))?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::records::Folder;
    use super::*;

    const KERNELS: &str = "cuda/0.10.0/ptx/chunk0.cbor";
    const TUNING: &str = "autotune/0.10.0/device/products.json.log";

    fn kernel(key: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        ciborium::into_writer(&json!({"key": key, "value": {"ptx": [1, 2]}}), &mut bytes).unwrap();
        bytes
    }

    fn write(folder: &Folder, file: &str, bytes: &[u8]) {
        let path = folder.path.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::options().create(true).append(true).open(path).unwrap().write_all(bytes).unwrap();
    }

    #[test]
    fn caches_merge_without_repeats_or_half_written_records() {
        let scratch = tempfile::tempdir().unwrap();
        let [mut first, mut second, mut later] =
            ["a", "b", "c"].map(|name| Folder::new(scratch.path().join(name)));
        let archive = Archive(scratch.path().join("kept/card.zip"));
        write(&first, KERNELS, &[kernel(1), kernel(2)].concat());
        write(&first, TUNING, b"{\"key\":1,\"value\":3}\n{\"key\":2");
        write(&second, KERNELS, &[&kernel(2), &kernel(3)[..9]].concat());
        write(&second, TUNING, b"{\"key\":1,\"value\":4}\n");
        for folder in [&mut first, &mut second] {
            archive.merge(&folder.take_new().unwrap()).unwrap();
        }
        assert_eq!(archive.names().len(), 3);
        write(&second, KERNELS, &kernel(3)[9..]);
        archive.merge(&second.take_new().unwrap()).unwrap();

        archive.read().unwrap().iter().for_each(|record| later.put(record).unwrap());
        let read = |file| fs::read(later.path.join(file)).unwrap();
        assert_eq!(read(KERNELS), [1, 2, 3].map(kernel).concat());
        assert_eq!(read(TUNING), b"{\"key\":1,\"value\":3}\n");
        assert!(later.take_new().unwrap().is_empty());
    }
}
