//! A run's best checkpoint, ready for questions.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::Split;
use vcr_data::batch::{Examples, InputShape, TextEncoding};
use vcr_data::leaderboard::Row;
use vcr_models::{Backbone, Model};

use crate::features::{CheckedSplit, Encoders, Features, text_encoding};
use crate::grouping::Grouping;
use crate::inference::Questions;
use crate::networks::Networks;
use crate::run::Checkpoint;
use crate::{Run, Scores, Settings, Source};

/// The best weights of a [`Run`], with its encoders and tokeniser.
pub struct Trained<B: Backend, M = Model<B>> {
    networks: Networks<M>,
    encoders: Encoders<B>,
    text: Arc<TextEncoding>,
    settings: Settings,
    shape: InputShape,
    device: B::Device,
}

impl Run {
    /// Loads the best checkpoint. Give a backend without autodiff, or dropout stays on.
    pub fn load<B: Backend>(&self, device: &B::Device) -> Result<Trained<B>> {
        ensure!(
            !self.inputs.custom_backbone,
            "{} has a backbone of its own; load it with `Run::load_with`",
            self.folder().display()
        );
        self.load_with(device, |shape| Ok(self.settings().model.init(shape, device)?))
    }

    /// Loads the best checkpoint into a backbone of your own, which `build` makes.
    pub fn load_with<B: Backend, M: Backbone<B>>(
        &self,
        device: &B::Device,
        build: impl Fn(&InputShape) -> Result<M>,
    ) -> Result<Trained<B, M>> {
        ensure!(
            !B::ad_enabled(device),
            "evaluate on a backend without autodiff, which turns dropout off"
        );
        ensure!(
            self.best().exists(),
            "{} has no checkpoint yet; train it with --resume",
            self.folder().display()
        );
        let settings = self.settings().clone();
        let mut networks =
            Networks::build(settings.train.share_networks, || build(&self.inputs.shape))?;
        Checkpoint::read(&self.best(), |checkpoint| networks.load(checkpoint.tensors))?;
        let encoders = Encoders::load(&settings, device)?;
        self.inputs.check_encoders(&encoders.ids())?;
        let text = text_encoding(&settings, self.vocabulary()?);
        Ok(Trained {
            networks,
            encoders,
            text,
            settings,
            shape: self.inputs.shape,
            device: device.clone(),
        })
    }
}

impl<B: Backend, M: Backbone<B>> Trained<B, M> {
    /// Scores a labelled split.
    pub fn evaluate(&self, source: &Source) -> Result<Scores> {
        let split = read(source)?;
        split.labels()?;
        let split = CheckedSplit::new(split, &source.features)?;
        let examples = self.features(source).labelled(split, self.text.clone(), &self.settings)?;
        self.questions(examples)?.evaluate(&self.networks, &self.device)
    }

    /// The leaderboard's row for each question of a split, labelled or not.
    pub fn predict(&self, source: &Source) -> Result<Vec<Row>> {
        let split = CheckedSplit::new(read(source)?, &source.features)?;
        let examples =
            self.features(source).without_words(split, self.text.clone(), &self.settings)?;
        self.questions(examples)?.predict(&self.networks, &self.encoders, &self.device)
    }

    fn features<'a>(&'a self, source: &'a Source) -> Features<'a, B> {
        Features { folder: &source.features, encoders: &self.encoders }
    }

    fn questions(&self, examples: Examples) -> Result<Questions> {
        ensure!(
            examples.shape().token_ids == self.shape.token_ids,
            "the run's tokenizer.json is not the one that it was trained with"
        );
        Ok(Questions { grouping: Grouping::new(&examples, &self.settings.train), examples })
    }
}

fn read(source: &Source) -> Result<Split> {
    ensure!(
        source.data.is_dir(),
        "there is no dataset at {}; say where it is with --data",
        source.data.display()
    );
    Ok(Split::read(&source.data, &source.split)?)
}
