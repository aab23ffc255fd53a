//! Opening files safely, writing them whole, and telling when their content has changed.

mod atomic;
mod quotes;
pub(crate) mod table;

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufReader, Read};
use std::path::Path;

pub use atomic::{remove_partial, write_atomically};
use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Problem, Result};

/// Text that is safe in a terminal, a table or a chart: a control character is written as its
/// escape, such as `\u{1b}`.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        // XML forbids these two as well.
        if character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// A CSV cell that stays text: it is [`printable`], and what a spreadsheet would run as a formula
/// gets a leading `'`.
pub fn spreadsheet_text(text: &str) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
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
        let mut file = BufReader::with_capacity(1 << 16, open(path)?);
        let mut read = || {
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

/// Opens a regular file, or a link to one. Opening a pipe may wait for ever, and a device may
/// never end.
pub fn open(path: &Path) -> Result<File> {
    let attempt =
        || if path.metadata()?.is_file() { File::open(path) } else { Err(not_a_regular_file()) };
    attempt().map_err(Error::io(path))
}

fn not_a_regular_file() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "is a folder, pipe or device, not a regular file")
}

/// Points `link` at `target`, which need not exist yet. The dataset may have moved since the last time.
pub fn link(target: &Path, link: &Path) -> Result<()> {
    let target = std::path::absolute(target).map_err(Error::io(target))?;
    let is_right = || link.read_link().is_ok_and(|old| old == target);
    if is_right() {
        return Ok(());
    }
    if link.is_symlink() {
        _ = std::fs::remove_file(link).or_else(|_| std::fs::remove_dir(link));
    }
    #[cfg(unix)]
    let made = std::os::unix::fs::symlink(&target, link);
    #[cfg(windows)]
    let made = if target.is_dir() {
        std::os::windows::fs::symlink_dir(&target, link)
    } else {
        std::os::windows::fs::symlink_file(&target, link)
    };
    // Another shard may have been first.
    made.or_else(|error| if is_right() { Ok(()) } else { Err(error) }).map_err(|error| {
        let message = format!(
            "cannot be linked to the images ({error}); put it on a disk that has symbolic links"
        );
        Problem::new(link, message).into()
    })
}

/// Maps a large file into memory. No program may cut it or write into it meanwhile: reading a part
/// that has been cut off ends the process.
pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let file = open(path)?;
    // SAFETY: no mapping can rule out another program's writes. We replace shards only by renaming.
    unsafe { Mmap::map(&file) }.map_err(Error::io(path))
}

/// Refuses a file that is too large, without reading any of it.
pub(crate) fn read_at_most(path: &Path, mebibytes: u64) -> Result<Vec<u8>> {
    let file = open(path)?;
    let size = file.metadata().map_err(Error::io(path))?.len();
    if size > mebibytes << 20 {
        let message = format!("has {size} bytes; the limit is {mebibytes} MiB");
        return Err(Problem::new(path, message).into());
    }
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut bytes).map_err(Error::io(path))?;
    Ok(bytes)
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
