//! What a report keeps of its runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use vcr_data::Split;

use super::summary::Summary;
use crate::evaluation::question_types;
use crate::evaluation::reasoning::QuestionReasoning;
use crate::scores::{mean, present};
use crate::statistics::{Clusters, Outcomes};
use crate::{Evaluation, Run, ScoredQuestion, Scores, Settings};

/// One table.
pub struct Comparison {
    pub title: String,
    pub rows: Vec<(String, Rc<Trials>)>,
    /// The row that each is compared with, which for a baseline is its own.
    pub baselines: Vec<usize>,
    pub(super) summaries: Vec<Summary>,
}

impl Comparison {
    /// Without `clusters`, each seed has questions of its own.
    pub fn new(
        title: String,
        rows: Vec<(String, Rc<Trials>)>,
        baselines: Vec<usize>,
        clusters: Option<&Clusters>,
    ) -> Self {
        let mut table = Self { title, rows, baselines, summaries: Vec::new() };
        table.summaries =
            (0..table.rows.len()).map(|row| Summary::new(&table, row, clusters)).collect();
        table
    }

    /// How many of Q→A, QA→R and Q→AR the data has.
    pub fn accuracies(&self) -> usize {
        if self.runs().any(|run| run.scores.qa_r.is_nan()) { 1 } else { 3 }
    }

    /// Chance and the majority, as means over its runs, whose questions may differ.
    pub fn without_a_model(&self) -> Vec<(&'static str, Vec<f64>)> {
        let row = |name: &'static str| {
            let share = |task| {
                mean(
                    self.runs()
                        .filter_map(|run| run.scores.baselines.get(name)?.shares().nth(task)),
                )
            };
            (name, Vec::from_iter((0..self.accuracies()).filter_map(share)))
        };
        ["chance", "majority"].into_iter().map(row).filter(|row| !row.1.is_empty()).collect()
    }

    pub fn runs(&self) -> impl Iterator<Item = &Trial> {
        self.rows.iter().flat_map(|row| &row.1.runs)
    }
}

/// The runs of one variant, over seeds.
pub struct Trials {
    /// With seed 0. Each fold may have tuned its own, and there is always one.
    pub settings: Vec<Settings>,
    pub runs: Vec<Trial>,
    /// One run's questions, for the gallery. Every run's would take gigabytes.
    pub shown: Vec<ScoredQuestion>,
}

/// One seed: a run, or one for each fold.
pub struct Trial {
    pub folders: Vec<PathBuf>,
    pub seed: u64,
    pub scores: Scores,
    pub by_type: BTreeMap<String, Scores>,
    /// For each question, how much Q→A, QA→R and Q→AR count it.
    pub hits: Vec<[f64; 3]>,
    /// For each question, the agreement and its control.
    pub agreements: Vec<[f64; 2]>,
    /// Each epoch with its Q→AR on val, or Q→A where there are no rationales.
    pub history: Vec<(usize, f64)>,
    /// The epoch that each run's scores are from.
    pub best_epochs: Vec<usize>,
    /// Of each question, if they were measured.
    pub reasoning: Vec<QuestionReasoning>,
}

impl Trial {
    /// The mean of a measure of reasoning, over the questions on which it is defined.
    pub fn mean_of(&self, measure: fn(&QuestionReasoning) -> Option<f64>) -> Option<f64> {
        mean(self.reasoning.iter().filter_map(measure))
    }

    pub fn new(runs: &[Run], split: &Split, evaluation: &Evaluation) -> Result<Self> {
        let (mut history, mut best_epochs) = (Vec::new(), Vec::new());
        for run in runs {
            history.extend(run.epochs()?.iter().map(|line| (line.epoch, line.val.headline())));
            best_epochs.push(run.state()?.best_epoch.min(run.settings().train.epochs));
        }
        let ids = split.records().iter().map(|record| record.annot_id.as_str());
        let types: BTreeMap<_, _> = ids.zip(question_types(split.records())).collect();
        let questions = || evaluation.questions.iter();
        Ok(Self {
            folders: runs.iter().map(|run| run.folder().into()).collect(),
            seed: runs[0].settings().train.seed,
            scores: evaluation.scores.clone(),
            by_type: evaluation
                .by(|question| types[&*question.annot_id].clone())
                .into_iter()
                .collect(),
            hits: questions().map(ScoredQuestion::outcomes).collect(),
            agreements: questions()
                .filter_map(|q| Some([q.agreement()?, q.agreement_wrong()?]))
                .collect(),
            history,
            best_epochs,
            reasoning: Vec::new(),
        })
    }
}

impl Trials {
    pub fn new(settings: impl IntoIterator<Item = Settings>) -> Self {
        let mut settings = Vec::from_iter(settings);
        settings.iter_mut().for_each(|settings| settings.train.seed = 0);
        Self { settings, runs: Vec::new(), shown: Vec::new() }
    }

    /// Whether `run` is a further seed of these.
    pub fn is_continued_by(&self, run: &Run) -> bool {
        Self::new([run.settings().clone()]).settings == self.settings
            && self.runs.iter().all(|known| known.seed != run.settings().train.seed)
    }

    /// The gallery shows the first `questions` that any trial brings. Without labels, there is none.
    pub fn add(&mut self, trial: Option<Trial>, questions: Vec<ScoredQuestion>) {
        self.runs.extend(trial);
        if self.shown.is_empty() {
            self.shown = questions;
        }
    }

    pub fn outcomes(&self, task: usize) -> Outcomes {
        let hits = |run: &Trial| run.hits.iter().map(|hits| hits[task]).collect();
        self.runs.iter().map(|run| (run.seed, hits(run))).collect()
    }

    /// The same for a measure of reasoning, with NaN where it is not defined.
    pub fn measured(&self, measure: fn(&QuestionReasoning) -> Option<f64>) -> Outcomes {
        let values = |run: &Trial| {
            run.reasoning.iter().map(|own| measure(own).unwrap_or(f64::NAN)).collect()
        };
        self.runs.iter().map(|run| (run.seed, values(run))).collect()
    }

    /// The mean over seeds of Q→A, QA→R or Q→AR on one type of question.
    pub fn accuracy_on(&self, kind: &str, task: usize) -> Option<f64> {
        let scores = self.runs.iter().filter_map(|run| run.by_type.get(kind));
        mean(scores.filter_map(|scores| present([scores.q_a, scores.qa_r, scores.q_ar][task])))
    }
}
