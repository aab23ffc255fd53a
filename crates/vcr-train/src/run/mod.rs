//! The run folder.

mod checkpoint;
mod claim;
mod identity;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::Vocabulary;
use vcr_data::batch::InputShape;
use vcr_data::files::write_atomically;

use crate::features::{CheckedSplit, EncoderId};
use crate::{Scores, Settings};
pub(crate) use checkpoint::{Checkpoint, Tensors};
pub(crate) use claim::{Claim, check_claim};
pub(crate) use identity::Identity;

pub(crate) const CONFIG: &str = "config.toml";
const INPUTS: &str = "inputs.json";
const TOKENIZER: &str = "tokenizer.json";
const METRICS: &str = "metrics.jsonl";
const BEST: &str = "best.safetensors";
pub(crate) const LATEST: &str = "latest.safetensors";

/// A run folder. It can be moved, and evaluated on any backend.
#[derive(Clone, Debug)]
pub struct Run {
    folder: PathBuf,
    settings: Settings,
    pub(crate) inputs: Inputs,
}

/// What a run was trained on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inputs {
    pub data: PathBuf,
    pub features: PathBuf,
    pub train_fingerprint: String,
    pub val_fingerprint: String,
    pub encoders: Vec<EncoderId>,
    pub shape: InputShape,
    /// Whether code outside our crates took the place of `[model]`.
    pub custom_backbone: bool,
    /// Whether it took the place of `align.similarity`.
    pub custom_similarity: bool,
}

/// Which questions to evaluate or predict. Start from [`Run::source`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The dataset folder.
    pub data: PathBuf,
    /// The split in it.
    pub split: String,
    /// Where feature stores are found, or written if they are missing.
    pub features: PathBuf,
    /// Whether scores leave out the invalid questions. A leaderboard file never does.
    pub skip_invalid: bool,
}

impl Source {
    pub(crate) fn read_labelled(&self) -> Result<CheckedSplit> {
        CheckedSplit::read_labelled(self.data()?, &self.split, &self.features, self.skip_invalid)
    }

    pub(crate) fn data(&self) -> Result<&Path> {
        ensure!(
            self.data.is_dir(),
            "there is no dataset at {}; say where it is with --data",
            self.data.display()
        );
        Ok(&self.data)
    }
}

impl Run {
    /// Opens a run folder.
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        ensure!(
            folder.join(CONFIG).exists(),
            "{} is not a run folder: it has no {CONFIG}",
            folder.display()
        );
        let settings = Settings::read(&folder.join(CONFIG))?;
        settings.validate().with_context(|| folder.join(CONFIG).display().to_string())?;
        let path = folder.join(INPUTS);
        let inputs = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        Ok(Self { inputs: inputs().with_context(|| path.display().to_string())?, folder, settings })
    }

    /// Where the run is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Every setting that it was trained with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// A split of the dataset that it was trained on.
    pub fn source(&self, split: &str) -> Source {
        Source {
            data: self.inputs.data.clone(),
            split: split.into(),
            features: self.inputs.features.clone(),
            skip_invalid: self.settings.train.skip_invalid,
        }
    }

    /// The validation scores of the best epoch, as training recorded them.
    pub fn validation_scores(&self) -> Result<Scores> {
        (self.validation_history()?.into_iter())
            .reduce(|best, next| if next.merit() > best.merit() { next } else { best })
            .with_context(|| format!("{}: no epoch has finished", self.folder.display()))
    }

    /// The validation scores after each epoch.
    pub fn validation_history(&self) -> Result<Vec<Scores>> {
        #[derive(Deserialize)]
        struct Epoch {
            val: Scores,
        }
        let path = self.folder.join(METRICS);
        let epoch = |line: &str| Ok(serde_json::from_str::<Epoch>(line)?.val);
        let read = || -> Result<_> { std::fs::read_to_string(&path)?.lines().map(epoch).collect() };
        read().with_context(|| path.display().to_string())
    }

    pub(crate) fn vocabulary(&self) -> Result<Vocabulary> {
        Ok(Vocabulary::read(&self.folder.join(TOKENIZER))?)
    }

    pub(crate) fn best(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub(crate) fn latest(&self) -> PathBuf {
        self.folder.join(LATEST)
    }

    /// Makes `metrics` the line of `epoch`, dropping any left by an epoch that was never saved.
    pub(crate) fn record_epoch(&self, epoch: usize, metrics: &impl Serialize) -> Result<()> {
        let path = self.folder.join(METRICS);
        let earlier = std::fs::read_to_string(&path).unwrap_or_default();
        let line = serde_json::to_string(metrics)?;
        Ok(write_atomically(&path, |file| {
            earlier
                .lines()
                .take(epoch.saturating_sub(1))
                .chain([&*line])
                .try_for_each(|line| writeln!(file, "{line}"))
        })?)
    }
}

impl Inputs {
    /// Refuses encoders that would compute other features than the run has learnt from.
    pub fn check_encoders(&self, found: &[EncoderId]) -> Result<()> {
        ensure!(
            found.len() == self.encoders.len(),
            "`text.input` is not what this run was trained with"
        );
        for (trained, found) in self.encoders.iter().zip(found) {
            ensure!(
                trained.fingerprint == found.fingerprint,
                "this run was trained on features from {} ({}), and {} ({}) is another encoder; restore the original",
                trained.name,
                trained.fingerprint,
                found.name,
                found.fingerprint
            );
        }
        Ok(())
    }
}
