//! Results, as tables for people and as JSON for programs.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use comfy_table::{CellAlignment, Table};
use serde_json::{Value, json};

use crate::evaluation::reasoning::{Estimate, Faithfulness, MeanDrops, Reasoning};
use crate::scores::{ACCURACIES, present};
use crate::{CheckReport, ExplanationScores, Images, PairedDrop, Reliance, Scores};

pub struct Output {
    pub text: String,
    pub json: Value,
    /// Why the command fails although it has a result.
    pub failure: Option<String>,
    /// Whether the text is our own script, whose tabs must stay.
    pub is_script: bool,
}

impl Output {
    pub fn new(text: String, json: Value) -> Self {
        Self { text, json, failure: None, is_script: false }
    }

    pub fn scores(split: &str, scores: &Scores) -> Self {
        Self::new(score_table(&[(split, scores)]), json!(scores))
    }

    pub fn with_groups(mut self, field: &str, groups: &[(String, Scores)]) -> Self {
        let tasks = if groups.iter().all(|group| group.1.qa_r.is_nan()) { 1 } else { 3 };
        let rows = groups.iter().map(|(name, scores)| {
            let cells = (0..tasks).map(|task| accuracy(scores, task).unwrap_or("–".into()));
            [name.clone(), scores.questions.to_string()].into_iter().chain(cells).collect()
        });
        let header = [field, "questions"].into_iter().chain(ACCURACIES.map(|names| names.1));
        self.text += &format!("\n\n{}", table(header.take(2 + tasks).collect(), rows));
        self.json["by"] = groups.iter().map(|(name, scores)| (name, json!(scores))).collect();
        self
    }

    pub fn with_reasoning(mut self, reasoning: &Reasoning) -> Self {
        if let Some(Faithfulness { most_attended, random, .. }) = &reasoning.faithfulness {
            let row = |name: &str, MeanDrops { q_a, qa_r, q_ar, answer, rationale }: &MeanDrops| {
                let accuracies =
                    [*q_a, *qa_r, *q_ar].map(|drop| Some(format!("{:.1}", 100.0 * present(drop)?)));
                let cells = [Some(name.into()), answer.map(estimate), rationale.map(estimate)];
                [&cells[..], &accuracies].concat()
            };
            let rows =
                [row("the most attended object", most_attended), row("a random object", random)];
            let header = [
                "points lost without",
                "answer's probability",
                "rationale's",
                "Q→A",
                "QA→R",
                "Q→AR",
            ];
            let header = header
                .into_iter()
                .zip(&rows[0])
                .filter(|own| own.1.is_some())
                .map(|own| own.0)
                .collect();
            self.text += &format!(
                "\n\n{}",
                table(header, rows.map(|row| row.into_iter().flatten().collect()))
            );
        }
        let measures = [
            ("faithfulness", reasoning.faithfulness.as_ref().and_then(|own| own.gap)),
            ("consistency", reasoning.consistency),
            ("the rationale follows the answer", reasoning.follows),
        ];
        let row = |(name, own): (&str, Option<Estimate>)| {
            Some(vec![name.into(), estimate(own?), own?.questions.to_string()])
        };
        self.text += &format!(
            "\n\n{}",
            table(
                vec!["", "× 100 [95 % interval]", "questions"],
                measures.into_iter().filter_map(row)
            )
        );
        for (key, value) in json!(reasoning).as_object().into_iter().flatten() {
            self.json[key] = value.clone();
        }
        self
    }

    pub fn with_reliance(mut self, reliance: &Reliance) -> Self {
        let Reliance { images, scores, q_a, qa_r, q_ar } = reliance;
        let tasks = [
            ("Q→A", scores.q_a, Some(*q_a)),
            ("QA→R", scores.qa_r, *qa_r),
            ("Q→AR", scores.q_ar, *q_ar),
        ];
        let rows = tasks.into_iter().filter_map(|(name, share, loss)| {
            let PairedDrop { drop, interval } = loss?;
            let interval = interval.map_or("–".into(), |ends| {
                format!("{:.1} to {:.1}", 100.0 * ends[0], 100.0 * ends[1])
            });
            Some(vec![
                name.into(),
                format!("{:.1} %", 100.0 * share),
                format!("{:.1}", 100.0 * drop),
                interval,
            ])
        });
        let shown = if *images == Images::Swapped { "swapped images" } else { "blank images" };
        self.text +=
            &format!("\n\n{}", table(vec!["", shown, "points lost", "95 % interval"], rows));
        if scores.explanations.is_some() {
            let row = |(metric, (_, name)): (usize, (&str, &str))| {
                [name.into()].into_iter().chain(explanation_score(scores, metric)).collect()
            };
            let rows = ExplanationScores::NAMES.into_iter().enumerate().map(row);
            self.text += &format!("\n\n{}", table(vec!["", shown], rows));
        }
        self.json["images"] = json!(reliance);
        self
    }

    pub fn check(report: &CheckReport) -> Self {
        let counts = (report.splits.iter()).map(|(name, split)| {
            [
                name.clone(),
                split.questions.to_string(),
                split.labelled.to_string(),
                split.images.to_string(),
            ]
            .to_vec()
        });
        let mut lines = vec![table(vec!["split", "questions", "labelled", "images"], counts)];
        for (name, split) in &report.splits {
            if let Some(shared @ 1..) = split.images_in_train {
                lines.push(format!("images of {name} that are also in train: {shared}"));
            }
        }
        for (name, split) in &report.splits {
            lines.extend(split.made_rationales.as_ref().map(|made| {
                format!(
                    "{name}: rationales are made from explanations for {} of {} questions; word overlap picks the right one for {}",
                    made.questions, split.questions, percent(made.word_overlap)
                )
            }));
        }
        lines.extend(report.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.extend(report.problems.iter().map(ToString::to_string));
        let failure = match &report.problems[..] {
            [] => None,
            [only] => Some(only.to_string()),
            [first, ..] => Some(format!("{} problems; the first: {first}", report.problems.len())),
        };
        if failure.is_none() {
            lines.push("no problems".into());
        }
        Self { failure, ..Self::new(lines.join("\n"), json!(report)) }
    }
}

pub fn check_free(path: &Path, overwrite: bool) -> Result<()> {
    ensure!(
        overwrite || !path.exists(),
        "{} exists; add --overwrite to replace it",
        path.display()
    );
    Ok(())
}

/// Refuses a name that promises another format than one of `extensions`.
pub fn check_name(path: &Path, extensions: &[&str]) -> Result<()> {
    const FORMATS: &str = "avif bmp csv gif gz heic htm html jpeg jpg json jsonl md ods parquet pdf png \
        safetensors svg tex tif tiff toml tsv webp xls xlsx xml zip";
    let found = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    ensure!(
        extensions.contains(&&*found) || !FORMATS.split(' ').any(|format| format == found),
        "{} cannot be written as .{found}; end its name in .{}",
        path.display(),
        extensions.join(" or .")
    );
    Ok(())
}

/// `stem`, numbered if that is taken.
pub fn unused_path(stem: &str, extension: &str) -> PathBuf {
    let stems =
        [stem.to_string()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
    let mut paths = stems.map(|stem| PathBuf::from(stem + extension));
    paths.find(|path| !path.exists()).expect("the numbers never run out")
}

/// One of the [`ACCURACIES`], with its interval.
fn accuracy(scores: &Scores, task: usize) -> Option<String> {
    let share = present([scores.q_a, scores.qa_r, scores.q_ar][task])?;
    let interval = scores.intervals.get(ACCURACIES[task].0);
    let interval =
        interval.map(|[low, high]| format!(" [{:.1}, {:.1}]", 100.0 * low, 100.0 * high));
    Some(percent(share) + &interval.unwrap_or_default())
}

/// Times 100, as papers give it, and with its interval.
fn explanation_score(scores: &Scores, metric: usize) -> Option<String> {
    let scores = scores.explanations.as_ref()?;
    let interval = scores.intervals.get(ExplanationScores::NAMES[metric].0).copied();
    Some(estimate(Estimate {
        mean: scores.values()[metric],
        interval,
        questions: scores.questions,
    }))
}

/// Times 100.
fn estimate(Estimate { mean, interval, .. }: Estimate) -> String {
    let interval =
        interval.map(|[low, high]| format!(" [{:.1}, {:.1}]", 100.0 * low, 100.0 * high));
    format!("{:.1}{}", 100.0 * mean, interval.unwrap_or_default())
}

/// Each accuracy in turn.
fn baseline(scores: &Scores, name: &str) -> Option<String> {
    let shares = scores.baselines.get(name)?.shares().map(|share| format!("{:.1}", 100.0 * share));
    Some(Vec::from_iter(shares).join(" / ") + " %")
}

fn percent(share: f64) -> String {
    format!("{:.1} %", 100.0 * share)
}

/// One column per entry, and one row per score that they have.
pub fn score_table(columns: &[(&str, &Scores)]) -> String {
    type Cell = fn(&Scores) -> Option<String>;
    let rows: [(&str, Cell); 18] = [
        ("questions", |s| Some(s.questions.to_string())),
        ("Q→A [95 % interval]", |s| accuracy(s, 0)),
        ("QA→R", |s| accuracy(s, 1)),
        ("Q→AR", |s| accuracy(s, 2)),
        ("chance", |s| baseline(s, "chance")),
        ("majority", |s| baseline(s, "majority")),
        ("ties", |s| Some(s.ties.to_string())),
        ("agreement", |s| s.agreement.map(percent)),
        ("agreement with wrong choices", |s| s.agreement_wrong.map(percent)),
        ("agreement with another question", |s| s.agreement_other.map(percent)),
        ("agreement on a wrong object", |s| s.wrong_object.map(percent)),
        ("evidence is the top object", |s| s.evidence.map(percent)),
        ("attention on the whole image", |s| s.whole_image.map(percent)),
        ("entropy of attention, nats", |s| s.entropy.map(|nats| format!("{nats:.2}"))),
        ("explanations of right answers", |s| Some(s.explanations.as_ref()?.questions.to_string())),
        ("BLEU-4", |s| explanation_score(s, 0)),
        ("ROUGE-L", |s| explanation_score(s, 1)),
        ("CIDEr", |s| explanation_score(s, 2)),
    ];
    let rows = rows.into_iter().filter_map(|(name, cell)| {
        [Some(name.into())].into_iter().chain(columns.iter().map(|column| cell(column.1))).collect()
    });
    table([""].into_iter().chain(columns.iter().map(|column| column.0)).collect(), rows)
}

pub fn table(header: Vec<&str>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}
