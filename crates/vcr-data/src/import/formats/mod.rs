//! The containers that features come in. None is mapped into memory: a map of a file that is
//! cut off ends the process, and every page that has been read counts as resident.

mod hdf5;
mod lmdb;
mod matrix;
mod numpy;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

pub use hdf5::Hdf5;
pub use lmdb::Lmdb;
pub use matrix::{Element, Matrix};
pub use numpy::Arrays;

use crate::files::Fingerprint;
use crate::{Error, Problem, Result};

/// The largest value under one key. An image's 100 regions with their class scores take 1.5 MB.
pub const MAX_VALUE_BYTES: usize = 64 << 20;

/// Why bytes could not be decoded.
pub type Fault = Box<dyn std::error::Error>;

/// A key within a file, to which a fault is attributed.
#[derive(Clone, Debug)]
pub struct Place {
    file: PathBuf,
    key: Option<String>,
}

impl Place {
    pub fn new(file: &Path, key: impl Into<String>) -> Self {
        Self { file: file.into(), key: Some(key.into()) }
    }

    pub fn whole(file: &Path) -> Self {
        Self { file: file.into(), key: None }
    }

    /// `message` includes the remedy.
    pub fn refuse(&self, message: impl Display) -> Error {
        Problem { field: self.key.clone(), ..Problem::new(&self.file, message) }.into()
    }

    pub fn damaged(&self, fault: impl Display) -> Error {
        // Some readers draw the offending text over several lines.
        let fault = fault.to_string().replace(char::is_control, " ");
        self.refuse(format!("is cut off or damaged ({fault}); copy or download the file again"))
    }

    pub fn of_other_data(&self, fault: impl Display) -> Error {
        self.refuse(format!("{fault}; give the files that were made for this split"))
    }

    pub fn missing(&self) -> Error {
        self.of_other_data("is missing")
    }
}

/// Adds a file's size and both its ends, which is quick at any size and survives a move.
pub fn add_ends(digest: &mut Fingerprint, path: &Path) -> Result<()> {
    add_ends_of_length(digest, path, 1 << 20)
}

pub fn add_ends_of_length(digest: &mut Fingerprint, path: &Path, length: u64) -> Result<()> {
    let mut add = || {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let length = length.min(size);
        digest.add_number(size);
        for start in [0, size - length] {
            digest.add(read_at(&file, start, length as usize)?);
        }
        Ok(())
    };
    add().map_err(Error::io(path))
}

pub fn read_at(mut file: &File, start: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.seek(SeekFrom::Start(start))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Reads one key's value to its end, however large it claims to be.
pub fn read_value(reader: impl Read) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    reader.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    check_value_size(bytes.len())?;
    Ok(bytes)
}

pub fn check_value_size(bytes: usize) -> Result<(), Fault> {
    if bytes <= MAX_VALUE_BYTES {
        Ok(())
    } else {
        Err(format!("a value is larger than {} MB", MAX_VALUE_BYTES >> 20).into())
    }
}
