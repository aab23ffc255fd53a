//! Running networks over a split.

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{Examples, TaskInput};
use vcr_data::leaderboard::Row;
use vcr_data::{CHOICES, Split, Task};
use vcr_models::{Backbone, Prediction};

use crate::Scores;
use crate::features::Encoders;
use crate::grouping::Grouping;
use crate::networks::Networks;
use crate::progress::Progress;
use crate::scores::Verdict;

/// Examples, with the passes that they are run in.
pub struct Questions {
    pub examples: Examples,
    pub grouping: Grouping,
}

impl Questions {
    pub fn evaluate<B: Backend, M: Backbone<B>>(
        &self,
        networks: &Networks<M>,
        device: &B::Device,
    ) -> Result<Scores> {
        let split = self.examples.split();
        let verdicts = self.for_each_batch("evaluating", |questions| {
            let batch = self.examples.batch::<B>(questions, device)?;
            let [answers, rationales] = networks.forward(&batch);
            let answers = verdicts(answers, &batch.answers, split, questions, Task::Answer)?;
            let rationales =
                verdicts(rationales, &batch.rationales, split, questions, Task::Rationale(0))?;
            Ok(answers.into_iter().zip(rationales).map(Into::into).collect())
        })?;
        Scores::new(split, &verdicts)
    }

    /// Scores the rationales under each answer, and never reads a label.
    pub fn predict<B: Backend, M: Backbone<B>>(
        &self,
        networks: &Networks<M>,
        encoders: &Encoders<B>,
        device: &B::Device,
    ) -> Result<Vec<Row>> {
        let split = self.examples.split();
        self.for_each_batch("predicting", |questions| {
            let objects = self.examples.objects(questions, device)?;
            let mut groups = vec![[[0.0; CHOICES]; CHOICES + 1]; questions.len()];
            for (group, task) in
                [Task::Answer].into_iter().chain((0..CHOICES).map(Task::Rationale)).enumerate()
            {
                let asked: Vec<_> = questions.iter().map(|&question| (question, task)).collect();
                let mut input = self.examples.task_input(&asked, objects.clone());
                input.word_features = encoders.word_features(split, &asked, device);
                let network = if task == Task::Answer {
                    networks.for_answers()
                } else {
                    networks.for_rationales()
                };
                for (row, verdict) in groups.iter_mut().zip(verdicts(
                    network.forward(&input),
                    &input,
                    split,
                    questions,
                    task,
                )?) {
                    row[group].copy_from_slice(&verdict.probabilities);
                }
            }
            Ok(questions
                .iter()
                .zip(groups)
                .map(|(&question, groups)| Row::new(&split.records()[question].annot_id, groups))
                .collect())
        })
    }

    /// Collects one result per question, in the split's order.
    fn for_each_batch<T>(
        &self,
        doing: &str,
        run: impl Fn(&[usize]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let split = self.examples.split();
        let progress =
            Progress::new(format!("{doing} {}", split.name()), split.records().len(), "questions");
        let mut results = Vec::new();
        for questions in self.grouping.inference_batches() {
            results.extend(questions.iter().copied().zip(run(&questions)?));
            progress.advance(questions.len());
        }
        results.sort_by_key(|result| result.0);
        Ok(results.into_iter().map(|result| result.1).collect())
    }
}

fn verdicts<B: Backend>(
    prediction: Prediction<B>,
    input: &TaskInput<B>,
    split: &Split,
    questions: &[usize],
    task: Task,
) -> Result<Vec<Verdict>> {
    let scores: Vec<f64> = prediction.scores.into_data().iter().collect();
    let maps: Option<Vec<f64>> =
        prediction.maps.map(|maps| maps.mean_dim(2).into_data().iter().collect());
    let objects = input.objects.mask.dims()[1];
    let verdict = |(index, &question): (usize, &usize)| {
        let record = &split.records()[question];
        // Rounding differs from row to row, and must not decide between identical choices.
        let choices = record.choices(task);
        let rows = choices.iter().map(|choice| {
            index * CHOICES + choices.iter().take_while(|&other| other != choice).count()
        });
        let logits: Vec<_> = rows.clone().map(|row| scores[row]).collect();
        ensure!(
            logits.iter().all(|logit| logit.is_finite()),
            "the model's score for {} ({}, line {}) is NaN or infinite; its weights have diverged, so train with a lower `optimizer.learning_rate`",
            record.annot_id,
            split.path().display(),
            record.line
        );
        let maps = maps.as_ref().map(|maps| {
            rows.map(|row| maps[row * objects..][..input.objects.counts[index]].to_vec()).collect()
        });
        Ok(Verdict { probabilities: softmax(&logits), maps })
    };
    questions.iter().enumerate().map(verdict).collect()
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f64::MIN, f64::max);
    let weights = logits.iter().map(|logit| (logit - largest).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}
