//! `eval`, `predict` and `score`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use clap::Args;
use serde_json::json;
use vcr_data::{DefaultBoxes, Split, leaderboard};

use super::arguments::DataOptions;
use super::output::{Output, check_free, check_name};
use crate::backend::Job;
use crate::evaluation::{groups, judge_file, mean_predictions};
use crate::{Evaluation, Images, Run, Source};

#[derive(Args)]
pub struct Eval {
    /// The run folder, or the Hugging Face name of an exported run; several are scored as an ensemble
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: DataOptions,
    /// A split with labels
    #[arg(long, default_value = "val")]
    split: String,
    /// Leave out the invalid questions, as a run that was trained so does anyway
    #[arg(long)]
    skip_invalid: bool,
    /// Also score by question type, or by a field of the records
    #[arg(long, value_name = "type|FIELD")]
    by: Option<String>,
    /// Also hide the most attended object, then a random one, and report the drops in accuracy
    #[arg(long)]
    faithfulness: bool,
    /// Also score on other pictures, and report the drops in accuracy with their intervals
    #[arg(long, value_enum)]
    images: Option<Images>,
    /// Write each question's probabilities and attention maps
    #[arg(long, value_name = "FILE.jsonl")]
    dump: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "dump")]
    overwrite: bool,
}

#[derive(Args)]
pub struct Predict {
    /// The run folder, or the Hugging Face name of an exported run; several predict as an ensemble
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: DataOptions,
    /// The split to predict
    #[arg(long, default_value = "test")]
    split: String,
    /// The leaderboard file to write
    #[arg(long, value_name = "FILE.csv")]
    out: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    overwrite: bool,
}

#[derive(Args)]
pub struct Score {
    /// The leaderboard file
    #[arg(value_name = "FILE.csv")]
    file: PathBuf,
    /// The dataset folder
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// A split with labels [default: the one whose questions the file answers]
    #[arg(long)]
    split: Option<String>,
    /// Also score by question type, or by a field of the records
    #[arg(long, value_name = "type|FIELD")]
    by: Option<String>,
}

/// The one split whose ids a leaderboard `file` has. If it has none's, val will say what is wrong.
pub fn split_answered_by(file: &Path, data: &Path) -> Result<String> {
    let mut names = Split::names_in(data)?;
    // A pipe can be read only once.
    names.retain(|name| {
        file.is_file()
            && Split::read(data, name).is_ok_and(|split| leaderboard::read(file, &split).is_ok())
    });
    ensure!(
        names.len() < 2,
        "the ids in {} are those of {}; say with --split which of them it answers",
        file.display(),
        names.join(" and of ")
    );
    Ok(names.pop().unwrap_or("val").into())
}

/// Refuses a run without weights before any other has been evaluated.
fn open_all(folders: &[PathBuf]) -> Result<Vec<Run>> {
    let runs = folders.iter().map(Run::find).collect::<Result<Vec<_>>>()?;
    runs.iter().try_for_each(Run::check_has_best)?;
    Ok(runs)
}

impl Job for Eval {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        if let Some(dump) = &self.dump {
            check_name(dump, &["jsonl", "json"]).and(check_free(dump, self.overwrite))?;
        }
        ensure!(
            self.runs.len() == 1 || (!self.faithfulness && self.images.is_none()),
            "--faithfulness and --images test one run; name a single one"
        );
        let runs = open_all(&self.runs)?;
        let mut first = self.inputs.source(&runs[0], &self.split);
        first.skip_invalid |= self.skip_invalid;
        let group = |field| {
            groups(
                &Split::read_leniently_with(first.data()?, &self.split, &DefaultBoxes::Grid)?.0,
                field,
            )
        };
        let groups = self.by.as_deref().map(group).transpose()?;

        let (mut members, mut faithfulness, mut reliance) = (Vec::new(), None, None);
        for run in &runs {
            let trained = run.load::<B::InnerBackend>(device)?;
            let source =
                Source { features: self.inputs.source(run, &self.split).features, ..first.clone() };
            let evaluation = if self.faithfulness {
                let (whole, drops) = trained.judge_faithfulness(&source)?;
                faithfulness = Some(drops);
                whole
            } else {
                trained.judge(&source)?
            };
            if let Some(images) = self.images {
                reliance = Some(trained.judge_reliance(&source, images, &evaluation)?);
            }
            members.push(evaluation);
        }
        let evaluation = Evaluation::ensemble(&members)?;
        if let Some(dump) = &self.dump {
            evaluation.write(dump)?;
        }

        let mut heading = self.split;
        if runs.len() > 1 {
            heading += &format!(", ensemble of {}", runs.len());
        }
        let is_unfinished = !runs.iter().all(|run| run.is_finished().unwrap_or(true));
        if is_unfinished {
            heading += " (unfinished)";
        }
        let mut output = Output::scores(&heading, &evaluation.scores);
        if is_unfinished {
            output.json["unfinished"] = true.into();
        }
        if let Some((field, groups)) = self.by.zip(groups) {
            output = output
                .with_groups(&field, &evaluation.by(|question| groups[&question.annot_id].clone()));
        }
        if let Some(drops) = &faithfulness {
            output = output.with_faithfulness(drops);
        }
        if let Some(reliance) = &reliance {
            output = output.with_reliance(reliance);
        }
        Ok(output)
    }
}

impl Job for Predict {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        check_name(&self.out, &["csv"]).and(check_free(&self.out, self.overwrite))?;
        let runs = open_all(&self.runs)?;
        let (first, mut members) = (self.inputs.source(&runs[0], &self.split), Vec::new());
        for run in &runs {
            let source =
                Source { features: self.inputs.source(run, &self.split).features, ..first.clone() };
            members.push(run.load::<B::InnerBackend>(device)?.predict(&source)?);
        }
        let rows = mean_predictions(&members);
        leaderboard::write(
            &self.out,
            &Split::read_leniently_with(&first.data, &self.split, &DefaultBoxes::Grid)?.0,
            &rows,
        )?;
        let (out, rows) = (self.out.display().to_string(), rows.len());
        Ok(Output::new(
            format!("wrote {rows} questions to {out}"),
            json!({"out": out, "questions": rows}),
        ))
    }
}

impl Score {
    pub fn run(self) -> Result<Output> {
        let name = self.split.map_or_else(|| split_answered_by(&self.file, &self.data), Ok)?;
        let split = Split::read(&self.data, &name)?;
        split.warnings().iter().for_each(|warning| warning!("{warning}"));
        let evaluation = judge_file(&self.file, &split)?;
        let output = Output::scores(&name, &evaluation.scores);
        let Some(field) = self.by else { return Ok(output) };
        let groups = groups(&split, &field)?;
        Ok(output
            .with_groups(&field, &evaluation.by(|question| groups[&question.annot_id].clone())))
    }
}
