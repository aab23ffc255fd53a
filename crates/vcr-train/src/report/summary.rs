//! The numbers of a table's rows, for programs: as JSON and as CSV.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use vcr_data::files::spreadsheet_text;

use super::{Comparison, Trial};
use crate::evaluation::reasoning::QuestionReasoning;
use crate::scores::present;
use crate::statistics::{Clusters, Difference, Spread};

/// A run has stalled if it ends this far below the best of its table.
const STALLED: f64 = 0.2;

/// A score's key, its heading, and how to read it.
pub type Measure = (&'static str, &'static str, fn(&Trial) -> Option<f64>);

/// The first three are the accuracies, in the order of a trial's `hits`.
pub const MEASURES: [Measure; 17] = [
    ("q_a", "Q→A", |run| Some(run.scores.q_a)),
    ("qa_r", "QA→R", |run| present(run.scores.qa_r)),
    ("q_ar", "Q→AR", |run| present(run.scores.q_ar)),
    ("agreement", "agreement", |run| run.scores.agreement),
    ("agreement_wrong", "with wrong choices", |run| run.scores.agreement_wrong),
    ("evidence", "evidence", |run| run.scores.evidence),
    ("whole_image", "whole image", |run| run.scores.whole_image),
    ("entropy", "entropy", |run| run.scores.entropy),
    ("agreement_other", "with another question", |run| run.scores.agreement_other),
    ("wrong_object", "wrong object", |run| run.scores.wrong_object),
    ("faithfulness", "faithfulness", |run| run.mean_of(QuestionReasoning::faithfulness)),
    ("consistency", "consistency", |run| run.mean_of(|own| own.consistency)),
    ("follows", "follows", |run| run.mean_of(|own| own.follows)),
    ("faithfulness_q_a", "faithfulness in Q→A", |run| {
        run.mean_of(QuestionReasoning::faithfulness_q_a)
    }),
    ("bleu_4", "BLEU-4", |run| Some(run.scores.explanations.as_ref()?.bleu_4)),
    ("rouge_l", "ROUGE-L", |run| Some(run.scores.explanations.as_ref()?.rouge_l)),
    ("cider", "CIDEr", |run| Some(run.scores.explanations.as_ref()?.cider)),
];

/// The measures of reasoning that get a difference from the baseline, as the accuracies do.
const COMPARED: [(&str, ReadQuestion); 3] = [
    ("faithfulness", QuestionReasoning::faithfulness),
    ("consistency", |own| own.consistency),
    ("follows", |own| own.follows),
];

type ReadQuestion = fn(&QuestionReasoning) -> Option<f64>;

#[derive(Serialize)]
pub struct Summary {
    pub table: String,
    pub variant: String,
    pub seeds: usize,
    pub stalled: usize,
    pub scores: BTreeMap<&'static str, Spread>,
    /// From the baseline.
    pub differences: BTreeMap<&'static str, Difference>,
}

impl Summary {
    pub fn new(table: &Comparison, row: usize, clusters: Option<&Clusters>) -> Self {
        let ((name, trials), baseline) = (&table.rows[row], table.baselines[row]);
        let spread = |(key, _, read): &Measure| {
            Some((*key, Spread::of(trials.runs.iter().filter_map(read))?))
        };
        let difference = |task: usize| {
            let theirs = table.rows[baseline].1.outcomes(task);
            Some((
                MEASURES[task].0,
                Difference::between(&trials.outcomes(task), &theirs, clusters)?,
            ))
        };
        let of_reasoning = |(key, read): (&'static str, ReadQuestion)| {
            Some((
                key,
                Difference::between(
                    &trials.measured(read),
                    &table.rows[baseline].1.measured(read),
                    clusters,
                )?,
            ))
        };
        let best = table.runs().map(|run| run.scores.headline()).fold(0.0, f64::max);
        Self {
            table: table.title.clone(),
            variant: name.clone(),
            seeds: trials.runs.len(),
            stalled: trials
                .runs
                .iter()
                .filter(|run| run.scores.headline() < best - STALLED)
                .count(),
            scores: MEASURES.iter().filter_map(spread).collect(),
            differences: (0..table.accuracies())
                .filter_map(difference)
                .chain(COMPARED.into_iter().filter_map(of_reasoning))
                .filter(|_| row != baseline)
                .collect(),
        }
    }
}

/// One row per variant.
pub fn results_csv(comparisons: &[Comparison], about: &str) -> Result<Vec<u8>> {
    csv(
        comparisons,
        about,
        comparisons.iter().flat_map(|table| &table.summaries).map(|summary| {
            let mut cells = names(&summary.table, &summary.variant);
            cells.push(("seeds".into(), summary.seeds.to_string()));
            for (index, (key, ..)) in MEASURES.iter().enumerate() {
                let (spread, difference) = (summary.scores.get(key), summary.differences.get(key));
                let interval = difference.and_then(|difference| difference.interval);
                let columns = [
                    ("", spread.map(|spread| spread.mean)),
                    ("_sd", spread.and_then(|spread| spread.sd)),
                    ("_difference", difference.map(|difference| difference.mean)),
                    ("_difference_low", interval.map(|interval| interval[0])),
                    ("_difference_high", interval.map(|interval| interval[1])),
                ];
                let columns = &columns
                    [..if index < 3 || COMPARED.iter().any(|own| own.0 == *key) { 5 } else { 2 }];
                cells.extend(
                    columns
                        .iter()
                        .map(|(suffix, value)| (format!("{key}{suffix}"), number(*value))),
                );
            }
            cells.push(("stalled".into(), summary.stalled.to_string()));
            for (key, ..) in &MEASURES[..3] {
                let p = summary.differences.get(key).and_then(|difference| difference.p);
                cells.push((format!("{key}_p"), number(p)));
            }
            let basis = summary
                .differences
                .values()
                .next()
                .map(|difference| serde_json::json!(difference.basis));
            cells.push((
                "basis".into(),
                basis.as_ref().and_then(|basis| basis.as_str()).unwrap_or_default().into(),
            ));
            cells
        }),
    )
}

/// One row per variant and seed.
pub fn runs_csv(comparisons: &[Comparison], about: &str) -> Result<Vec<u8>> {
    let variants =
        comparisons.iter().flat_map(|table| table.rows.iter().map(move |row| (&table.title, row)));
    csv(
        comparisons,
        about,
        variants.flat_map(|(table, (variant, trials))| {
            trials.runs.iter().map(|run| {
                let mut cells = names(table, variant);
                cells.push(("seed".into(), run.seed.to_string()));
                cells.extend(MEASURES.map(|(key, _, read)| (key.into(), number(read(run)))));
                let folders =
                    Vec::from_iter(run.folders.iter().map(|folder| super::shown_path(folder)));
                cells.push(("folder".into(), spreadsheet_text(&folders.join(" "))));
                cells
            })
        }),
    )
}

fn names(table: &str, variant: &str) -> Vec<(String, String)> {
    vec![("table".into(), spreadsheet_text(table)), ("variant".into(), spreadsheet_text(variant))]
}

fn number(value: Option<f64>) -> String {
    value.map_or_else(String::new, |value| format!("{value:.6}"))
}

/// Each row names its columns. Those of a score that no table has are left out.
fn csv(
    comparisons: &[Comparison],
    about: &str,
    rows: impl Iterator<Item = Vec<(String, String)>>,
) -> Result<Vec<u8>> {
    let is_absent = |column: &str| {
        let keys = MEASURES.iter().map(|measure| measure.0).filter(|key| column.starts_with(key));
        let mut summaries = comparisons.iter().flat_map(|table| &table.summaries);
        keys.max_by_key(|key| key.len())
            .is_some_and(|key| !summaries.any(|row| row.scores.contains_key(key)))
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, mut cells) in rows.enumerate() {
        cells.retain(|cell| !is_absent(&cell.0));
        cells.push(("scored_on".into(), spreadsheet_text(about)));
        if index == 0 {
            writer.write_record(cells.iter().map(|cell| &cell.0))?;
        }
        writer.write_record(cells.iter().map(|cell| &cell.1))?;
    }
    Ok(writer.into_inner()?)
}
