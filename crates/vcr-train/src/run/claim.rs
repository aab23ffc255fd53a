//! Taking a folder for training, without overwriting or mixing up anything.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vcr_data::Vocabulary;
use vcr_data::files::write_atomically;

use super::{CONFIG, INPUTS, Inputs, LATEST, Run, TOKENIZER};
use crate::Settings;
use crate::settings::ScheduleKind;

/// Settings that a resumed run may change: its length, and how it fits the machine.
const FREE_ON_RESUME: [&str; 10] = [
    "train.epochs",
    "train.steps",
    "train.checkpoint_steps",
    "train.checkpoint_minutes",
    "train.patience",
    "train.micro_batch",
    "train.micro_tokens",
    "train.fit_micro_batch",
    "train.precision",
    "text.store_features",
];

/// A run that this process alone may write.
pub struct Claim {
    pub run: Run,
    _lock: File,
}

/// Refuses a folder that holds anything but, when resuming, a run with these settings.
pub fn check_claim(folder: &Path, settings: &Settings, resume: bool) -> Result<()> {
    let shown = folder.display();
    if !folder.join(CONFIG).exists() {
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        let is_hidden =
            |entry: std::fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
        ensure!(
            !folder.is_file() && entries.all(is_hidden),
            "{shown} exists and is not a run; name a new folder"
        );
        return Ok(());
    }
    ensure!(
        resume,
        "{shown} already holds a run; add --resume to continue it, or name a new folder"
    );
    check_settings(folder, &Settings::read(&folder.join(CONFIG))?, settings)
}

pub(super) fn check_settings(folder: &Path, earlier: &Settings, now: &Settings) -> Result<()> {
    let shown = folder.display();
    let changes: Vec<_> = (earlier.differences(now)?.into_iter())
        .filter(|(key, ..)| !FREE_ON_RESUME.contains(&key.as_str()))
        .map(|(key, was, now)| format!("`{key}` was {was} and is now {now}"))
        .collect();
    ensure!(
        changes.is_empty(),
        "cannot resume {shown}: {}; restore that, or name a new folder",
        changes.join(", ")
    );
    Ok(())
}

impl Claim {
    pub fn take(
        folder: &Path,
        settings: Settings,
        inputs: Inputs,
        vocabulary: &Vocabulary,
        resume: bool,
    ) -> Result<Self> {
        let shown = folder.display();
        let lock =
            std::fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock")));
        let lock = lock.with_context(|| shown.to_string())?;
        if let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
            anyhow::bail!("another process is training {shown}; wait for it, or name a new folder");
        }
        check_claim(folder, &settings, resume)?;
        vcr_data::files::remove_partial(folder)?;
        if folder.join(LATEST).exists() {
            let earlier = Run::open(folder)?;
            check_inputs(&earlier.inputs, &inputs)
                .with_context(|| format!("cannot resume {shown}"))?;
            if settings.schedule.kind == ScheduleKind::Linear
                && (earlier.settings.train.epochs, earlier.settings.train.steps)
                    != (settings.train.epochs, settings.train.steps)
            {
                eprintln!(
                    "warning: the learning rate now falls to 0 at another step, so it jumps here"
                );
            }
        }

        // `config.toml` comes first, since it is what marks the folder as a run.
        let config = toml::to_string(&settings)?;
        write_atomically(&folder.join(CONFIG), |file| file.write_all(config.as_bytes()))?;
        write_atomically(&folder.join(INPUTS), |file| {
            Ok(serde_json::to_writer_pretty(file, &inputs)?)
        })?;
        vocabulary.write(&folder.join(TOKENIZER))?;
        Ok(Self { run: Run { folder: folder.into(), settings, inputs }, _lock: lock })
    }
}

fn check_inputs(earlier: &Inputs, now: &Inputs) -> Result<()> {
    for (what, is_same) in [
        ("train split", earlier.train_fingerprint == now.train_fingerprint),
        ("val split", earlier.val_fingerprint == now.val_fingerprint),
        ("backbone", earlier.custom_backbone == now.custom_backbone),
        ("similarity", earlier.custom_similarity == now.custom_similarity),
    ] {
        ensure!(
            is_same,
            "the {what} is not the one that it was started with; restore that, or name a new folder"
        );
    }
    earlier.check_encoders(&now.encoders)
}
