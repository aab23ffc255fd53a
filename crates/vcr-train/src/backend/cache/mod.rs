//! Compiled kernels and tuning results, kept from one start to the next.
//!
//! CubeCL appends to its cache files in place, and knows neither the card's model nor a kernel's
//! source. So each process gives it a folder of its own, filled from an archive that is named by
//! the card, the compiler and this program. What it adds is merged into that archive as it goes.

#[cfg(feature = "cuda")]
pub mod ahead;
mod archive;
mod records;

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use vcr_data::files::Fingerprint;

use archive::Archive;
use records::{Folder, Record};

const PREFIX: &str = "vcr-train-kernels-";
const LOCK: &str = ".in-use";
/// A process that is killed loses what it has compiled in this long.
const BETWEEN_SAVES: Duration = Duration::from_secs(5);

struct Cache {
    folder: Folder,
    _lock: File,
    archive: Option<Archive>,
    unsaved: Vec<Record>,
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
    let folder = Folder::new(folder);
    *cache() = Some(Cache { folder, _lock: lock, archive: None, unsaved: Vec::new() });
    std::thread::spawn(|| {
        while cache().is_some() {
            std::thread::sleep(BETWEEN_SAVES);
            save();
        }
    });
    Ok(())
}

/// Fills the folder from the archive of `card`, which names the model and the compiler, and of the
/// `toolkit` that has the headers. Returns whether there was one.
pub fn load(card: &str, toolkit: Option<PathBuf>) -> Result<bool> {
    let mut cache = cache();
    let Some((cache, home)) = cache.as_mut().zip(dirs::cache_dir()) else { return Ok(false) };
    let words: Vec<_> =
        card.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let setup = format!("{card} {toolkit:?}");
    let program = Fingerprint::default().add(setup).add_file(&std::env::current_exe()?)?.hex();
    let name = format!("{:.100}-{program}.zip", words.join("-"));
    let archive = cache.archive.insert(Archive(home.join("vcr-train").join("kernels").join(name)));
    if !archive.0.exists() {
        return Ok(false);
    }
    match archive.read() {
        Ok(records) => {
            records.iter().try_for_each(|record| cache.folder.put(record)).map(|()| true)
        }
        Err(error) => {
            warning!("{} is damaged ({error}), so it will be made again", archive.0.display());
            _ = fs::remove_file(&archive.0);
            Ok(false)
        }
    }
}

/// Adds to the archive whatever has been compiled or tuned since the last time.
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
        _ = fs::remove_dir_all(cache.folder.path);
    }
}

impl Cache {
    fn save(&mut self) -> Result<()> {
        let Some(archive) = &self.archive else { return Ok(()) };
        self.unsaved.extend(self.folder.take_new()?);
        if !self.unsaved.is_empty() {
            archive.merge(&std::mem::take(&mut self.unsaved))?;
        }
        Ok(())
    }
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
