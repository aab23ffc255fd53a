//! The command `predict`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;
use vcr_data::leaderboard;

use super::arguments::{DataOptions, Explain};
use super::output::{Output, check_free, check_name};
use crate::Source;
use crate::backend::Job;
use crate::evaluation::{Subject, mean_predictions, predictions};

#[derive(clap::Args)]
pub struct Predict {
    /// A run folder, the Hugging Face name of an exported run, or a zero-shot preset such as siglip; several predict as an ensemble
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: DataOptions,
    /// The split to predict [default: test, or val if there is none]
    #[arg(long)]
    split: Option<String>,
    /// FILE.csv for the leaderboard, or FILE.jsonl for each question's text, picks and attention
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    explain: Explain,
    /// Replace that file if it exists
    #[arg(long)]
    overwrite: bool,
}

impl Job for Predict {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        check_out(&self.out, self.overwrite)?;
        let subjects =
            self.runs.iter().map(|name| Subject::find(name)).collect::<Result<Vec<_>>>()?;
        let explain = self.explain.tokens(&subjects)?;
        ensure!(
            explain.is_none() || (subjects.len() == 1 && predictions::is_lines(&self.out)),
            "--explain needs a single run, and a file whose name ends in .jsonl"
        );
        let mut first =
            self.inputs.source(subjects[0].run(), self.split.as_deref().unwrap_or("test"))?;
        if self.split.is_none() && !first.dataset().has("test")? && first.dataset().has("val")? {
            note!("there is no test split, so this predicts val");
            first.split = "val".into();
        }
        // A submission lacks questions only if this very command says so.
        first.skip_invalid = self.inputs.skip_invalid;
        let sources =
            subjects.iter().map(|subject| (subject, self.inputs.source_like(&first, subject)));
        write::<B::InnerBackend>(&self.out, &Vec::from_iter(sources), explain, device)
    }
}

pub fn check_out(out: &Path, overwrite: bool) -> Result<()> {
    check_name(out, &["csv", "jsonl"]).and(check_free(out, overwrite))
}

/// Writes the predictions of an ensemble's `members`, in the form that the name `out` asks for.
pub fn write<B: Backend>(
    out: &Path,
    members: &[(&Subject, Source)],
    explain: Option<usize>,
    device: &B::Device,
) -> Result<Output> {
    let loaded = members.iter().map(|(subject, source)| {
        let trained = subject.load::<B>(device)?;
        let loader = trained.unlabelled(source)?;
        anyhow::Ok((trained, loader))
    });
    let count = if predictions::is_lines(out) {
        let loaded = loaded.collect::<Result<Vec<_>>>()?;
        let questions = predictions::predict(&loaded, explain)?;
        predictions::write(out, loaded[0].1.examples.split(), &questions, false)?;
        questions.len()
    } else {
        let (mut each, mut first) = (Vec::new(), None);
        for (member, (subject, _)) in loaded.zip(members) {
            let (trained, loader) = member?;
            let rows = trained.on(&loader).predict()?;
            subject.check_count(rows.len(), first.get_or_insert(loader.examples).split())?;
            each.push(rows);
        }
        let rows = mean_predictions(&each);
        leaderboard::write(out, first.expect("there is a run").split(), &rows)?;
        rows.len()
    };
    let out = out.display().to_string();
    Ok(Output::new(
        format!("wrote {count} questions to {out}"),
        json!({"out": out, "questions": count}),
    ))
}
