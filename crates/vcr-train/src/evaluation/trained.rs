//! A run's best checkpoint, ready for questions.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::Vocabulary;
use vcr_data::batch::{InputShape, TextEncoding};
use vcr_models::{Backbone, Model, Needs};

use crate::backend::faults::checked;
use crate::inputs::{Artifacts, Encoders, text_encoding};
use crate::run::Networks;
use crate::{Run, Settings};

/// The best weights of a [`Run`], with its encoders and tokeniser.
pub struct Trained<B: Backend, M = Model<B>> {
    pub(crate) networks: Networks<M>,
    pub(crate) encoders: Encoders<B>,
    pub(crate) text: Arc<TextEncoding>,
    pub(super) shape: InputShape,
    pub(crate) needs: Needs,
    /// Whether it has learnt no rationales.
    pub(crate) answers_only: bool,
    pub(crate) settings: Settings,
    /// Absent for a model that is used as it was published.
    pub(super) run: Option<Run>,
    pub(crate) device: B::Device,
}

impl Run {
    /// Loads the best checkpoint. Give a backend without autodiff, or dropout stays on.
    pub fn load<B: Backend>(&self, device: &B::Device) -> Result<Trained<B>> {
        ensure!(
            !self.inputs.custom_backbone,
            "{} has a backbone of its own; load it with `Run::load_with`",
            self.folder().display()
        );
        let model = &self.settings().model;
        self.load_declared(device, model.needs(), |shape, frozen| {
            Ok(model.init(frozen, shape, device)?)
        })
    }

    /// Loads the best checkpoint into a backbone of your own, which `build` makes.
    pub fn load_with<B: Backend, M: Backbone<B>>(
        &self,
        device: &B::Device,
        build: impl Fn(&InputShape) -> Result<M>,
    ) -> Result<Trained<B, M>> {
        self.load_declared(device, self.settings().undeclared_needs(), |shape, _| build(shape))
    }

    /// The same for a run of [`Training::run_declared`](crate::Training::run_declared), whose
    /// arguments these are.
    pub fn load_declared<B: Backend, M: Backbone<B>>(
        &self,
        device: &B::Device,
        needs: Needs,
        build: impl Fn(&InputShape, &Path) -> Result<M>,
    ) -> Result<Trained<B, M>> {
        refuse_autodiff::<B>(device)?;
        self.check_has_best()?;
        match self.state() {
            Ok(state) if state.is_finished(self.settings()) => {}
            Ok(state) => warning!(
                "{} is unfinished, at {} of {} epochs; `train --resume` goes on",
                self.folder().display(),
                state.epoch,
                self.settings().train.epochs
            ),
            Err(error) => warning!("{error:#}"),
        }
        let (settings, shape) = (self.settings().clone(), self.inputs.shape);
        let artifacts = self.inputs.artifacts.find(&settings, &needs)?;
        let answers_only = self.inputs.answers_only && settings.train.epochs > 0;
        checked::<B, _>(device, || {
            let mut networks =
                Networks::build(&settings, &needs, self.inputs.answers_only, || {
                    build(&shape, artifacts.frozen_folder())
                })?;
            self.load_weights(&self.best(), &mut networks)?;
            self.inputs.artifacts.check_same(&artifacts)?;
            let text = text_encoding(&settings, &needs, self.vocabulary()?);
            ensure!(
                text.input_shape(shape.object_width, shape.word_width, shape.sentence_width)
                    == shape,
                "the run's tokenizer.json does not fit its inputs.json; restore them from a copy"
            );
            let encoders = Encoders::load(&artifacts, &settings, &needs, device)?;
            Ok(Trained {
                networks,
                encoders,
                text,
                shape,
                needs,
                answers_only,
                run: Some(self.clone()),
                settings,
                device: device.clone(),
            })
        })
    }
}

pub(super) fn check_is_zero_shot(settings: &Settings) -> Result<()> {
    ensure!(
        settings.model.needs().is_zero_shot,
        "untrained, the preset `{}` only guesses; train it, or take `siglip` or `smolvlm`",
        settings.preset
    );
    Ok(())
}

fn refuse_autodiff<B: Backend>(device: &B::Device) -> Result<()> {
    ensure!(
        !B::ad_enabled(device),
        "evaluate on a backend without autodiff, which turns dropout off"
    );
    Ok(())
}

impl<B: Backend> Trained<B> {
    /// A backbone that needs no training and so no run, such as the presets `siglip` and `smolvlm`.
    pub fn zero_shot(mut settings: Settings, device: &B::Device) -> Result<Self> {
        let needs = settings.model.needs();
        check_is_zero_shot(&settings)?;
        refuse_autodiff::<B>(device)?;
        settings.train.share_networks = true;
        settings.validate()?;
        let artifacts = Artifacts::default().find(&settings, &needs)?;
        checked::<B, _>(device, || {
            let encoders = Encoders::<B>::load(&artifacts, &settings, &needs, device)?;
            let (_, regions) = encoders.regions.as_ref().context("imported features need a run")?;
            let text = text_encoding(&settings, &needs, Vocabulary::default());
            let shape = text.input_shape(regions.width(), None, encoders.sentence_width());
            let networks = Networks::build(&settings, &needs, false, || {
                Ok(settings.model.init(artifacts.frozen_folder(), &shape, device)?)
            })?;
            Ok(Self {
                networks,
                encoders,
                text,
                shape,
                needs,
                answers_only: false,
                run: None,
                settings,
                device: device.clone(),
            })
        })
    }
}
