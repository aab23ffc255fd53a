//! Tables for people: in the terminal, Markdown, LaTeX and HTML.

use std::collections::BTreeSet;

use anyhow::Result;
use maud::{Markup, html};
use vcr_data::files::printable;

use super::summary::MEASURES;
use super::wording::points;
use super::{Comparison, Trials};
use crate::Settings;
use crate::scores::ACCURACIES;
use crate::settings::{FIT, plain, without_folders};
use crate::statistics::{Basis, Difference, Spread};

/// Cells of plain text. The first row is the header, and the first column holds names.
pub struct Grid(pub Vec<Vec<String>>);

impl Grid {
    /// Each variant's mean ± standard deviation of some [`MEASURES`], and its difference from the
    /// baseline in others. Columns that no row fills are left out.
    pub fn new(comparison: &Comparison, measures: &[&str], differences: &[&str]) -> Self {
        let summaries = &comparison.summaries;
        let mut columns = vec![
            (
                "variant".to_string(),
                summaries.iter().map(|row| Some(row.variant.to_string())).collect::<Vec<_>>(),
            ),
            ("seeds".into(), summaries.iter().map(|row| Some(row.seeds.to_string())).collect()),
        ];
        for (key, heading, _) in MEASURES {
            if measures.contains(&key) {
                let cells = summaries.iter().map(|row| Some(spread(key, row.scores.get(key)?)));
                columns.push((heading.into(), cells.collect()));
            }
            if differences.contains(&key) {
                let cells = summaries.iter().map(|row| Some(difference(row.differences.get(key)?)));
                columns.push((format!("Δ {heading} [95 %]"), cells.collect()));
            }
        }
        if measures.contains(&"stalled") && summaries.iter().any(|row| row.seeds > 1) {
            let cells =
                summaries.iter().map(|row| Some(format!("{} of {}", row.stalled, row.seeds)));
            columns.push(("stalled".into(), cells.collect()));
        }
        columns.retain(|(_, cells)| cells.iter().any(Option::is_some));
        let row = |row: usize| {
            columns.iter().map(|column| column.1[row].clone().unwrap_or("–".into())).collect()
        };
        let header = columns.iter().map(|column| column.0.clone()).collect();
        Self([header].into_iter().chain((0..summaries.len()).map(row)).collect())
    }

    /// The table of a paper.
    pub fn main(comparison: &Comparison) -> Self {
        let mut grid = Self::new(
            comparison,
            &[
                "q_a",
                "qa_r",
                "q_ar",
                "agreement",
                "agreement_wrong",
                "evidence",
                "faithfulness",
                "consistency",
                "follows",
                "cider",
                "stalled",
            ],
            &[MEASURES[comparison.accuracies() - 1].0],
        );
        for (name, shares) in comparison.without_a_model() {
            let shares = shares.iter().map(|share| format!("{:.1}", 100.0 * share));
            let mut row = Vec::from_iter([name.into(), "–".into()].into_iter().chain(shares));
            row.resize(grid.0[0].len(), "–".into());
            grid.0.push(row);
        }
        grid
    }

    /// What that leaves out.
    pub fn details(comparison: &Comparison) -> Self {
        let measures = [
            "whole_image",
            "entropy",
            "agreement_other",
            "wrong_object",
            "faithfulness_q_a",
            "bleu_4",
            "rouge_l",
        ];
        Self::new(comparison, &measures, &["q_a", "qa_r", "faithfulness", "consistency", "follows"])
    }

    /// What each row was trained with, and which of its checkpoints is scored.
    pub fn setup(comparison: &Comparison) -> Result<Self> {
        let mut rows = vec![
            ["variant", "preset", "changed settings", "scored epoch"].map(String::from).to_vec(),
        ];
        for (name, trials) in &comparison.rows {
            let preset = printable(&trials.settings[0].preset);
            rows.push(vec![
                name.clone(),
                preset,
                changed_settings(&trials.settings)?,
                scored_epochs(trials),
            ]);
        }
        Ok(Self(rows))
    }

    /// `types` holds each type's name and its number of questions.
    pub fn by_type(comparison: &Comparison, types: &[(String, usize)]) -> Self {
        let tasks = comparison.accuracies();
        let corner = ACCURACIES.map(|names| names.1)[..tasks].join(" / ");
        let headings = types.iter().map(|(name, count)| format!("{name} ({count})"));
        let rows = comparison.rows.iter().map(|(name, trials)| {
            let cell = |(kind, _): &(String, usize)| {
                let shares = (0..tasks).map(|task| trials.accuracy_on(kind, task));
                let shares = shares.map(|share| {
                    share.map_or("–".into(), |share| format!("{:.1}", 100.0 * share))
                });
                Vec::from_iter(shares).join(" / ")
            };
            [name.clone()].into_iter().chain(types.iter().map(cell)).collect()
        });
        Self([[corner].into_iter().chain(headings).collect()].into_iter().chain(rows).collect())
    }

    /// `about` fills a last column.
    pub fn csv(&self, about: &str) -> Result<Vec<u8>> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for (row, last) in
            self.0.iter().zip(["scored_on"].into_iter().chain(std::iter::repeat(about)))
        {
            writer.write_record(
                row.iter().map(String::as_str).chain([last]).map(vcr_data::files::spreadsheet_text),
            )?;
        }
        Ok(writer.into_inner()?)
    }

    pub fn terminal(&self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_preset(comfy_table::presets::NOTHING).add_rows(&self.0);
        (table.column_iter_mut().skip(1))
            .for_each(|column| column.set_cell_alignment(comfy_table::CellAlignment::Right));
        table.trim_fmt()
    }

    pub fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            format!(
                "| {} |\n",
                Vec::from_iter(row.iter().map(|cell| markdown_cell(cell))).join(" | ")
            )
        };
        let rule = format!("|---|{}\n", "--:|".repeat(self.0[0].len() - 1));
        [line(&self.0[0]), rule].into_iter().chain(self.0[1..].iter().map(line)).collect()
    }

    /// It shrinks if it is wider than the page.
    pub fn latex(&self, caption: &str) -> String {
        let line = |row: &Vec<String>| {
            let cells: Vec<_> = row.iter().map(|cell| latex_text(cell)).collect();
            format!("{} \\\\\n", cells.join(" & "))
        };
        format!(
            "% Needs \\usepackage{{booktabs,graphicx}}.\n\\begin{{table*}}\n\\centering\\small\\setlength{{\\tabcolsep}}{{3pt}}\n\\caption{{{}}}\n\\resizebox{{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}}{{!}}{{%\n\\begin{{tabular}}{{l{}}}\n\\toprule\n{}\\midrule\n{}\\bottomrule\n\\end{{tabular}}}}\n\\end{{table*}}\n",
            latex_text(caption),
            "r".repeat(self.0[0].len() - 1),
            line(&self.0[0]),
            self.0[1..].iter().map(line).collect::<String>()
        )
    }

    pub fn html(&self) -> Markup {
        html! {
            .scrolls tabindex="0" { table {
                thead { tr { @for cell in &self.0[0] { th scope="col" { (cell) } } } }
                tbody { @for row in &self.0[1..] {
                    tr {
                        th scope="row" { (row[0]) }
                        @for cell in &row[1..] { td .gain[cell.contains('↑')] .loss[cell.contains('↓')] { (cell) } }
                    }
                } }
            } }
        }
    }
}

fn spread(key: &str, Spread { mean, sd }: &Spread) -> String {
    let number = |value: f64| {
        if key == "entropy" { format!("{value:.2}") } else { format!("{:.1}", 100.0 * value) }
    };
    sd.map_or(number(*mean), |sd| format!("{} ± {}", number(*mean), number(sd)))
}

fn difference(difference: &Difference) -> String {
    let mut text = points(difference.mean);
    let Some([low, high]) = difference.interval else { return text + " (no interval)" };
    text += &format!(" [{}, {}]", points(low), points(high));
    if difference.basis == Basis::Images {
        text += " †";
    }
    if difference.is_clear() {
        text += if low > 0.0 { " ↑" } else { " ↓" };
    }
    text
}

/// Where folds have tuned different values, each is listed, even the preset's own.
fn changed_settings(folds: &[Settings]) -> Result<String> {
    let first = &folds[0];
    // A run may name a preset of a later release.
    let preset = Settings::preset(&first.preset).unwrap_or(first.clone());
    let mut values =
        Vec::from_iter(first.differences(&preset)?.into_iter().map(|(key, own, _)| (key, own)));
    for fold in &folds[1..] {
        for (key, own, of_first) in fold.differences(first)? {
            values.extend([(key.clone(), own), (key, of_first)]);
        }
    }
    let changes: BTreeSet<_> = values
        .iter()
        .filter(|(key, _)| key != FIT)
        .map(|(key, value)| printable(&format!("{key} = {}", without_folders(&plain(value)))))
        .collect();
    Ok(if changes.is_empty() { "none".into() } else { Vec::from_iter(changes).join(", ") })
}

fn scored_epochs(trials: &Trials) -> String {
    let epochs = || trials.runs.iter().flat_map(|run| &run.best_epochs);
    let most = trials.settings[0].train.epochs;
    match epochs().min().zip(epochs().max()) {
        Some((first, last)) if first == last => format!("{first} of {most}"),
        Some((first, last)) => format!("{first} to {last} of {most}"),
        None => "–".into(),
    }
}

/// An interval's brackets are no link, and are easier to read unescaped.
fn markdown_cell(text: &str) -> String {
    let is_figures = !text.contains(|c: char| c.is_ascii_alphabetic() || c == '(');
    let escaped = markdown_text(text);
    if is_figures || text.ends_with("[95 %]") {
        escaped.replace("\\[", "[").replace("\\]", "]")
    } else {
        escaped
    }
}

pub fn markdown_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => format!("\\{c}"),
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}

fn latex_text(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{c}"),
        // After a row's `\\`, these would be read as its arguments.
        '[' | '*' => format!("{{{c}}}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' | '>' | '|' => format!("${c}$"),
        '−' => "$-$".into(),
        '±' => "$\\pm$".into(),
        '↑' => "$\\uparrow$".into(),
        '↓' => "$\\downarrow$".into(),
        '†' => "$\\dagger$".into(),
        '→' => "$\\to$".into(),
        'Δ' => "$\\Delta$".into(),
        'α' => "$\\alpha$".into(),
        'λ' => "$\\lambda$".into(),
        'τ' => "$\\tau$".into(),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_that_a_fold_has_chosen_is_listed() {
        let listed = |lambdas: &[&str]| {
            let fold = |lambda| Settings::preset("scenes-uniter")?.with("align.lambda", lambda);
            let folds: Vec<_> = lambdas.iter().map(|&lambda| fold(lambda).unwrap()).collect();
            changed_settings(&folds).unwrap()
        };
        assert_eq!(listed(&["1", "1"]), "none");
        assert_eq!(listed(&["0.5", "0.5"]), "align.lambda = 0.5");
        for lambdas in [["1", "0.5", "1"], ["0.5", "0.5", "1"]] {
            assert_eq!(listed(&lambdas), "align.lambda = 0.5, align.lambda = 1.0");
        }
    }
}
