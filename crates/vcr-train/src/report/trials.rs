//! What a report keeps of its runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;

use crate::{Evaluation, Judged, Run, Scores, Settings};

/// One table.
pub struct Comparison {
    pub title: String,
    pub rows: Vec<(String, Rc<Trials>)>,
    /// The row that each is compared with, which for a baseline is its own.
    pub baselines: Vec<usize>,
}

impl Comparison {
    /// How many of Q→A, QA→R and Q→AR the data has.
    pub fn accuracies(&self) -> usize {
        let mut runs = self.rows.iter().flat_map(|row| &row.1.runs);
        if runs.any(|run| run.scores.qa_r.is_nan()) { 1 } else { 3 }
    }
}

/// The runs of one set of settings, over seeds.
pub struct Trials {
    /// With seed 0.
    pub settings: Settings,
    pub runs: Vec<Trial>,
    /// The first run's questions, for the gallery. Every run's would take gigabytes.
    pub shown: Vec<Judged>,
}

pub struct Trial {
    pub folder: PathBuf,
    pub seed: u64,
    pub scores: Scores,
    /// For each question, whether Q→A, QA→R and Q→AR count it.
    pub hits: Vec<[bool; 3]>,
    pub agreements: Vec<f64>,
    /// Q→AR on val, or Q→A where there are no rationales, by epoch.
    pub history: BTreeMap<usize, f64>,
}

impl Trials {
    pub fn new(settings: &Settings) -> Self {
        let mut settings = settings.clone();
        settings.train.seed = 0;
        Self { settings, runs: Vec::new(), shown: Vec::new() }
    }

    /// Whether `run` is a further seed of these.
    pub fn is_continued_by(&self, run: &Run) -> bool {
        Self::new(run.settings()).settings == self.settings
            && self.with_seed(run.settings().train.seed).is_none()
    }

    pub fn with_seed(&self, seed: u64) -> Option<&Trial> {
        self.runs.iter().find(|run| run.seed == seed)
    }

    pub fn add(&mut self, run: &Run, Evaluation { scores, questions }: Evaluation) -> Result<()> {
        self.runs.push(Trial {
            folder: run.folder().into(),
            seed: run.settings().train.seed,
            scores,
            hits: questions.iter().map(Judged::hits).map(|[a, r]| [a, r, a && r]).collect(),
            agreements: questions.iter().filter_map(Judged::agreement).collect(),
            history: run.epochs()?.iter().map(|line| (line.epoch, line.val.headline())).collect(),
        });
        if self.shown.is_empty() {
            self.shown = questions;
        }
        Ok(())
    }
}
