//! What a trained model can be asked about a whole split.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::Split;
use vcr_data::batch::{Examples, InputShape};
use vcr_data::leaderboard::Probabilities;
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

impl Run {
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
