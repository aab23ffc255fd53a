//! A run's best checkpoint, ready for questions.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{Examples, InputShape, TextEncoding};
use vcr_data::leaderboard::Probabilities;
use vcr_data::{Split, Vocabulary};
use vcr_models::{Backbone, Model, Needs};

use super::{Checkpoint, Identity, Networks};
use crate::backend::faults::checked;
use crate::evaluation::inference::Inference;
use crate::inputs::{CheckedSplit, DataLoader, Encoders, Features, Skip, Sources, text_encoding};
use crate::{Evaluation, Faithfulness, Images, Reliance, Run, Scores, Settings, Source};

/// The best weights of a [`Run`], with its encoders and tokeniser.
pub struct Trained<B: Backend, M = Model<B>> {
    pub(crate) networks: Networks<M>,
    pub(crate) encoders: Encoders<B>,
    pub(crate) text: Arc<TextEncoding>,
    shape: InputShape,
    pub(crate) needs: Needs,
    /// Whether it has learnt no rationales.
    pub(crate) answers_only: bool,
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
        let model = &self.settings.model;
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
        self.load_declared(device, self.settings.undeclared_needs(), |shape, _| build(shape))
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
            Ok(state) if state.is_finished(&self.settings) => {}
            Ok(state) => warning!(
                "{} is unfinished, at {} of {} epochs; `train --resume` goes on",
                self.folder.display(),
                state.epoch,
                self.settings.train.epochs
            ),
            Err(error) => warning!("{error:#}"),
        }
        let (settings, shape) = (self.settings.clone(), self.inputs.shape);
        let sources = self.inputs.sources.find(&settings, &needs)?;
        let answers_only = self.inputs.answers_only && settings.train.epochs > 0;
        checked::<B, _>(device, || {
            let mut networks =
                Networks::build(&settings, &needs, self.inputs.answers_only, || {
                    build(&shape, sources.frozen_folder())
                })?;
            self.load_weights(&self.best(), &mut networks)?;
            self.inputs.sources.check_same(&sources)?;
            let text = text_encoding(&settings, &needs, Vocabulary::read(&self.tokenizer())?);
            ensure!(
                text.input_shape(shape.object_width, shape.word_width, shape.sentence_width)
                    == shape,
                "the run's tokenizer.json does not fit its inputs.json; restore them from a copy"
            );
            let encoders = Encoders::load(&sources, &settings, &needs, device)?;
            Ok(Trained {
                networks,
                encoders,
                text,
                shape,
                needs,
                answers_only,
                settings,
                device: device.clone(),
            })
        })
    }

    /// Evaluates the run on `split`, which was read from `source` for a comparison with others.
    pub(crate) fn judge_on<B: Backend>(
        &self,
        source: &Source,
        split: &Split,
        device: &B::Device,
    ) -> Result<Evaluation> {
        let evaluation = self.load::<B>(device).and_then(|trained| trained.judge(source));
        let evaluation = evaluation.with_context(|| self.folder().display().to_string())?;
        ensure!(
            evaluation.questions.len() == split.records().len(),
            "{} leaves out other invalid questions than the first run; `check` lists the problems",
            self.folder().display()
        );
        Ok(evaluation)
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
        ensure!(
            needs.is_zero_shot,
            "untrained, the preset `{}` only guesses; train it, or take `siglip` or `smolvlm`",
            settings.preset
        );
        refuse_autodiff::<B>(device)?;
        settings.train.share_networks = true;
        settings.validate()?;
        let sources = Sources::default().find(&settings, &needs)?;
        checked::<B, _>(device, || {
            let encoders = Encoders::<B>::load(&sources, &settings, &needs, device)?;
            let (_, regions) = encoders.regions.as_ref().context("imported features need a run")?;
            let text = text_encoding(&settings, &needs, Vocabulary::default());
            let shape = text.input_shape(regions.width(), None, encoders.sentence_width());
            let networks = Networks::build(&settings, &needs, false, || {
                Ok(settings.model.init(sources.frozen_folder(), &shape, device)?)
            })?;
            Ok(Self {
                networks,
                encoders,
                text,
                shape,
                needs,
                answers_only: false,
                settings,
                device: device.clone(),
            })
        })
    }
}

impl<B: Backend, M: Backbone<B>> Trained<B, M> {
    /// Scores a labelled split.
    pub fn evaluate(&self, source: &Source) -> Result<Scores> {
        Ok(self.judge(source)?.scores)
    }

    /// Also keeps each question's probabilities and maps.
    pub fn judge(&self, source: &Source) -> Result<Evaluation> {
        self.on(&self.labelled(source)?).evaluate()
    }

    /// Also measures how much the scores depend on the objects that the model attends to.
    #[doc(hidden)]
    pub fn judge_faithfulness(&self, source: &Source) -> Result<(Evaluation, Faithfulness)> {
        let loader = self.labelled(source)?;
        let whole = self.on(&loader).evaluate()?;
        let faithfulness = crate::evaluation::faithfulness(&self.on(&loader), &whole)?;
        Ok((whole, faithfulness))
    }

    /// Scores the split on other `images`, and compares that with `own`, its evaluation on the true ones.
    pub(crate) fn judge_reliance(
        &self,
        source: &Source,
        images: Images,
        own: &Evaluation,
    ) -> Result<Reliance> {
        ensure!(
            self.encoders.regions.is_some(),
            "this run reads imported features, which cannot be computed for other images"
        );
        let split = self.read_labelled(source)?.with_images(images)?;
        let loader = self.loader(self.features(source).examples(split, self.text.clone())?)?;
        let (split, other) = (loader.examples.split(), self.on(&loader).evaluate()?);
        ensure!(
            own.questions.len() == other.questions.len(),
            "that evaluation is of another split"
        );
        Ok(Reliance::new(split, images, own, other))
    }

    /// The leaderboard's row for each question of a split, labelled or not. It never skips one.
    pub fn predict(&self, source: &Source) -> Result<Vec<Probabilities>> {
        self.on(&self.unlabelled(source)?).predict()
    }

    fn unlabelled(&self, source: &Source) -> Result<DataLoader> {
        let split =
            CheckedSplit::read(source.data()?, &source.split, &source.features, Skip::None)?;
        self.loader(self.features(source).under_every_answer().examples(split, self.text.clone())?)
    }

    fn on<'a>(&'a self, loader: &'a DataLoader) -> Inference<'a, B, M> {
        Inference { networks: &self.networks, loader, device: &self.device }
    }

    pub(crate) fn labelled(&self, source: &Source) -> Result<DataLoader> {
        self.loader(self.features(source).examples(self.read_labelled(source)?, self.text.clone())?)
    }

    fn read_labelled(&self, source: &Source) -> Result<CheckedSplit> {
        source.read_labelled(Skip::new(source.skip_invalid, &self.settings, &self.needs))
    }

    pub(crate) fn warn_if_new_task(&self, has_rationales: bool) {
        if has_rationales && self.answers_only {
            warning!(
                "this run has learnt only answers, and scores rationales as if they were such"
            );
        }
    }

    fn features<'a>(&'a self, source: &'a Source) -> Features<'a, B> {
        Features::new(&source.features, &self.encoders, &self.settings)
    }

    fn loader(&self, examples: Examples) -> Result<DataLoader> {
        let widths = |shape: InputShape| (shape.object_width, shape.word_width.unwrap_or(0));
        let (found, trained) = (widths(examples.shape()), widths(self.shape));
        ensure!(
            found == trained,
            "the features of regions and words are {found:?} wide, and this run was trained on {trained:?}; import those that it was trained on"
        );
        self.warn_if_new_task(examples.split().has_rationales());
        Ok(DataLoader::new::<B>(examples, &self.settings))
    }
}
