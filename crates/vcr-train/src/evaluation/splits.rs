//! What a trained model can be asked about a whole split.

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::BoxOrigin;
use vcr_data::batch::{Examples, InputShape};
use vcr_data::leaderboard::Probabilities;
use vcr_models::Backbone;

use super::MOST_TOKENS;
use super::inference::Inference;
use super::reasoning::QuestionReasoning;
use crate::inputs::{CheckedSplit, DataLoader, Features, Skip};
use crate::{Evaluation, Images, Reliance, Scores, Source, Trained};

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

    /// Also has it write a reason of at most so many tokens for each of its own answers, if `explain`
    /// gives that number.
    pub(crate) fn evaluate_and_explain(
        &self,
        loader: &DataLoader,
        explain: Option<usize>,
    ) -> Result<Evaluation> {
        let evaluation = self.evaluate_all(loader)?;
        let Some(most_tokens) = explain else { return Ok(evaluation) };
        let picks =
            Vec::from_iter(evaluation.questions.iter().map(|question| question.answers.pick()));
        let written = self.on(loader).write(&picks, most_tokens)?.into_iter().map(Some).collect();
        Ok(evaluation.with_explanations(loader.examples.split(), written))
    }

    /// The usual most tokens of an explanation, if it has learnt to write those.
    pub(crate) fn learnt_writing(&self) -> Option<usize> {
        let train = &self.settings.train;
        (train.writing_weight > 0.0 && train.epochs > 0 && !self.answers_only)
            .then_some(MOST_TOKENS)
    }

    /// The measures of reasoning on a labelled split.
    #[doc(hidden)]
    pub fn judge_reasoning(&self, source: &Source) -> Result<Vec<QuestionReasoning>> {
        let loader = self.labelled(source)?;
        self.reasoning(source, &loader, &self.evaluate_all(&loader)?)
    }

    /// The same from the split's `loader`, and its evaluation with every object.
    pub(crate) fn reasoning(
        &self,
        source: &Source,
        loader: &DataLoader,
        whole: &Evaluation,
    ) -> Result<Vec<QuestionReasoning>> {
        let hidden = self.on(loader).without_each_object(self.settings.objects.max_objects)?;
        // Imported word features have the rationales under the correct answer only.
        let rows = if whole.has_rationales() && self.settings.text.imported().is_none() {
            self.on(&self.unlabelled(source)?).predict()?
        } else {
            Vec::new()
        };
        let measure = |(place, (question, hidden))| {
            let row: Option<&Probabilities> = rows.get::<usize>(place);
            QuestionReasoning::new(question, hidden, row.map_or(&[], |row| &row.groups[1..]))
        };
        Ok(whole.questions.iter().zip(&hidden).enumerate().map(measure).collect())
    }

    /// Scores the split on other `images`, and compares that with `own`, its evaluation on the true ones.
    pub(crate) fn judge_reliance(
        &self,
        source: &Source,
        images: Images,
        own: &Evaluation,
        explain: Option<usize>,
    ) -> Result<Reliance> {
        ensure!(
            self.encoders.regions.is_some(),
            "this run reads imported features, which cannot be computed for other images"
        );
        let split = self.read_labelled(source)?.with_images(images)?;
        let loader = self.loader(self.features(source).examples(split, self.text.clone())?)?;
        let (split, other) =
            (loader.examples.split(), self.evaluate_and_explain(&loader, explain)?);
        ensure!(
            own.questions.len() == other.questions.len(),
            "that evaluation is of another split"
        );
        Ok(Reliance::new(split, images, own, other))
    }

    /// The leaderboard's row for each question of a split, labelled or not. It never skips one.
    pub fn predict(&self, source: &Source) -> Result<Vec<Probabilities>> {
        self.on(&self.unlabelled(&Source { skip_invalid: false, ..source.clone() })?).predict()
    }

    pub(crate) fn unlabelled(&self, source: &Source) -> Result<DataLoader> {
        let split = self.read_split(source, false)?;
        self.loader(self.features(source).under_every_answer().examples(split, self.text.clone())?)
    }

    pub(crate) fn on<'a>(&'a self, loader: &'a DataLoader) -> Inference<'a, B, M> {
        Inference { networks: &self.networks, loader, device: &self.device }
    }

    pub(crate) fn labelled(&self, source: &Source) -> Result<DataLoader> {
        self.loader(self.features(source).examples(self.read_labelled(source)?, self.text.clone())?)
    }

    fn read_labelled(&self, source: &Source) -> Result<CheckedSplit> {
        let split = self.read_split(source, true)?;
        self.run.iter().try_for_each(|run| run.check_has_not_seen(&split))?;
        Ok(split)
    }

    fn read_split(&self, source: &Source, needs_labels: bool) -> Result<CheckedSplit> {
        let skip = Skip::new(source.skip_invalid, &self.settings, &self.needs);
        let split = source.read::<B>(skip, self.box_origin(), needs_labels, &self.device)?;
        Ok(split.with_made_rationales(self.settings.train.use_explanations && !self.answers_only))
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
