//! The numbers of a table's rows, for programs: as JSON and as CSV.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use vcr_data::files::spreadsheet_text;

use super::statistics::{Difference, Spread};
use super::{Comparison, Trials};
use crate::Scores;
use crate::evaluation::present;

/// A score's key, its heading, and how to read it.
pub type Measure = (&'static str, &'static str, fn(&Scores) -> Option<f64>);

/// The first three are the accuracies, in the order of a trial's `hits`.
pub const MEASURES: [Measure; 8] = [
    ("q_a", "Q→A", |s| Some(s.q_a)),
    ("qa_r", "QA→R", |s| present(s.qa_r)),
    ("q_ar", "Q→AR", |s| present(s.q_ar)),
    ("agreement", "agreement", |s| s.agreement),
    ("agreement_wrong", "with wrong choices", |s| s.agreement_wrong),
    ("evidence", "evidence", |s| s.evidence),
    ("whole_image", "whole image", |s| s.whole_image),
    ("entropy", "entropy", |s| s.entropy),
];

#[derive(Serialize)]
pub struct Summary<'a> {
    pub table: &'a str,
    pub variant: &'a str,
    pub seeds: usize,
    pub scores: BTreeMap<&'static str, Spread>,
    /// From the baseline, over the seeds that both have.
    pub differences: BTreeMap<&'static str, Difference>,
}

impl Comparison {
    pub fn summaries(&self) -> impl Iterator<Item = Summary<'_>> {
        self.rows.iter().enumerate().map(|(row, (name, trials))| {
            let spread = |(key, _, read): &Measure| {
                Some((*key, Spread::of(trials.runs.iter().filter_map(|run| read(&run.scores)))?))
            };
            let difference = |task: usize| {
                Some((
                    MEASURES[task].0,
                    Difference::paired(&gains(trials, &self.rows[self.baselines[row]].1, task))?,
                ))
            };
            Summary {
                table: &self.title,
                variant: name,
                seeds: trials.runs.len(),
                scores: MEASURES.iter().filter_map(spread).collect(),
                differences: (0..self.accuracies())
                    .filter(|_| row != self.baselines[row])
                    .filter_map(difference)
                    .collect(),
            }
        })
    }
}

fn gains(trials: &Trials, baseline: &Trials, task: usize) -> Vec<Vec<f64>> {
    let pairs = trials
        .runs
        .iter()
        .filter_map(|run| Some(run.hits.iter().zip(&baseline.with_seed(run.seed)?.hits)));
    pairs
        .map(|hits| {
            hits.map(|(ours, theirs)| f64::from(ours[task]) - f64::from(theirs[task])).collect()
        })
        .collect()
}

/// One row per variant.
pub fn results_csv(comparisons: &[Comparison]) -> Result<Vec<u8>> {
    csv(comparisons.iter().flat_map(Comparison::summaries).map(|summary| {
        let mut cells = names(summary.table, summary.variant);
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
            let columns = &columns[..if index < 3 { 5 } else { 2 }];
            cells.extend(
                columns.iter().map(|(suffix, value)| (format!("{key}{suffix}"), number(*value))),
            );
        }
        cells
    }))
}

/// One row per variant and seed.
pub fn runs_csv(comparisons: &[Comparison]) -> Result<Vec<u8>> {
    let variants =
        comparisons.iter().flat_map(|table| table.rows.iter().map(move |row| (&table.title, row)));
    csv(variants.flat_map(|(table, (variant, trials))| {
        trials.runs.iter().map(|run| {
            let mut cells = names(table, variant);
            cells.push(("seed".into(), run.seed.to_string()));
            cells.extend(MEASURES.map(|(key, _, read)| (key.into(), number(read(&run.scores)))));
            cells.push(("folder".into(), spreadsheet_text(&run.folder.to_string_lossy())));
            cells
        })
    }))
}

fn names(table: &str, variant: &str) -> Vec<(String, String)> {
    vec![("table".into(), spreadsheet_text(table)), ("variant".into(), spreadsheet_text(variant))]
}

fn number(value: Option<f64>) -> String {
    value.map_or_else(String::new, |value| format!("{value:.6}"))
}

/// Each row names its columns.
fn csv(rows: impl Iterator<Item = Vec<(String, String)>>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, cells) in rows.enumerate() {
        if index == 0 {
            writer.write_record(cells.iter().map(|cell| &cell.0))?;
        }
        writer.write_record(cells.iter().map(|cell| &cell.1))?;
    }
    Ok(writer.into_inner()?)
}
