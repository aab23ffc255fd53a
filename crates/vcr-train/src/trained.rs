//! A run's best checkpoint, ready for questions.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{Examples, InputShape, TextEncoding};
use vcr_data::leaderboard::Row;
use vcr_models::{Backbone, Model};

use crate::backend::faults::checked;
use crate::features::{CheckedSplit, Encoders, Features, text_encoding};
use crate::inference::Questions;
use crate::networks::Networks;
use crate::run::{Checkpoint, Identity};
use crate::{Evaluation, Faithfulness, Run, Scores, Settings, Source};

/// The best weights of a [`Run`], with its encoders and tokeniser.
pub struct Trained<B: Backend, M = Model<B>> {
    pub(crate) networks: Networks<M>,
    pub(crate) encoders: Encoders<B>,
    pub(crate) text: Arc<TextEncoding>,
    shape: InputShape,
    pub(crate) settings: Settings,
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
        checked::<B, _>(device, || self.read_best(device, build))
    }

    fn read_best<B: Backend, M: Backbone<B>>(
        &self,
        device: &B::Device,
        build: impl Fn(&InputShape) -> Result<M>,
    ) -> Result<Trained<B, M>> {
        let settings = self.settings().clone();
        let mut networks =
            Networks::build(settings.train.share_networks, || build(&self.inputs.shape))?;
        let identity = Checkpoint::read(&self.best(), |Checkpoint { tensors, state }| {
            networks.load(tensors)?;
            Ok(serde_json::from_value::<Option<Identity>>(state)?)
        })?;
        identity.iter().try_for_each(|identity| identity.check_loaded(self))?;
        let encoders = Encoders::load(&settings, device)?;
        self.inputs.check_encoders(&encoders.ids)?;
        let text = text_encoding(&settings, self.vocabulary()?);
        let shape = self.inputs.shape;
        ensure!(
            text.input_shape(shape.object_width, shape.word_width) == shape,
            "the run's tokenizer.json does not fit its inputs.json; restore them from a copy"
        );
        Ok(Trained { networks, encoders, text, shape, settings, device: device.clone() })
    }
}

impl<B: Backend, M: Backbone<B>> Trained<B, M> {
    /// Scores a labelled split.
    pub fn evaluate(&self, source: &Source) -> Result<Scores> {
        Ok(self.judge(source)?.scores)
    }

    /// Also keeps each question's probabilities and maps.
    pub fn judge(&self, source: &Source) -> Result<Evaluation> {
        self.labelled(source)?.evaluate(&self.networks, &self.device)
    }

    /// Also measures how much the scores depend on the objects that the model attends to.
    pub fn judge_faithfulness(&self, source: &Source) -> Result<(Evaluation, Faithfulness)> {
        let questions = self.labelled(source)?;
        let whole = questions.evaluate(&self.networks, &self.device)?;
        let faithfulness = questions.faithfulness(&whole, &self.networks, &self.device)?;
        Ok((whole, faithfulness))
    }

    /// The leaderboard's row for each question of a split, labelled or not. It never skips one.
    pub fn predict(&self, source: &Source) -> Result<Vec<Row>> {
        let split = CheckedSplit::read(source.data()?, &source.split, &source.features, false)?;
        let examples =
            self.features(source).under_every_answer().examples(split, self.text.clone())?;
        self.questions(examples)?.predict(&self.networks, &self.device)
    }

    fn labelled(&self, source: &Source) -> Result<Questions> {
        self.questions(self.features(source).examples(source.read_labelled()?, self.text.clone())?)
    }

    fn features<'a>(&'a self, source: &'a Source) -> Features<'a, B> {
        Features::new(&source.features, &self.encoders, &self.settings)
    }

    fn questions(&self, examples: Examples) -> Result<Questions> {
        let widths = |shape: InputShape| (shape.object_width, shape.word_width.unwrap_or(0));
        let (found, trained) = (widths(examples.shape()), widths(self.shape));
        ensure!(
            found == trained,
            "the features of regions and words are {found:?} wide, and this run was trained on {trained:?}; import those that it was trained on"
        );
        Ok(Questions::new::<B>(examples, &self.settings))
    }
}
