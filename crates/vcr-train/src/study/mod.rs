//! Many runs and seeds, compared.

mod builtin;
mod data;
mod design;
mod folds;
mod job;
mod plan;
mod record;
mod results;
mod rounds;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::backend::AutodiffBackend;
use clap::builder::PossibleValuesParser;
use vcr_data::files::printable;
use vcr_data::scenes::{Level, Scenes};
use vcr_data::{Part, Split};

use crate::inputs::{Dataset, hub_name_in};
use crate::report::Report;
use crate::settings::arguments::{Columns, assignment, level, question_count};
use crate::settings::preset_names;
use crate::{Interrupted, Settings};
use design::Design;
use folds::Folds;
use folds::Group;
use job::Job;
use plan::{Base, Plan};
use record::StudyRecord;
use rounds::Round;

/// A study that is about to start, or to go on. Its fields are the options of the command.
#[derive(clap::Args)]
pub struct Study {
    /// alignment, reattention, lambda, backbones, paper, controls, or a TOML file
    #[arg(value_name = "NAME|FILE")]
    name: String,
    /// The dataset: a folder, a published file, or a name on the Hugging Face hub
    #[arg(long, value_name = "DATA", required_unless_present = "scenes")]
    data: Option<PathBuf>,
    #[command(flatten)]
    columns: Columns,
    /// In place of a dataset, draw scenes of this level anew for each seed
    #[arg(long, value_name = "LEVEL", value_parser = level(), conflicts_with_all = ["data", "folds"])]
    scenes: Option<Level>,
    /// The train, val and test questions of those scenes [default: 6000 600 1200]
    #[arg(long, value_name = "N", num_args = 3, value_parser = question_count, conflicts_with = "data")]
    sizes: Vec<usize>,
    /// Cross-validate over train and val, in this many folds
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(3..=100), conflicts_with = "split")]
    folds: Option<u32>,
    /// Which questions share a fold
    #[arg(long, value_enum, default_value = "clip", requires = "folds")]
    group: Group,
    /// The folder for the runs and the results; runs that it has finished are skipped
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Where feature stores are kept
    #[arg(long, value_name = "DIR", default_value = "features")]
    features: PathBuf,
    /// The base preset [default: the file's; else scenes-vanilla for generated scenes, else siglip]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(preset_names()))]
    preset: Option<String>,
    /// Seeds 0 to N - 1 [default: the file's, else 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: Option<u32>,
    /// Add this to every seed
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1_000_000_000))]
    first_seed: u32,
    /// Seeds for each candidate of a variant that is tuned [default: the file's, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    tuning_seeds: Option<u32>,
    /// Also measure each run's reasoning, as eval --faithfulness does
    #[arg(long)]
    faithfulness: bool,
    /// A question whose picture the page must hold; can be repeated
    #[arg(long, value_name = "ID")]
    picture: Vec<String>,
    /// Change one setting of every run; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// The split to report on [default: test if it has labels, else val, and a part of train then chooses the checkpoints]
    #[arg(long)]
    split: Option<String>,
    /// Do only every n-th run, for one of n processes; the last to end writes the results
    #[arg(long, value_name = "i/n")]
    pub shard: Option<Part>,
}

/// How a study has ended.
#[derive(Default)]
pub struct StudyOutcome {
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
    fn data(&self) -> &Path {
        self.data.as_deref().unwrap_or(Path::new(""))
    }

    /// The same on the unpacked folder of a published dataset.
    pub fn unpacked(mut self) -> Result<Self> {
        if !self.data().exists() && hub_name_in(self.data()).is_none() {
            return Ok(self);
        }
        // What is cheap to check comes before any download.
        if Path::new(&self.name).is_file() {
            Design::read(self.name.as_ref())?;
        }
        let folder = |data: PathBuf| {
            Dataset { name: data, columns: self.columns.pairs.clone() }.folder_with(Some("train"))
        };
        self.data = self.data.take().map(folder).transpose()?;
        Ok(self)
    }

    fn scenes(&self) -> Option<Scenes> {
        let sized = match self.sizes[..] {
            [.., train, val, test] => Scenes::new(train, val, test, 0),
            _ => Scenes::default(),
        };
        Some(sized.with_level(self.scenes?))
    }

    /// Notes the plan, trains what is missing, and writes the tables and `report.html`.
    pub fn finish<B: AutodiffBackend>(&self, device: &B::Device) -> Result<StudyOutcome> {
        let (mut record, reported) = (StudyRecord::read(&self.out)?, self.reported_split()?);
        let is_on_val = reported == "val";
        let (title, plan) = self.plan(&mut record, is_on_val)?;
        note!("{}", plan.describe(self.folds.unwrap_or(1) as usize));
        let folds =
            self.folds.map(|count| Folds::write(self, &plan, count as usize)).transpose()?;
        let rounds = Round::all(self, &plan, reported, folds.as_ref())?;
        let split = &rounds[0].reporting[0].split;
        let has_one_task = !split.has_rationales() || split.has_copied_rationales();
        let twins = plan.differing_only_in_alignment().filter(|_| has_one_task);

        let mut findings = StudyOutcome::default();
        // Says whether there is enough to go on with.
        let mut finish = |jobs: Vec<Job>, purpose: &str| {
            let (finished, to_do): (Vec<_>, Vec<_>) =
                self.shard.unwrap_or(Part::WHOLE).of(&jobs).partition(|job| job.is_finished());
            note!("{} finished, {} to do; {purpose}", finished.len(), to_do.len());
            if let Some([one, other]) = twins.filter(|_| !to_do.is_empty()) {
                bail!(
                    "there are no rationales to align with, so {one:?} and {other:?} would train the same; compare other settings in a study file, or add rationales"
                );
            }
            record.save(&self.out)?;
            if let Some(folds) = folds.as_ref().filter(|_| !to_do.is_empty()) {
                folds.prepare::<B::InnerBackend>(&plan, &self.features, device)?;
            }
            findings.skipped += finished.len();
            findings.train::<B>(&to_do, device)?;
            let done = jobs.iter().filter(|job| job.is_finished()).count();
            anyhow::Ok(
                done > 0
                    && (self.shard.is_none_or(|part| part == Part::WHOLE) || done == jobs.len()),
            )
        };
        let tuning: Vec<_> = rounds.iter().flat_map(|round| round.tuning_jobs(&plan)).collect();
        if !tuning.is_empty() && !finish(tuning, "tuning")? {
            return Ok(findings);
        }
        let choices = rounds.iter().map(|round| round.choose(&plan)).collect::<Result<Vec<_>>>()?;
        let jobs =
            rounds.iter().zip(&choices).flat_map(|(round, choice)| round.jobs(&plan, choice));
        if !finish(jobs.collect(), &format!("scoring on {}", split.name()))? {
            return Ok(findings);
        }

        let mut report = results::report(self, title, &plan, rounds, &choices, folds.as_ref())?;
        if !findings.failed.is_empty() {
            report.notes +=
                &format!(" Failed runs, which are left out: {}.", findings.failed.len());
        }
        if twins.is_some() {
            report.notes += " There are no rationales, so nothing was aligned.";
        }
        let report = report.with_pictures(&self.picture)?;
        record.write_results(&self.out, || {
            if !plan.tuning_seeds.is_empty() {
                rounds::write_tuning(&self.out, &plan, &choices)?;
            }
            report.write_results(&self.out)
        })?;
        Ok(StudyOutcome { report: Some(report), ..findings })
    }

    fn reported_split(&self) -> Result<&str> {
        ensure!(
            self.split.as_deref() != Some("train"),
            "a study cannot report on the questions that it trains on; use --split val or test"
        );
        let has_labelled_test = || {
            let test =
                Split::read_leniently_with(self.data(), "test", &vcr_data::DefaultBoxes::Grid);
            self.scenes.is_some()
                || self.folds.is_some()
                || test.is_ok_and(|(test, _)| test.labels().is_ok())
        };
        Ok(self
            .split
            .as_deref()
            .unwrap_or_else(|| if has_labelled_test() { "test" } else { "val" }))
    }

    fn plan(&self, record: &mut StudyRecord, is_on_val: bool) -> Result<(String, Plan)> {
        let (Self { name, preset, set: overrides, scenes, .. }, data) = (self, self.data());
        let fallback = if scenes.is_some() {
            "scenes-vanilla".into()
        } else {
            record.default_preset(Settings::default_preset(data))
        };
        let mut design = if name == "controls" {
            let base = record.preset(preset.as_ref().unwrap_or(&fallback))?;
            let base = base.with_all(overrides)?;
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
        let holds_out = is_on_val && !record.chooses_on_val;
        let plan = Plan::new(&title, &design, Base { preset, overrides, holds_out }, record)
            .with_context(|| name.clone())?;
        Ok((format!("Study: {title}"), plan))
    }
}

impl StudyOutcome {
    fn train<B: AutodiffBackend>(&mut self, jobs: &[&Job], device: &B::Device) -> Result<()> {
        for (index, job) in jobs.iter().enumerate() {
            note!("\nrun {} of {}: {}", index + 1, jobs.len(), job.folder.display());
            let attempt = catch_unwind(AssertUnwindSafe(|| job.run::<B>(device)));
            match attempt.unwrap_or_else(|_| Err(anyhow!("it crashed; see above"))) {
                Ok(true) => self.trained += 1,
                Ok(false) => self.skipped += 1,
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
