//! Compiled kernels and tuning results, kept from one start to the next.
//!
//! CubeCL appends to its cache files in place, and knows neither the card's model nor a kernel's
//! source. So each process gives it a folder of its own, filled from an archive that is named by
//! the card, the compiler and this program. Archives are replaced whole, so jobs can share them.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use vcr_data::files::{Fingerprint, write_atomically};
use zip::write::SimpleFileOptions;

const PREFIX: &str = "vcr-train-kernels-";
const LOCK: &str = ".in-use";

struct Cache {
    folder: PathBuf,
    _lock: File,
    archive: Option<PathBuf>,
    /// The folder's size when it last equalled the archive.
    saved_bytes: u64,
}

static CACHE: Mutex<Option<Cache>> = Mutex::new(None);

fn cache() -> MutexGuard<'static, Option<Cache>> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Points CubeCL at this process's folder, except where a `cubecl.toml` or the calling program has
/// chosen. Call it before any device is used.
pub fn configure(keeps_kernels: bool) -> Result<()> {
    if CubeClRuntimeConfig::storage().lock().is_some() {
        return Ok(());
    }
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    remove_abandoned();
    let folder = tempfile::Builder::new().prefix(PREFIX).tempdir();
    let folder = folder.context("cannot make a temporary folder for kernels; set TMPDIR")?.keep();
    // It gets its name only once it is locked.
    let lock = tempfile::NamedTempFile::new_in(&folder)?;
    _ = lock.as_file().try_lock();
    let lock = lock.persist(folder.join(LOCK))?;
    if matches!(config.autotune.cache, CacheConfig::Target) {
        config.autotune.cache = CacheConfig::File(folder.clone());
    }
    if keeps_kernels && config.compilation.cache.is_none() {
        config.compilation.cache = Some(CacheConfig::File(folder.clone()));
    }
    CubeClRuntimeConfig::set(config);
    *cache() = Some(Cache { folder, _lock: lock, archive: None, saved_bytes: 0 });
    Ok(())
}

/// Fills the folder from the archive of `card`, which names the model and the compiler. Returns
/// whether there was one.
pub fn load(card: &str) -> Result<bool> {
    let mut cache = cache();
    let Some((cache, home)) = cache.as_mut().zip(dirs::cache_dir()) else { return Ok(false) };
    let words: Vec<_> =
        card.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let program = Fingerprint::default().add(card).add_file(&std::env::current_exe()?)?.hex();
    let name = format!("{:.100}-{program}.zip", words.join("-"));
    let archive = cache.archive.insert(home.join("vcr-train").join("kernels").join(name));
    let Ok(file) = File::open(&archive) else { return Ok(false) };
    if let Err(error) = zip::ZipArchive::new(file).and_then(|mut zip| zip.extract(&cache.folder)) {
        warning!("{} is damaged ({error}), so it will be made again", archive.display());
        files_in(&cache.folder)?.iter().try_for_each(|(file, _)| fs::remove_file(file))?;
        return Ok(false);
    }
    cache.saved_bytes = size_of_files(&cache.folder)?;
    Ok(true)
}

/// Replaces the archive, if anything has been compiled or tuned since it was read.
pub fn save() {
    let mut cache = cache();
    let Some(cache) = cache.as_mut() else { return };
    if let Err(error) = cache.save() {
        warning!("cannot keep the compiled kernels ({error:#}); set XDG_CACHE_HOME");
        cache.archive = None;
    }
}

/// Removes this process's folder. No device may be used afterwards.
pub fn close() {
    if let Some(cache) = cache().take() {
        _ = fs::remove_dir_all(cache.folder);
    }
}

impl Cache {
    fn save(&mut self) -> Result<()> {
        let bytes = size_of_files(&self.folder)?;
        let Some(archive) = self.archive.as_ref().filter(|_| bytes != self.saved_bytes) else {
            return Ok(());
        };
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (file, _) in files_in(&self.folder)? {
            let options = SimpleFileOptions::default().compression_level(Some(1));
            zip.start_file_from_path(file.strip_prefix(&self.folder)?, options)?;
            zip.write_all(&fs::read(file)?)?;
        }
        // Another thread has been compiling, so a file may end within an entry.
        if size_of_files(&self.folder)? != bytes {
            return Ok(());
        }
        let packed = zip.finish()?.into_inner();
        fs::create_dir_all(archive.parent().context("an archive has a folder")?)?;
        write_atomically(archive, |file| file.write_all(&packed))?;
        self.saved_bytes = bytes;
        Ok(())
    }
}

/// Each of CubeCL's files with its size, but for their locks.
fn files_in(folder: &Path) -> Result<Vec<(PathBuf, u64)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_in(&path)?);
        } else if !path.ends_with(LOCK) && path.extension().is_none_or(|end| end != "lock") {
            files.push((path.clone(), path.metadata()?.len()));
        }
    }
    Ok(files)
}

fn size_of_files(folder: &Path) -> Result<u64> {
    Ok(files_in(folder)?.iter().map(|file| file.1).sum())
}

/// The folders of processes that were killed, or that never called [`close`].
fn remove_abandoned() {
    for entry in fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
        if is_ours && File::open(entry.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}
