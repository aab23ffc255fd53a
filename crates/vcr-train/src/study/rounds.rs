//! Which datasets a study trains on, and which settings tuning has chosen for them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use vcr_data::files::{spreadsheet_text, write_atomically};
use vcr_data::scenes::Scenes;

use super::Study;
use super::data::{StudyData, StudyFolders};
use super::folds::Folds;
use super::job::Job;
use super::plan::Plan;
use crate::Run;
use crate::scores::mean;

pub const TUNING_FILE: &str = "tuning.csv";

/// Datasets that share one choice of settings: all of a study's, or those of one fold. A fold
/// cannot take another's choice, whose val split is its test split.
pub struct Round {
    tuning: Vec<StudyData>,
    pub reporting: Vec<StudyData>,
}

impl Round {
    pub fn all(
        study: &Study,
        plan: &Plan,
        split: &str,
        folds: Option<&Folds>,
    ) -> Result<Vec<Self>> {
        let round = |data: &Path, out: &Path, split: &str| {
            let open = |seeds, split| {
                let places = places(study.scenes(), data, out, seeds).into_iter();
                places
                    .map(|place| StudyData::open(study, plan, place, split))
                    .collect::<Result<Vec<_>>>()
            };
            let mut reporting = open(&plan.seeds, split)?;
            reporting
                .iter_mut()
                .for_each(|dataset| dataset.tests_faithfulness = study.faithfulness);
            Ok(Self { tuning: open(&plan.tuning_seeds, "val")?, reporting })
        };
        if let Some(folds) = folds {
            return folds
                .folds
                .iter()
                .map(|fold| round(&fold.join("data"), fold, "test"))
                .collect();
        }
        Ok(vec![round(study.data(), &study.out, split)?])
    }

    pub fn tuning_jobs(&self, plan: &Plan) -> Vec<Job<'_>> {
        self.tuning
            .iter()
            .flat_map(|dataset| dataset.jobs(plan, &Vec::from_iter(plan.tuned())))
            .collect()
    }

    pub fn jobs(&self, plan: &Plan, choice: &Choice) -> Vec<Job<'_>> {
        let mut seen = BTreeSet::new();
        let configs: Vec<_> = choice
            .configs
            .iter()
            .flatten()
            .copied()
            .filter(|&config| seen.insert(config))
            .collect();
        self.reporting.iter().flat_map(|dataset| dataset.jobs(plan, &configs)).collect()
    }

    /// The first best of each variant's candidates, among those whose tuning runs have all finished.
    pub fn choose(&self, plan: &Plan) -> Result<Choice> {
        let mut scores = vec![None; plan.configs.len()];
        for config in plan.tuned() {
            let jobs: Vec<_> =
                self.tuning.iter().flat_map(|dataset| dataset.jobs(plan, &[config])).collect();
            if jobs.iter().all(Job::is_finished) {
                let of_seeds = jobs
                    .iter()
                    .map(|job| Ok(Run::open(&job.folder)?.validation_scores()?.headline()));
                scores[config] = mean(of_seeds.collect::<Result<Vec<_>>>()?.into_iter());
            }
        }
        let best = |candidates: &Vec<usize>| match candidates[..] {
            [only] => Some(only),
            _ => {
                let scored =
                    candidates.iter().rev().filter_map(|&config| Some((config, scores[config]?)));
                scored.max_by(|a, b| a.1.total_cmp(&b.1)).map(|best| best.0)
            }
        };
        Ok(Choice { configs: plan.variants.iter().map(best).collect(), scores })
    }
}

/// One place for all seeds or, with `scenes`, one for each.
fn places(scenes: Option<Scenes>, data: &Path, out: &Path, seeds: &[u32]) -> Vec<StudyFolders> {
    let Some(scenes) = scenes else {
        let place =
            StudyFolders { data: data.into(), out: out.into(), seeds: seeds.into(), scenes: None };
        return if seeds.is_empty() { Vec::new() } else { vec![place] };
    };
    let own = |&seed: &u32| {
        let Scenes { level, train, val, test, .. } = scenes;
        let out = out.join(format!("{level}-{train}-{val}-{test}")).join(format!("seed-{seed}"));
        let scenes = Scenes::new(train, val, test, seed.into()).with_level(level);
        StudyFolders { data: out.join("data"), out, seeds: vec![seed], scenes: Some(scenes) }
    };
    seeds.iter().map(own).collect()
}

/// What tuning has found in one round.
pub struct Choice {
    /// Each variant's config, unless all of its candidates have failed.
    pub configs: Vec<Option<usize>>,
    /// Each tuned config's mean score on the questions that chose its checkpoints.
    scores: Vec<Option<f64>>,
}

pub fn write_tuning(folder: &Path, plan: &Plan, choices: &[Choice]) -> Result<()> {
    Ok(write_atomically(&folder.join(TUNING_FILE), |file| {
        let mut csv = csv::Writer::from_writer(file);
        csv.write_record(["table", "variant", "fold", "candidate", "val_score", "chosen"])?;
        for table in &plan.tables {
            for (name, variant) in &table.rows {
                for (fold, choice) in choices.iter().enumerate() {
                    for &config in &plan.variants[*variant] {
                        csv.write_record([
                            spreadsheet_text(&table.title),
                            spreadsheet_text(name),
                            fold.to_string(),
                            spreadsheet_text(&plan.configs[config].folder),
                            choice.scores[config]
                                .map_or(String::new(), |score| format!("{score:.6}")),
                            (choice.configs[*variant] == Some(config)).to_string(),
                        ])?;
                    }
                }
            }
        }
        csv.flush()
    })?)
}
