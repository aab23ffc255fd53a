//! `study.json`: what a study's folder remembers, so that a later release goes on with the same study.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::files::{Fingerprint, write_atomically};

use super::rounds::TUNING_FILE;
use crate::report::RESULT_FILES;
use crate::run::{CONFIG, preset_of_version_2};
use crate::{Run, Settings};

const FILE: &str = "study.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct StudyRecord {
    format_version: u32,
    /// The preset of a study that names none, once one has done so.
    default_preset: Option<String>,
    /// Each as it was when the study first used it.
    presets: BTreeMap<String, Settings>,
    /// Whether its runs choose their checkpoints on val even where it reports on val.
    pub chooses_on_val: bool,
    /// A digest of each result file that it has written; `None` while it writes them.
    written: Option<BTreeSet<String>>,
}

impl StudyRecord {
    /// Refuses a folder with result files that the study has not written, or that have been edited.
    pub fn read(out: &Path) -> Result<Self> {
        let (path, _lock) =
            (out.join(FILE), out.join(FILE).exists().then(|| lock(&out.join(".lock"))));
        let mut record = if path.exists() {
            let read = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(&path)?)?);
            read().with_context(|| {
                format!("{} cannot be read; restore it from a copy", path.display())
            })?
        } else {
            Self::before_there_was_one(out)
        };
        ensure!(
            record.format_version <= FORMAT_VERSION,
            "{} is of a later release; upgrade this one",
            path.display()
        );
        let found = results_in(out)?;
        let written = record.written.get_or_insert_with(|| found.values().cloned().collect());
        for (file, digest) in &found {
            ensure!(
                written.contains(digest),
                "{} is not as a study has written it; move it away, or name a new folder",
                file.display()
            );
        }
        let charts = out.join("report-charts");
        ensure!(
            !charts.exists() || path.exists() || record.chooses_on_val,
            "{} belongs to no study; name a new folder",
            charts.display()
        );
        Ok(record)
    }

    /// Studies of run formats 1 and 2 have only their runs. Real data then defaulted to `vanilla`.
    fn before_there_was_one(out: &Path) -> Self {
        let inner = subfolders(out).flat_map(|folder| subfolders(&folder));
        let configs = inner.chain([out.into()]).flat_map(|folder| subfolders(&folder.join("runs")));
        let seeds = configs.flat_map(|folder| subfolders(&folder)).filter(|folder| {
            folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"seed-"))
                && folder.join(CONFIG).exists()
        });
        let runs = Vec::from_iter(seeds.filter_map(|folder| Run::open(folder).ok()));
        Self {
            default_preset: runs
                .iter()
                .map(|run| run.settings().preset.clone())
                .find(|preset| preset == "vanilla"),
            chooses_on_val: runs.iter().any(|run| run.inputs.details.is_none()),
            written: runs.is_empty().then(BTreeSet::new),
            ..Self::default()
        }
    }

    /// `today` is what a new study would take.
    pub fn default_preset(&mut self, today: &str) -> String {
        // One folder may hold studies of generated scenes beside those of real data.
        if today.starts_with("scenes-") {
            today.into()
        } else {
            self.default_preset.get_or_insert(today.into()).clone()
        }
    }

    pub fn preset(&mut self, name: &str) -> Result<Settings> {
        if !self.presets.contains_key(name) {
            let today = Settings::preset(name)?;
            // Only a study from before there was a record chooses on val.
            let preset = if self.chooses_on_val { preset_of_version_2(today) } else { today };
            self.presets.insert(name.into(), preset);
        }
        Ok(self.presets[name].clone())
    }

    /// Saves it, and keeps what other processes have saved meanwhile.
    pub fn save(&mut self, out: &Path) -> Result<()> {
        let _lock = lock(&out.join(".lock"))?;
        self.take_in(out);
        self.write(out)
    }

    /// Lets `write` replace the result files, one process at a time.
    pub fn write_results(&mut self, out: &Path, write: impl FnOnce() -> Result<()>) -> Result<()> {
        // Training has taken hours, in which someone may have put a file there.
        Self::read(out)?;
        let _lock = lock(&out.join(".lock"))?;
        self.take_in(out);
        self.written = None;
        self.write(out)?;
        write()?;
        self.written = Some(results_in(out)?.into_values().collect());
        self.write(out)
    }

    fn take_in(&mut self, out: &Path) {
        if let Some(stored) = std::fs::read(out.join(FILE))
            .ok()
            .and_then(|json| serde_json::from_slice::<Self>(&json).ok())
        {
            self.presets.extend(stored.presets);
            self.written = stored.written;
        }
    }

    fn write(&mut self, out: &Path) -> Result<()> {
        self.format_version = FORMAT_VERSION;
        Ok(write_atomically(&out.join(FILE), |file| Ok(serde_json::to_writer_pretty(file, self)?))?)
    }
}

/// Each result file with its digest.
fn results_in(out: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let files = RESULT_FILES.into_iter().chain([TUNING_FILE]).map(|name| out.join(name));
    let digest = |file: PathBuf| {
        let digest = Fingerprint::default().add_file(&file)?.hex();
        Ok((file, digest))
    };
    files.filter(|file| file.exists()).map(digest).collect()
}

pub fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut folders =
        Vec::from_iter(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
    folders.sort();
    folders.into_iter()
}

/// Waits for the lock. Without locks, as on some network disks, two processes may do the same work.
pub fn lock(path: &Path) -> Result<File> {
    let create =
        || std::fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| File::create(path));
    let file = create().with_context(|| path.display().to_string())?;
    _ = file.lock();
    Ok(file)
}
