//! Many runs and seeds, compared.

mod builtin;
mod design;
mod folds;
mod job;
mod plan;
mod results;
mod rounds;
mod site;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::files::printable;
use vcr_data::scenes::Scenes;
use vcr_data::{Part, Split};

use crate::report::{RESULT_FILES, Report};
use crate::{Interrupted, Settings};
use design::Design;
use folds::Dealt;
pub use folds::{Folds, Group};
use job::Job;
use plan::Plan;
use rounds::{Round, TUNING_FILE};

/// A study that is about to start, or to go on.
pub struct Study {
    name: String,
    data: PathBuf,
    out: PathBuf,
    features: PathBuf,
    preset: Option<String>,
    seeds: Option<u32>,
    overrides: Vec<(String, String)>,
    split: Option<String>,
    part: Part,
    first_seed: u32,
    tuning_seeds: Option<u32>,
    scenes: Option<Scenes>,
    folds: Option<Folds>,
    tests_faithfulness: bool,
    pictures: Vec<String>,
}

/// How a study has ended.
#[derive(Default)]
#[non_exhaustive]
pub struct Findings {
    /// The comparison; absent while other shards still have runs to finish, or if all failed.
    pub report: Option<Report>,
    /// How many runs this call has trained.
    pub trained: usize,
    /// How many of its runs were finished already.
    pub skipped: usize,
    /// Each run that failed, with the reason.
    pub failed: Vec<(PathBuf, String)>,
}

impl Study {
    /// `name` is `alignment`, `reattention`, `lambda`, `backbones`, `paper`, `controls`, or the path of a TOML file.
    pub fn new(name: impl Into<String>, data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        let (preset, seeds, overrides, split) = Default::default();
        let (name, data, out) = (name.into(), data.into(), out.into());
        Self {
            name,
            data,
            out,
            features: "features".into(),
            preset,
            seeds,
            overrides,
            split,
            part: Part::WHOLE,
            first_seed: 0,
            tuning_seeds: None,
            scenes: None,
            folds: None,
            tests_faithfulness: false,
            pictures: Vec::new(),
        }
    }

    /// The folder of feature stores, in place of `features`.
    pub fn with_features(self, features: impl Into<PathBuf>) -> Self {
        Self { features: features.into(), ..self }
    }

    /// The base preset, in place of the file's or the dataset's default.
    pub fn with_preset(self, preset: Option<String>) -> Self {
        Self { preset, ..self }
    }

    /// This many seeds, counted from 0.
    pub fn with_seeds(self, seeds: Option<u32>) -> Self {
        Self { seeds, ..self }
    }

    /// Settings for every run, as [`Settings::with`] takes them.
    pub fn with_settings(self, overrides: Vec<(String, String)>) -> Self {
        Self { overrides, ..self }
    }

    /// The split to report on. The default is `test` if it has labels, and otherwise `val`.
    pub fn with_split(self, split: Option<String>) -> Self {
        Self { split, ..self }
    }

    /// Does only a share of the runs. The last share to end writes the results.
    pub fn with_part(self, part: Part) -> Self {
        Self { part, ..self }
    }

    /// Adds this to every seed, to get away from those that have chosen any setting.
    pub fn with_first_seed(self, first_seed: u32) -> Self {
        Self { first_seed, ..self }
    }

    /// Trains each candidate of a tuned variant with this many seeds, in place of 2.
    pub fn with_tuning_seeds(self, tuning_seeds: Option<u32>) -> Self {
        Self { tuning_seeds, ..self }
    }

    /// In place of the dataset, each seed draws scenes of its own, of this size and level.
    pub fn with_scenes(self, scenes: Option<Scenes>) -> Self {
        Self { scenes, ..self }
    }

    /// Cross-validates over the train and val splits, and reports on all their questions.
    pub fn with_folds(self, folds: Option<Folds>) -> Self {
        Self { folds, ..self }
    }

    /// Also tests whether each run's attention is [faithful](crate::Faithfulness).
    pub fn with_faithfulness(self, tests_faithfulness: bool) -> Self {
        Self { tests_faithfulness, ..self }
    }

    /// As [`Report::with_pictures`].
    pub fn with_pictures(self, pictures: Vec<String>) -> Self {
        Self { pictures, ..self }
    }

    /// Notes the plan, trains what is missing, and writes the tables and `report.html`.
    pub fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Findings> {
        let (title, plan) = self.plan()?;
        note!("{}", plan.describe(self.folds.map_or(1, |folds| folds.count)));
        self.check_folder()?;
        let dealt = self.folds.map(|folds| Dealt::write(&self, &plan, folds)).transpose()?;
        let rounds = Round::all(&self, &plan, dealt.as_ref())?;
        std::fs::create_dir_all(self.out.join("runs"))
            .with_context(|| self.out.display().to_string())?;
        let split = &rounds[0].reporting[0].split;
        if !split.has_rationales() {
            warning!(
                "there are no rationales, so variants that differ only in alignment train the same"
            );
        }

        let mut findings = Findings::default();
        // Says whether there is enough to go on with.
        let mut finish = |jobs: Vec<Job>, purpose: &str| {
            let (finished, to_do): (Vec<_>, Vec<_>) =
                self.part.of(&jobs).partition(|job| job.is_finished());
            note!("{} finished, {} to do; {purpose}", finished.len(), to_do.len());
            if let Some(dealt) = dealt.as_ref().filter(|_| !to_do.is_empty()) {
                dealt.prepare::<B::InnerBackend>(&plan, &self.features, device)?;
            }
            findings.skipped += finished.len();
            findings.train::<B>(&to_do, device)?;
            let done = jobs.iter().filter(|job| job.is_finished()).count();
            anyhow::Ok(done > 0 && (self.part == Part::WHOLE || done == jobs.len()))
        };
        let tuning: Vec<_> = rounds.iter().flat_map(|round| round.tuning_jobs(&plan)).collect();
        if !tuning.is_empty() && !finish(tuning, "tuning on val")? {
            return Ok(findings);
        }
        let choices = rounds.iter().map(|round| round.choose(&plan)).collect::<Result<Vec<_>>>()?;
        let jobs =
            rounds.iter().zip(&choices).flat_map(|(round, choice)| round.jobs(&plan, choice));
        if !finish(jobs.collect(), &format!("scoring on {}", split.name()))? {
            return Ok(findings);
        }

        if !plan.tuning_seeds.is_empty() {
            rounds::write_tuning(&self.out, &plan, &choices)?;
        }
        let mut report = results::report(&self, title, &plan, rounds, &choices, dealt.as_ref())?;
        report.failed_runs = findings.failed.len();
        let report = report.with_pictures(&self.pictures)?;
        report.write_results(&self.out)?;
        Ok(Findings { report: Some(report), ..findings })
    }

    fn plan(&self) -> Result<(String, Plan)> {
        let Self { name, preset, data, overrides, scenes, folds, .. } = self;
        ensure!(
            folds.is_none() || (scenes.is_none() && self.split.is_none()),
            "a cross-validation makes its own splits of one dataset; give it no scenes and no split"
        );
        let fallback = if scenes.is_some() {
            "scenes-vanilla".into()
        } else {
            Settings::default_for(data)?.preset
        };
        let mut design = if name == "controls" {
            let base = Settings::preset(preset.as_ref().unwrap_or(&fallback))?;
            let base =
                overrides.iter().try_fold(base, |base, (key, value)| base.with(key, value))?;
            builtin::controls(
                &base,
                scenes.is_some() || Split::read_leniently(data, "train")?.0.names_evidence(),
            )
        } else if builtin::NAMES.contains(&name.as_str()) {
            builtin::design(name, preset.as_ref().unwrap_or(&fallback))?
        } else {
            let names = builtin::NAMES.join(", ");
            ensure!(
                Path::new(name).exists(),
                "`{name}` is neither a file nor one of the studies {names}"
            );
            Design::read(name.as_ref())?
        };
        design.seeds = self.seeds.map(Into::into).or(design.seeds);
        let seeds =
            design.seeds()?.into_iter().map(|seed| i64::from(seed) + i64::from(self.first_seed));
        design.seeds = Some(Vec::from_iter(seeds).into());
        design.tuning_seeds = self.tuning_seeds.or(design.tuning_seeds);
        let preset = preset.as_ref().or(design.preset.as_ref()).unwrap_or(&fallback);
        let title = Path::new(name).file_stem().unwrap_or_default();
        let title = printable(&title.to_string_lossy());
        let plan = Plan::new(&title, &design, preset, overrides).with_context(|| name.clone())?;
        Ok((format!("Study: {title}"), plan))
    }

    fn check_folder(&self) -> Result<()> {
        let mut results = RESULT_FILES.into_iter().chain(["report-charts", TUNING_FILE]);
        if let Some(file) = results.find(|file| self.out.join(file).exists()) {
            let shown = self.out.display();
            ensure!(
                self.out.join("runs").is_dir(),
                "{shown} holds a {file} but no study; name a new folder"
            );
        }
        Ok(())
    }
}

impl Findings {
    fn train<B: AutodiffBackend>(&mut self, jobs: &[&Job], device: &B::Device) -> Result<()> {
        for (index, job) in jobs.iter().enumerate() {
            note!("\nrun {} of {}: {}", index + 1, jobs.len(), job.folder.display());
            let attempt = catch_unwind(AssertUnwindSafe(|| job.run::<B>(device)));
            match attempt.unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))) {
                Ok(()) => self.trained += 1,
                Err(error) if error.is::<Interrupted>() => return Err(error),
                Err(error) => {
                    crate::training::recover::<B>(device)
                        .with_context(|| format!("{} failed", job.folder.display()))?;
                    note!("this run failed, and the study goes on: {error:#}");
                    self.failed.push((job.folder.clone(), format!("{error:#}")));
                }
            }
        }
        Ok(())
    }
}
