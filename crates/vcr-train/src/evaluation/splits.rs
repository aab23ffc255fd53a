//! What a trained model can be asked about a whole split.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{Examples, InputShape};
use vcr_data::leaderboard::Probabilities;
use vcr_data::{BoxOrigin, DefaultBoxes, Split};
use vcr_models::Backbone;

use super::inference::Inference;
use crate::inputs::{CheckedSplit, DataLoader, Features, Skip};
use crate::{Evaluation, Faithfulness, Images, Reliance, Run, Scores, Source, Trained};

impl<B: Backend, M: Backbone<B>> Trained<B, M> {
    /// Scores a labelled split.
    pub fn evaluate(&self, source: &Source) -> Result<Scores> {
        Ok(self.judge(source)?.scores)
    }

    /// Also keeps each question's probabilities and maps.
    pub fn judge(&self, source: &Source) -> Result<Evaluation> {
        self.evaluate_all(&self.labelled(source)?)
    }

    fn evaluate_all(&self, loader: &DataLoader) -> Result<Evaluation> {
        let evaluation = self.on(loader).evaluate()?;
        evaluation.warn_of_ties(loader.examples.split());
        Ok(evaluation)
    }

    /// Also measures how much the scores depend on the objects that the model attends to.
    #[doc(hidden)]
    pub fn judge_faithfulness(&self, source: &Source) -> Result<(Evaluation, Faithfulness)> {
        let loader = self.labelled(source)?;
        let whole = self.evaluate_all(&loader)?;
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
        let split = CheckedSplit::read(
            source.data()?,
            &source.split,
            &source.features,
            Skip::None,
            &self.boxes(source)?,
        )?;
        self.loader(self.features(source).under_every_answer().examples(split, self.text.clone())?)
    }

    pub(super) fn on<'a>(&'a self, loader: &'a DataLoader) -> Inference<'a, B, M> {
        Inference { networks: &self.networks, loader, device: &self.device }
    }

    pub(crate) fn labelled(&self, source: &Source) -> Result<DataLoader> {
        self.loader(self.features(source).examples(self.read_labelled(source)?, self.text.clone())?)
    }

    fn read_labelled(&self, source: &Source) -> Result<CheckedSplit> {
        let skip = Skip::new(source.skip_invalid, &self.settings, &self.needs);
        let split = source.read_labelled(skip, &self.boxes(source)?)?;
        self.run.iter().try_for_each(|run| run.check_has_not_seen(&split))?;
        Ok(split)
    }

    fn boxes(&self, source: &Source) -> Result<DefaultBoxes> {
        source.boxes::<B>(self.box_origin(), &self.device)
    }

    pub(super) fn box_origin(&self) -> Option<&BoxOrigin> {
        self.run.as_ref()?.inputs.boxes.as_ref()
    }

    fn features<'a>(&'a self, source: &'a Source) -> Features<'a, B> {
        Features::new(&source.features, &self.encoders, &self.settings)
    }

    pub(super) fn loader(&self, examples: Examples) -> Result<DataLoader> {
        let widths = |shape: InputShape| (shape.object_width, shape.word_width.unwrap_or(0));
        let (found, trained) = (widths(examples.shape()), widths(self.shape));
        ensure!(
            found == trained,
            "the features of regions and words are {found:?} wide, and this run was trained on {trained:?}; import those that it was trained on"
        );
        let answers_only = self.answers_only && examples.split().has_copied_rationales();
        if self.answers_only && !answers_only && examples.split().has_rationales() {
            warning!(
                "this run has learnt only answers, and scores rationales as if they were such"
            );
        }
        Ok(DataLoader::new::<B>(examples.with_answers_only(answers_only), &self.settings))
    }
}

impl Run {
    /// The labelled split of `source`, as this run sees it.
    pub(crate) fn read_split<B: Backend>(
        &self,
        source: &Source,
        device: &B::Device,
    ) -> Result<Split> {
        let skip = Skip::new(source.skip_invalid, &self.settings, &self.settings.model.needs());
        let boxes = source.boxes::<B>(self.inputs.boxes.as_ref(), device)?;
        Ok(source.read_labelled(skip, &boxes)?.split)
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
}
