//! `compare`: the difference between two runs, sets of seeds or leaderboard files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use clap::Args;
use serde_json::json;
use vcr_data::Split;

use super::arguments::Inputs;
use super::output::{Output, table};
use crate::backend::Job;
use crate::evaluation::judge_file;
use crate::inputs::Skip;
use crate::report::wording;
use crate::run::CONFIG;
use crate::scores::{ACCURACIES, mean};
use crate::statistics::{Clusters, Difference, Outcomes};
use crate::{Evaluation, Run, Source};

#[derive(Args)]
pub struct Compare {
    /// The baseline: a run, a folder with a run per seed, or any tool's leaderboard file
    a: PathBuf,
    /// What is compared with it
    b: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    /// A split with labels
    #[arg(long, default_value = "val")]
    split: String,
}

/// Whether Q→A, QA→R and Q→AR count each question, for each seed.
type Hits = [Outcomes; 3];

impl Job for Compare {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let sides = [(&self.a, runs_in(&self.a)?), (&self.b, runs_in(&self.b)?)];
        let first = sides.iter().flat_map(|side| &side.1).next();
        let source = first.map(|run| self.inputs.source(run, &self.split));
        let split = if let Some((run, source)) = first.zip(source.as_ref()) {
            let settings = run.settings();
            source
                .read_labelled(Skip::new(source.skip_invalid, settings, &settings.model.needs()))?
                .split
        } else {
            let data = self
                .inputs
                .data
                .as_ref()
                .context("two files need the dataset's labels; add --data")?;
            Split::read(data, &self.split)?
        };
        let [a, b] = sides.map(|(path, runs)| match &source {
            Some(source) if !runs.is_empty() => {
                hits_of_runs::<B::InnerBackend>(&runs, source, &split, device)
            }
            _ => Ok(hits(0, &judge_file(path, &split)?)),
        });
        let ([a, b], clusters) = ([a?, b?], Clusters::by_image(&split));

        let (mut rows, mut json, mut last) = (Vec::new(), json!({}), None);
        let tasks = if split.has_rationales() { 3 } else { 1 };
        for (task, (key, heading)) in ACCURACIES.into_iter().enumerate().take(tasks) {
            let [of_a, of_b] = [&a, &b]
                .map(|side| mean(side[task].values().flatten().copied()).unwrap_or_default());
            let difference = Difference::between(&b[task], &a[task], Some(&clusters))
                .expect("each side has a run");
            let [shown_a, shown_b] = [of_a, of_b].map(|share| format!("{:.1} %", 100.0 * share));
            let p = difference.p.map_or("–".into(), wording::p_value);
            rows.push(vec![
                heading.into(),
                shown_a,
                shown_b,
                wording::points(difference.mean),
                wording::ends(&difference),
                p,
            ]);
            json[key] = json!({"a": of_a, "b": of_b, "difference": difference.mean, "interval": difference.interval, "p": difference.p});
            last = Some((heading, difference));
        }
        let (heading, difference) = last.expect("there is a task");
        let (questions, seeds) = (split.records().len(), [a[0].len(), b[0].len()]);
        let scope = format!(
            "{questions} questions about {} images of the {} split",
            clusters.count(),
            self.split
        );
        let text = format!(
            "A: {}\nB: {}\n\n{}\n\n{}",
            self.a.display(),
            self.b.display(),
            table(vec!["", "A", "B", "B − A", "95 % interval", "p"], rows),
            wording::verdict(["A", "B"], seeds, heading, &difference, &scope)
        );
        for (key, value) in [
            ("questions", json!(questions)),
            ("images", json!(clusters.count())),
            ("seeds", json!(seeds)),
            ("basis", json!(difference.basis)),
        ] {
            json[key] = value;
        }
        Ok(Output::new(text, json))
    }
}

/// None for a file.
fn runs_in(path: &Path) -> Result<Vec<Run>> {
    ensure!(path.exists(), "{} does not exist; name a run or a leaderboard file", path.display());
    if !path.is_dir() {
        return Ok(Vec::new());
    }
    let entries = path.read_dir().with_context(|| path.display().to_string())?;
    let mut folders: Vec<_> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|run| run.join(CONFIG).exists())
        .collect();
    folders.sort();
    if folders.is_empty() || path.join(CONFIG).exists() {
        folders = vec![path.into()];
    }
    let runs = folders.iter().map(Run::open).collect::<Result<Vec<_>>>()?;
    for (index, run) in runs.iter().enumerate() {
        run.check_has_best()?;
        for earlier in &runs[..index] {
            let differences = run.settings().differences(earlier.settings())?;
            ensure!(
                matches!(&differences[..], [(key, ..)] if key == "train.seed")
                    && run.inputs.check_same(&earlier.inputs).is_ok(),
                "{} and {} must differ in their seed, and in nothing else; name one of them",
                earlier.folder().display(),
                run.folder().display()
            );
        }
    }
    Ok(runs)
}

fn hits_of_runs<B: Backend>(
    runs: &[Run],
    source: &Source,
    split: &Split,
    device: &B::Device,
) -> Result<Hits> {
    let mut all = Hits::default();
    for run in runs {
        let evaluation = run.judge_on::<B>(source, split, device)?;
        for (all, own) in all.iter_mut().zip(hits(run.settings().train.seed, &evaluation)) {
            all.extend(own);
        }
    }
    Ok(all)
}

fn hits(seed: u64, evaluation: &Evaluation) -> Hits {
    let of_task = |task: usize| {
        evaluation.questions.iter().map(|question| f64::from(question.outcomes()[task])).collect()
    };
    [0, 1, 2].map(|task| BTreeMap::from([(seed, of_task(task))]))
}
