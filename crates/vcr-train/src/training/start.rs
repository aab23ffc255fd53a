//! Where a run's tokeniser and first weights come from.

use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::batch::InputShape;
use vcr_models::{Loaded, Model, Needs, Published};

use crate::inputs::{Artifact, Artifacts};
use crate::run::{Networks, folder_of};
use crate::settings::{Binds, TextInput, binds};
use crate::{Run, Settings};

pub struct Start<'a> {
    settings: &'a Settings,
    pub artifacts: Artifacts,
    /// Its file, unless the words are to be learnt.
    pub tokenizer: Option<PathBuf>,
    weights: Weights,
    /// Both tasks' networks may start from one file.
    reported: Once,
}

enum Weights {
    /// Also where a checkpoint is about to replace them.
    Random,
    Bert(PathBuf),
    /// A checkpoint of an original implementation.
    Published(PathBuf),
    /// A run of ours, and one of its checkpoints.
    Run(Box<Run>, PathBuf),
}

impl<'a> Start<'a> {
    /// A run that goes on keeps its own tokeniser, and no longer needs what it started from.
    pub fn resumed(run: &Run, settings: &'a Settings, needs: &Needs) -> Result<Self> {
        let Artifacts { tokenizer, start, .. } = run.inputs.artifacts.clone();
        let artifacts =
            Artifacts { tokenizer, start, ..run.inputs.artifacts.find(settings, needs)? };
        let tokenizer = run.has_tokenizer().then(|| run.tokenizer());
        Ok(Self { settings, artifacts, tokenizer, weights: Weights::Random, reported: Once::new() })
    }

    /// Hub models are taken at the revisions in `pinned`.
    pub fn new(
        settings: &'a Settings,
        needs: &Needs,
        is_custom: bool,
        pinned: &Artifacts,
    ) -> Result<Self> {
        let (Settings { text, train, .. }, init) = (settings, Path::new(&settings.train.init));
        if let Some(folder) = folder_of(init) {
            return Self::from_run(Run::open(folder)?, settings, needs)
                .with_context(|| format!("cannot start from {}", train.init));
        }
        ensure!(
            train.init.is_empty() || settings.can_start_published(needs),
            "setting `train.init` names no run of ours, and an original's checkpoint needs a transformer that reads \"pieces\", such as the preset `paper-uniter` or `paper-vl-bert`"
        );
        let (mut artifacts, mut weights) = (pinned.find(settings, needs)?, Weights::Random);
        if matches!(text.input, TextInput::Pieces | TextInput::Features) {
            artifacts.tokenizer = Some(pinned.find_tokenizer(&text.model)?);
        }
        if !train.init.is_empty() {
            ensure!(
                !is_custom,
                "setting `train.init` must name a run, since a backbone of your own cannot read an original's checkpoint"
            );
            artifacts.start = Some(Artifact::of_files(&train.init, "checkpoint", &[init.into()])?);
            weights = Weights::Published(init.into());
        } else if text.pretrained_weights && !is_custom {
            let bert = artifacts.find_bert(&text.model)?;
            weights = Weights::Bert(bert.path.clone());
            artifacts.start = Some(bert);
        }
        let tokenizer = artifacts.tokenizer.as_ref().map(|input| input.path.clone());
        Ok(Self { settings, artifacts, tokenizer, weights, reported: Once::new() })
    }

    /// The data and the way of training may differ, but not what the weights compute.
    fn from_run(run: Run, settings: &'a Settings, needs: &Needs) -> Result<Self> {
        for (key, was, now) in run.settings().differences(settings)? {
            ensure!(
                binds(&key) < Binds::Weights,
                "its `{key}` is {was}, and not {now}; without --preset and --config, its settings are taken"
            );
        }
        let (name, mut file) = (&settings.train.init, PathBuf::from(&settings.train.init));
        if file.is_dir() {
            run.check_has_best()?;
            file = run.best();
        }
        let mut artifacts = run.inputs.artifacts.find(settings, needs)?;
        run.inputs.artifacts.check_same(&artifacts)?;
        let tokenizer = run.has_tokenizer().then(|| run.tokenizer());
        let found = tokenizer
            .iter()
            .map(|file| Artifact::of_files(name, "tokenizer", std::slice::from_ref(file)))
            .next();
        artifacts.tokenizer = found.transpose()?;
        artifacts.start =
            Some(Artifact::of_files(name, "checkpoint", std::slice::from_ref(&file))?);
        if settings.text.input == TextInput::Learnt {
            note!("starting from {name}, whose words are kept: any new ones are unknown to it");
        } else {
            note!("starting from {name}");
        }
        let weights = Weights::Run(run.into(), file);
        Ok(Self { settings, artifacts, tokenizer, weights, reported: Once::new() })
    }

    /// Builds the backbone that the settings describe.
    pub fn build<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Model<B>> {
        let Settings { model, train, .. } = self.settings;
        let file = match &self.weights {
            Weights::Random | Weights::Run(..) => {
                return Ok(model.init(self.artifacts.frozen_folder(), shape, device)?);
            }
            Weights::Bert(folder) => return Ok(model.init_from_bert(folder, shape, device)?),
            Weights::Published(file) => file,
        };
        let (model, loaded) =
            model.init_from_checkpoint(file, || self.find_bert(), shape, device)?;
        ensure!(
            train.epochs > 0 || loaded.missing.is_empty(),
            "{}: these tensors are missing, so the model would be partly untrained: {}; train it, or name a fine-tuned checkpoint",
            train.init,
            loaded.missing.join(", ")
        );
        if let Some(fault) = self.unknown_features() {
            ensure!(train.epochs > 0, "{fault}, so its scores would mean nothing without training");
        }
        self.reported.call_once(|| self.report(loaded));
        Ok(model)
    }

    /// Gives any backbone the weights of the run that it starts from, if there is one.
    pub fn load_run<B: Backend, M: Module<B>>(&self, networks: &mut Networks<M>) -> Result<()> {
        let Weights::Run(run, file) = &self.weights else { return Ok(()) };
        run.load_weights(file, networks)
    }

    fn find_bert(&self) -> vcr_models::Result<Option<PathBuf>> {
        let name = &self.settings.text.model;
        if Path::new(name).is_dir() && !Path::new(name).join("model.safetensors").exists() {
            let message = format!(
                "needs parts of BERT, and {name} has no weights; name a whole BERT in `text.model`"
            );
            return Err(vcr_models::Error::File {
                path: self.settings.train.init.clone().into(),
                message,
            });
        }
        match self.artifacts.find_bert(name) {
            Ok(bert) => Ok(Some(bert.path)),
            Err(error) => Err(vcr_models::Error::File {
                path: self.settings.train.init.clone().into(),
                message: format!("needs parts of BERT: {error:#}"),
            }),
        }
    }

    fn report(&self, Loaded { missing, unused, notes, .. }: Loaded) {
        let train = &self.settings.train;
        note!(
            "starting from {}: {} tensors missing, {} unused",
            train.init,
            missing.len(),
            unused.len()
        );
        missing.iter().for_each(|name| note!("  missing, so random: {name}"));
        unused.iter().for_each(|name| note!("  unused: {name}"));
        notes.iter().for_each(|note| note!("  {note}"));
        self.unknown_features().iter().for_each(|fault| warning!("{fault}"));
    }

    /// Says so if a published checkpoint is given other features than it was trained on.
    fn unknown_features(&self) -> Option<&'static str> {
        let Settings { model, objects, train, .. } = self.settings;
        match model.needs().published? {
            Published::ImportedFeatures if objects.imported().is_none() => Some(
                "the published checkpoints know only their authors' features, which the `paper-` presets read",
            ),
            Published::OwnCnn if objects.encoder != train.init => {
                Some("the features come from `objects.encoder`, and not from any CNN in this file")
            }
            _ => None,
        }
    }
}
