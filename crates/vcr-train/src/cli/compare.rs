//! `compare`: the difference between two runs, sets of seeds or leaderboard files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use clap::Args;
use serde_json::json;

use super::arguments::DataOptions;
use super::output::{Output, table};
use super::score::{read_split, split_answered_by};
use crate::backend::Job;
use crate::evaluation::{Subject, judge_file};
use crate::report::wording;
use crate::run::CONFIG;
use crate::scores::{ACCURACIES, mean, present};
use crate::settings::preset_names;
use crate::statistics::{Clusters, Difference, Outcomes};
use crate::{Baseline, Evaluation, Run};

#[derive(Args)]
pub struct Compare {
    /// The baseline: a run, a folder with a run per seed, a zero-shot preset, or any tool's leaderboard file
    a: PathBuf,
    /// What is compared with it
    b: PathBuf,
    #[command(flatten)]
    inputs: DataOptions,
    /// A split with labels [default: the one whose questions a file answers, else val]
    #[arg(long)]
    split: Option<String>,
}

#[derive(Default)]
struct Side {
    /// How much Q→A, QA→R and Q→AR count each question, for each seed.
    hits: [Outcomes; 3],
    has_rationales: bool,
    ties: usize,
    baselines: BTreeMap<String, Baseline>,
}

impl Side {
    fn with(mut self, seed: u64, evaluation: &Evaluation) -> Self {
        for (task, hits) in self.hits.iter_mut().enumerate() {
            hits.insert(
                seed,
                evaluation.questions.iter().map(|question| question.outcomes()[task]).collect(),
            );
        }
        Self {
            has_rationales: evaluation.has_rationales(),
            ties: self.ties + evaluation.scores.ties,
            baselines: evaluation.scores.baselines.clone(),
            ..self
        }
    }
}

impl Job for Compare {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let sides = [(&self.a, runs_in(&self.a)?), (&self.b, runs_in(&self.b)?)];
        let first = sides.iter().flat_map(|side| &side.1).next();
        let run = sides.iter().flat_map(|side| &side.1).find_map(Subject::run);
        ensure!(
            first.is_some() || self.inputs.data.is_some(),
            "two files need the dataset's labels; add --data"
        );
        let mut source = self.inputs.source(run, self.split.as_deref().unwrap_or("val"))?;
        if let Some((file, _)) = sides.iter().find(|side| side.1.is_empty() && self.split.is_none())
        {
            source.split =
                split_answered_by(file, &source.dataset().folder()?, source.skip_invalid)?;
        }
        let split = match first {
            Some(subject) => subject.read_split::<B::InnerBackend>(&source, true, device)?,
            None => read_split(&source.folder()?, &source.split, source.skip_invalid)?,
        };
        let [a, b] = sides.map(|(path, subjects)| {
            if subjects.is_empty() {
                return Ok(Side::default().with(0, &judge_file(path, &split)?));
            }
            subjects.iter().try_fold(Side::default(), |side, subject| {
                let evaluation = subject.judge_on::<B::InnerBackend>(&source, &split, device)?;
                anyhow::Ok(side.with(subject.settings().train.seed, &evaluation))
            })
        });
        let ([a, b], clusters) = ([a?, b?], Clusters::by_image(&split));

        let (mut rows, mut json, mut last) = (Vec::new(), json!({}), None);
        let tasks = if a.has_rationales && b.has_rationales { 3 } else { 1 };
        let baselines = a.baselines;
        let (ties, [a, b]) = ([a.ties, b.ties], [a.hits, b.hits]);
        for (task, (key, heading)) in ACCURACIES.into_iter().enumerate().take(tasks) {
            let [of_a, of_b] = [&a, &b].map(|side| {
                mean(side[task].values().flatten().copied().filter_map(present)).unwrap_or_default()
            });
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
        for (name, baseline) in &baselines {
            let shares = Vec::from_iter(
                baseline.shares().take(tasks).map(|share| format!("{:.1}", 100.0 * share)),
            );
            let mut row = vec![name.clone(), shares.join(" / ") + " %"];
            row.resize(rows[0].len(), String::new());
            rows.push(row);
        }
        json["baselines"] = json!(baselines);
        let (heading, difference) = last.expect("there is a task");
        let (questions, seeds) = (split.records().len(), [a[0].len(), b[0].len()]);
        let scope = format!(
            "{questions} questions about {} images of the {} split",
            clusters.count(),
            source.split
        );
        let text = format!(
            "A: {}\nB: {}\n\n{}\n\n{}{}",
            self.a.display(),
            self.b.display(),
            table(vec!["", "A", "B", "B − A", "95 % interval", "p"], rows),
            wording::verdict(["A", "B"], seeds, heading, &difference, &scope),
            crate::scores::note_on_ties(ties.iter().sum())
        );
        for (key, value) in [
            ("questions", json!(questions)),
            ("images", json!(clusters.count())),
            ("seeds", json!(seeds)),
            ("ties", json!(ties)),
            ("basis", json!(difference.basis)),
        ] {
            json[key] = value;
        }
        Ok(Output::new(text, json))
    }
}

/// None for a file.
fn runs_in(path: &Path) -> Result<Vec<Subject>> {
    if !path.exists() {
        ensure!(
            preset_names().iter().any(|preset| path == *preset),
            "{} does not exist; name a run, a zero-shot preset or a leaderboard file",
            path.display()
        );
        return Ok(vec![Subject::find(path)?]);
    }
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
    Ok(runs.into_iter().map(Subject::from).collect())
}
