//! Keeping the processes that fill one store out of each other's way.

use std::fs::File;
use std::path::Path;

use crate::{Error, Part, Result, files};

/// The right to write a part of a store. Parts work side by side. A process that wants the whole
/// waits, and finds the work done.
pub(super) struct StoreLock {
    _file: File,
    is_exclusive: bool,
}

impl StoreLock {
    pub fn wait(folder: &Path, part: Part) -> Result<Self> {
        let is_exclusive = part == Part::WHOLE;
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        let file = lock(&folder.join(".lock"), is_exclusive)?;
        if is_exclusive {
            files::remove_partial(folder)?;
        }
        Ok(Self { _file: file, is_exclusive })
    }

    /// Calls `write` unless `path` exists. Parts may overlap, as 0/2 and 0/3 do, so each takes
    /// the file's own lock first.
    pub fn write_once<E: From<Error>>(
        &self,
        path: &Path,
        write: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let name = path.file_name().unwrap_or_default();
        let lock_path = path.with_file_name(format!(".lock-{}", name.display()));
        let must_lock = !self.is_exclusive && !path.exists();
        let _lock = must_lock.then(|| lock(&lock_path, true)).transpose()?;
        if !path.exists() {
            write()?;
        }
        // Safe only now: whoever locks this file or a new one of its name finds nothing to write.
        let _if_there_is_one = std::fs::remove_file(lock_path);
        Ok(())
    }
}

fn lock(path: &Path, is_exclusive: bool) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path);
    file.and_then(|file| if is_exclusive { file.lock() } else { file.lock_shared() }.map(|()| file))
        .map_err(Error::io(path))
}
