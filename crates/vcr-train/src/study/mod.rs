//! Many runs and seeds, compared.

mod builtin;
mod design;
mod job;
mod plan;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::files::{Fingerprint, printable};
use vcr_data::{Part, Split};

use crate::inputs::{CheckedSplit, Skip};
use crate::report::{Comparison, RESULT_FILES, Report, Trials};
use crate::{Evaluation, Interrupted, Run, Settings, Source};
use design::Design;
use job::{Job, check_stored};
use plan::Plan;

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
}

/// How a study has ended.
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
    /// `name` is `alignment`, `reattention`, `lambda`, `backbones`, `paper`, or the path of a TOML file.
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

    /// Notes the plan, trains what is missing, and writes the tables and `report.html`.
    pub fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Findings> {
        let (title, plan) = self.plan()?;
        note!("{}", plan.describe());
        self.check_folder()?;
        let skips = plan.configs.iter().map(|config| {
            Skip::new(
                config.settings.train.skip_invalid,
                &config.settings,
                &config.settings.model.needs(),
            )
        });
        let skip = skips.min().unwrap_or(Skip::None);
        let read = |name: &str| CheckedSplit::read_labelled(&self.data, name, &self.features, skip);
        let (train, val, name) = (read("train")?, read("val")?, self.reported_split());
        let other = if name == "val" { None } else { Some(read(name)?) };
        let mut digest = Fingerprint::default();
        for split in [&train, &val].into_iter().chain(&other) {
            digest.add(split.fingerprint());
        }
        let verdicts = format!("verdicts-{name}-{}.jsonl", digest.hex());
        let job = |(config, seed): (usize, u32)| {
            Job::new(&self.out, &plan.configs[config], seed, &verdicts)
        };
        let mut pinned = Vec::new();
        for config in &plan.configs {
            pinned.push(check_stored(&self.out, config, [&train, &val], &self.features)?);
        }
        let split = other.unwrap_or(val).split;
        drop(train);
        let source = Source {
            data: self.data.clone(),
            features: self.features.clone(),
            split: name.into(),
            skip_invalid: skip != Skip::None,
        };
        std::fs::create_dir_all(self.out.join("runs"))
            .with_context(|| self.out.display().to_string())?;

        let (finished, to_do): (Vec<_>, Vec<_>) =
            self.part.of(plan.runs()).partition(|&run| job(run).is_finished());
        note!("{} finished, {} to do; scoring on {}", finished.len(), to_do.len(), split.name());
        let mut failed = Vec::new();
        for (index, &run) in to_do.iter().enumerate() {
            let (job, pinned) = (job(run), &pinned[run.0]);
            note!("\nrun {} of {}: {}", index + 1, to_do.len(), job.folder.display());
            let attempt = catch_unwind(AssertUnwindSafe(|| job.run::<B>(&source, pinned, device)));
            if let Err(error) = attempt.unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))) {
                if error.is::<Interrupted>() {
                    return Err(error);
                }
                note!("this run failed, and the study goes on: {error:#}");
                failed.push((job.folder.clone(), format!("{error:#}")));
            }
        }
        let (trained, skipped) = (to_do.len() - failed.len(), finished.len());
        let done = plan.runs().filter(|&run| job(run).is_finished()).count();
        if done == 0 || (self.part != Part::WHOLE && done < plan.runs().count()) {
            return Ok(Findings { report: None, trained, skipped, failed });
        }

        let mut trials: Vec<_> =
            plan.configs.iter().map(|config| Trials::new(&config.settings)).collect();
        for (config, job) in
            plan.runs().map(|run| (run.0, job(run))).filter(|run| run.1.is_finished())
        {
            trials[config]
                .add(&Run::open(&job.folder)?, Evaluation::read(&job.verdicts, &split)?)?;
        }
        let trials: Vec<_> = trials.into_iter().map(Rc::new).collect();
        let comparisons = plan.tables.into_iter().map(|table| Comparison {
            title: table.title,
            baselines: table.baselines,
            rows: table
                .rows
                .into_iter()
                .map(|(name, config)| (name, trials[config].clone()))
                .collect(),
        });
        let report = Report::new(title, split, comparisons.collect(), failed.len());
        report.write_results(&self.out)?;
        Ok(Findings { report: Some(report), trained, skipped, failed })
    }

    fn plan(&self) -> Result<(String, Plan)> {
        let Self { name, preset, data, overrides, .. } = self;
        let fallback = Settings::default_for(data)?.preset;
        let mut design = if builtin::NAMES.contains(&name.as_str()) {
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
        let preset = preset.as_ref().or(design.preset.as_ref()).unwrap_or(&fallback);
        let title = Path::new(name).file_stem().unwrap_or_default();
        let title = printable(&title.to_string_lossy());
        let plan = Plan::new(&title, &design, preset, overrides).with_context(|| name.clone())?;
        Ok((format!("Study: {title}"), plan))
    }

    fn check_folder(&self) -> Result<()> {
        let mut results = RESULT_FILES.into_iter().chain(["report-charts"]);
        if let Some(file) = results.find(|file| self.out.join(file).exists()) {
            let shown = self.out.display();
            ensure!(
                self.out.join("runs").is_dir(),
                "{shown} holds a {file} but no study; name a new folder"
            );
        }
        Ok(())
    }

    fn reported_split(&self) -> &str {
        let has_labelled_test = || {
            Split::read_leniently(&self.data, "test").is_ok_and(|(test, _)| test.labels().is_ok())
        };
        self.split.as_deref().unwrap_or_else(|| if has_labelled_test() { "test" } else { "val" })
    }
}
