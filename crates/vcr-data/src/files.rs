//! Writing files whole, and telling when their content has changed.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result};

/// Writes a file that appears complete or not at all, replacing any that was there.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let attempt = || {
        let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        // `make_in` keeps the user's umask, where `tempfile_in` would make the file private.
        let file = tempfile::Builder::new()
            .prefix(".partial-")
            .make_in(folder, |p| File::create_new(p))?;
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(Error::io(path))
}

/// A CSV cell that stays text: what a spreadsheet would run as a formula gets a leading `'`.
pub fn spreadsheet_text(text: &str) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}

/// A 64-bit digest of a sequence of values, the same on every platform and in every release.
#[derive(Clone, Default)]
pub struct Fingerprint(Xxh3);

impl Fingerprint {
    /// Adds a string of bytes.
    pub fn add(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.add_number(bytes.as_ref().len() as u64);
        self.0.update(bytes.as_ref());
        self
    }

    /// Adds a number.
    pub fn add_number(&mut self, number: u64) -> &mut Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    /// Adds the content of a file.
    pub fn add_file(&mut self, path: &Path) -> Result<&mut Self> {
        // Streamed, so that an encoder's weights are not resident twice.
        let mut read = || {
            let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
            self.add_number(file.get_ref().metadata()?.len());
            io::copy(&mut file, &mut self.0)
        };
        read().map_err(Error::io(path))?;
        Ok(self)
    }

    /// The digest.
    pub fn number(&self) -> u64 {
        self.0.finish()
    }

    /// The digest as 16 hexadecimal digits.
    pub fn hex(&self) -> String {
        format!("{:016x}", self.number())
    }
}

pub(crate) fn map(path: &Path) -> Result<memmap2::Mmap> {
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: we replace files by renaming and never write into one that may be mapped.
    unsafe { memmap2::Mmap::map(&file) }.map_err(Error::io(path))
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
