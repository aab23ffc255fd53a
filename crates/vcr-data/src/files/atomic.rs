//! Writing a file whole, and clearing away what a killed writer left.
//!
//! A writer locks its partial file. The system drops the lock when the process ends, however it
//! ends, so a partial file that can be locked has been abandoned.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::{Fingerprint, not_a_regular_file};
use crate::{Error, Result};

const PARTIAL: &str = ".partial-";

/// Writes a file that appears complete or not at all, replacing any that was there. Also removes
/// what killed attempts at the same file have left.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let attempt = || {
        // Renaming would put a plain file in the place of a device or a pipe.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(not_a_regular_file());
        }
        let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let prefix = format!("{PARTIAL}{}-", Fingerprint::default().add(name).hex());
        let _only_tidying = remove_abandoned(folder, &prefix);

        let file = create_locked(folder, &prefix)?;
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        file.persist(path)?;
        // Makes the new name outlast a power cut, on systems that can sync a folder.
        let _where_possible = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    attempt().map_err(Error::io(path))
}

/// Removes the `.partial-*` files that killed writers have left directly in `folder`. Meant for
/// the holder of the folder's lock; a file that is still being written is spared all the same.
pub fn remove_partial(folder: &Path) -> Result<()> {
    remove_abandoned(folder, PARTIAL).map_err(Error::io(folder))
}

fn create_locked(folder: &Path, prefix: &str) -> io::Result<NamedTempFile> {
    loop {
        // `make_in` keeps the user's umask, where `tempfile_in` would make the file private.
        let file =
            tempfile::Builder::new().prefix(prefix).make_in(folder, |p| File::create_new(p))?;
        // Where the file system has no locks, nobody can take the file for abandoned either.
        let _where_possible = file.as_file().lock();
        // Until it was locked, it looked abandoned.
        if file.path().try_exists()? {
            return Ok(file);
        }
    }
}

fn remove_abandoned(folder: &Path, prefix: &str) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
            && let Err(error) = std::fs::remove_file(entry.path())
            // Its writer may have finished and renamed it meanwhile.
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}
