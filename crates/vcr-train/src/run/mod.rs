//! The run folder.

mod checkpoint;
mod identity;
mod inputs;
mod lock;
mod loss_scale;
mod metrics;
mod migrate;
mod networks;
mod schedule;
mod source;
mod state;
mod tensorboard;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::{Backend, Module};
use vcr_data::files::write_atomically;
use vcr_data::{DefaultBoxes, Split, Vocabulary};

use crate::inputs::{CheckedSplit, Dataset, find_files, hub_name_in, refuse_overlap};
use crate::settings::TextInput;
use crate::{Scores, Settings};
pub(crate) use checkpoint::{Checkpoint, Tensors};
pub(crate) use identity::{Identity, check_resumable};
pub(crate) use inputs::Inputs;
pub(crate) use lock::RunLock;
pub(crate) use loss_scale::LossScale;
pub(crate) use metrics::{Metrics, Terms};
pub(crate) use migrate::{preset_of_version_2, settings_to_resume};
pub(crate) use networks::Networks;
pub use source::Source;
pub(crate) use state::{Hyperparameters, Saved, State, StepOutcome};
pub(crate) use tensorboard::TensorBoardWriter;

pub(crate) const CONFIG: &str = "config.toml";
pub(crate) const INPUTS: &str = "inputs.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const BEST: &str = "best.safetensors";
const LATEST: &str = "latest.safetensors";

/// A run folder. It can be moved, and evaluated on any backend.
#[derive(Clone, Debug)]
pub struct Run {
    pub(crate) folder: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) inputs: Inputs,
}

/// The run that `path` names: a folder, or a checkpoint in one.
pub(crate) fn folder_of(path: &Path) -> Option<&Path> {
    let is_checkpoint = path.extension().is_some_and(|end| end == "safetensors");
    if path.is_dir() { Some(path) } else { path.parent().filter(|_| is_checkpoint) }
}

/// The folder of the run `name`. If it reads `owner/name` and there is no folder `owner`, it is
/// taken from the Hugging Face hub.
pub(crate) fn locate(name: &Path) -> Result<PathBuf> {
    let Some(name) = hub_name_in(name) else { return Ok(name.into()) };
    find_files(name, &[CONFIG, INPUTS, METRICS, BEST], &[TOKENIZER])
        .with_context(|| format!("{name} is not a run folder, nor an exported run on the hub"))
}

impl Run {
    /// Opens a run folder or, by its Hugging Face name, an [exported](Self::export) run.
    pub fn find(name: impl AsRef<Path>) -> Result<Self> {
        Self::open(locate(name.as_ref())?)
    }

    /// Opens a run folder.
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        let config = folder.join(CONFIG);
        ensure!(config.exists(), "{} is not a run folder: it has no {CONFIG}", folder.display());
        let (settings, inputs) = (Settings::read(&config)?, Inputs::read(&folder.join(INPUTS))?);
        // What a backbone of the user's own needs is known only once it is loaded.
        let checked = if inputs.custom_backbone {
            settings.check_ranges(usize::MAX)
        } else {
            settings.validate()
        };
        checked.with_context(|| config.display().to_string())?;
        let inputs = migrate::inputs(inputs, &settings);
        Ok(Self { folder, settings, inputs })
    }

    /// Writes the files that describe a run. One that is resumed keeps its tokeniser.
    pub(crate) fn create(
        lock: &RunLock,
        settings: Settings,
        inputs: Inputs,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        let run = Self { folder: lock.folder.clone(), settings, inputs };
        vcr_data::files::remove_partial(&run.folder)?;
        // `config.toml` comes first, since it is what marks the folder as a run.
        for (name, text) in
            [(CONFIG, toml::to_string(&run.settings)?), (INPUTS, run.inputs.to_json()?)]
        {
            write_atomically(&run.folder.join(name), |file| file.write_all(text.as_bytes()))?;
        }
        if !run.latest().exists() && run.has_tokenizer() {
            vocabulary.write(&run.tokenizer())?;
        }
        Ok(run)
    }

    /// Refuses to score it on `split` if it was trained on any of those questions.
    pub(crate) fn check_has_not_seen(&self, checked: &CheckedSplit) -> Result<()> {
        let (split, Inputs { data, train_fingerprint, .. }) = (&checked.split, &self.inputs);
        // Whoever names the training split means it.
        if split.name() == "train" || self.settings.train.epochs == 0 {
            return Ok(());
        }
        let trained_on = || {
            format!("{} was trained on questions that it is to be scored on", self.folder.display())
        };
        ensure!(
            checked.fingerprint() != *train_fingerprint,
            "{}: all of {}; name another dataset or split",
            trained_on(),
            split.path().display()
        );
        match Split::read_leniently_with(data, "train", &DefaultBoxes::Grid) {
            Ok((train, _)) if data.is_dir() => {
                refuse_overlap(split, &train).with_context(trained_on)
            }
            _ => Ok(()),
        }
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
        let own = Dataset { name: self.inputs.data.clone(), columns: Vec::new() };
        let Dataset { name, columns } = self.inputs.published.clone().unwrap_or(own);
        Source {
            data: name,
            columns,
            split: split.into(),
            features: self.inputs.features.clone(),
            skip_invalid: self.settings.train.skip_invalid,
        }
    }

    /// The validation scores of the best epoch, as training recorded them.
    pub fn validation_scores(&self) -> Result<Scores> {
        let state = Checkpoint::read_state(&self.best()).unwrap_or_default();
        if let Ok(scores) = serde_json::from_value(state["val"].clone()) {
            return Ok(scores);
        }
        let best = State::replay(self.metrics()?, &self.settings).best_scores;
        best.with_context(|| format!("{}: no epoch has finished", self.folder.display()))
    }

    /// Whether training has gone as far as the settings ask.
    pub fn is_finished(&self) -> Result<bool> {
        Ok(self.state()?.is_finished(&self.settings))
    }

    /// Where training stands. The latest checkpoint may have been deleted to save space.
    pub(crate) fn state(&self) -> Result<State> {
        let saved = Checkpoint::read_state(&self.latest()).map(serde_json::from_value::<Saved>);
        match saved {
            Ok(Ok(saved)) => Ok(saved.run),
            _ => Ok(State::replay(self.metrics()?, &self.settings)),
        }
    }

    /// Loads the weights in either of the run's checkpoints.
    pub(crate) fn load_weights<B: Backend, M: Module<B>>(
        &self,
        file: &Path,
        networks: &mut Networks<M>,
    ) -> Result<()> {
        let identity = Checkpoint::read(file, |Checkpoint { mut tensors, state }| {
            tensors.retain(|name, _| !name.starts_with("optimizer."));
            networks.load(tensors)?;
            let identity =
                if state.get("run").is_some() { state["identity"].clone() } else { state };
            Ok(serde_json::from_value::<Option<Identity>>(identity)?)
        })?;
        let Some(identity) = identity else { return Ok(()) };
        identity.check_loaded(self, networks.frozen_fingerprint()?)
    }

    pub(crate) fn metrics(&self) -> Result<Vec<Metrics>> {
        Metrics::read(&self.folder.join(METRICS))
    }

    /// The last line of each epoch.
    pub(crate) fn epochs(&self) -> Result<Vec<Metrics>> {
        let lines = self.metrics()?;
        let epochs = lines.chunk_by(|a, b| a.epoch == b.epoch);
        Ok(epochs.filter_map(|lines| lines.last().cloned()).collect())
    }

    pub(crate) fn record(&self, metrics: &Metrics) -> Result<()> {
        metrics.append_to(&self.folder.join(METRICS))
    }

    /// A language model reads with its own, which is among its frozen files.
    pub(crate) fn has_tokenizer(&self) -> bool {
        self.settings.text.input != TextInput::Chat
    }

    pub(crate) fn vocabulary(&self) -> Result<Vocabulary> {
        Ok(if self.has_tokenizer() {
            Vocabulary::read(&self.tokenizer())?
        } else {
            Vocabulary::default()
        })
    }

    pub(crate) fn tokenizer(&self) -> PathBuf {
        self.folder.join(TOKENIZER)
    }

    pub(crate) fn latest(&self) -> PathBuf {
        self.folder.join(LATEST)
    }

    pub(crate) fn best(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub(crate) fn check_has_best(&self) -> Result<()> {
        if self.best().exists() {
            return Ok(());
        }
        if self.latest().exists() && self.state()?.has_best() {
            bail!(
                "{} is missing; restore it from a copy, or make a run of the last weights with `train --init {} --epochs 0`",
                self.best().display(),
                self.latest().display()
            );
        }
        bail!("{} has no checkpoint yet; train it with --resume", self.folder.display())
    }
}
