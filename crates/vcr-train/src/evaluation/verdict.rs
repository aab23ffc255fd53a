//! What a model has made of a question: a probability and an attention map for each choice.

use anyhow::{Result, ensure};
use burn::prelude::*;
use serde::{Deserialize, Serialize};
use vcr_data::batch::TaskInput;
use vcr_data::{Labels, Record, Sentence, Task};
use vcr_models::Prediction;

/// One task of one question.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(alias = "prediction")]
pub struct Verdict {
    /// Of each choice.
    pub probabilities: Vec<f64>,
    /// For each choice, its attention on the whole image and then on each annotated object.
    pub maps: Option<Vec<Vec<f64>>>,
}

impl Verdict {
    /// What a model has written is its task's only choice.
    pub(crate) fn is_of_written_text(&self) -> bool {
        self.probabilities.len() == 1
    }

    /// The first most probable choice.
    pub fn pick(&self) -> usize {
        top(&self.probabilities)
    }

    /// Every choice that is as probable as that one.
    pub(crate) fn best(&self) -> Vec<usize> {
        let (all, pick) = (&self.probabilities, self.pick());
        (0..all.len()).filter(|&choice| all[choice] == all[pick]).collect()
    }

    /// How often picking at random among the [best](Self::best) gives `label`; NaN without choices.
    fn credit(&self, label: usize) -> f64 {
        let best = self.best();
        f64::from(best.contains(&label)) / best.len() as f64
    }

    /// Two different `choices` that share the first place.
    pub(crate) fn tied<'a>(&self, choices: &'a [Sentence]) -> Option<[&'a Sentence; 2]> {
        let mut best = self.best().into_iter().map(|choice| &choices[choice]);
        let first = best.next()?;
        Some([first, best.find(|&other| other != first)?])
    }

    /// The attention of the picked choice.
    pub fn picked_map(&self) -> Option<&[f64]> {
        Some(&self.maps.as_ref()?[self.pick()])
    }

    /// Reads back one verdict for each of the records that `input` was made of.
    pub(crate) fn read_all<'a, B: Backend>(
        prediction: Prediction<B>,
        input: &TaskInput<B>,
        records: impl IntoIterator<Item = &'a Record>,
        task: Task,
    ) -> Result<Vec<Self>> {
        let scores: Vec<f64> = prediction.scores.try_into_data()?.iter().collect();
        let maps: Option<Vec<f64>> =
            prediction.maps.map(|maps| maps.mean_dim(2).into_data().iter().collect());
        let objects = input.objects.mask.dims()[1];
        let verdict = |(index, record): (usize, &Record)| {
            // Rounding differs from row to row, and must not decide between identical choices.
            let choices = record.choices(task);
            let rows = choices.iter().map(|choice| {
                index * choices.len() + choices.iter().take_while(|&other| other != choice).count()
            });
            let logits: Vec<_> = rows.clone().map(|row| scores[row]).collect();
            ensure!(
                logits.iter().all(|logit| logit.is_finite()),
                "the model's score for {:?} (line {}) is NaN or infinite; its weights have diverged, so train with a lower `optimizer.learning_rate`",
                record.annot_id,
                record.line
            );
            let maps = maps.as_ref().map(|maps| {
                rows.map(|row| maps[row * objects..][..input.objects.counts[index]].to_vec())
                    .collect()
            });
            Ok(Self { probabilities: softmax(&logits), maps })
        };
        records.into_iter().enumerate().map(verdict).collect()
    }
}

/// One question, with what a model has made of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(alias = "prediction")]
pub struct ScoredQuestion {
    /// Its name in the split.
    pub annot_id: String,
    /// The correct answer.
    pub answer_label: usize,
    /// The correct rationale; 0 if there are none.
    #[serde(default)]
    pub rationale_label: usize,
    /// The annotated objects that it is about, where the data names any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evidence_objects: Vec<usize>,
    /// Q→A.
    pub answers: Verdict,
    /// QA→R, given the correct answer; empty if there are no rationales.
    #[serde(default)]
    pub rationales: Verdict,
    /// The reason that the model has written for its own answer, if it was asked to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
}

impl ScoredQuestion {
    pub(crate) fn new(
        record: &Record,
        labels: Labels,
        [answers, rationales]: [Verdict; 2],
    ) -> Self {
        Self {
            annot_id: record.annot_id.clone(),
            answer_label: labels.answer,
            rationale_label: labels.rationale,
            evidence_objects: record.evidence.clone(),
            answers,
            rationales,
            explanation: None,
        }
    }

    pub(crate) fn has_rationales(&self) -> bool {
        !self.rationales.probabilities.is_empty()
    }

    /// Whether the answer is right without a tie, and whether the rationale is, as it is if there is none.
    pub fn hits(&self) -> [bool; 2] {
        let [answer, rationale, _] = self.outcomes();
        [answer == 1.0, rationale == 1.0 || !self.has_rationales()]
    }

    /// How much Q→A, QA→R and Q→AR count it. A tie counts as a guess between its choices would.
    /// The last two are NaN if it has no rationales.
    pub(crate) fn outcomes(&self) -> [f64; 3] {
        let (answer, rationale) =
            (self.answers.credit(self.answer_label), self.rationales.credit(self.rationale_label));
        [answer, rationale, answer * rationale]
    }
}

/// The index of the first largest value.
pub(crate) fn top(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f64::MIN, f64::max);
    let weights = logits.iter().map(|logit| (logit - largest).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}
