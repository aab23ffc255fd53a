//! Runs side by side: tables, charts and a gallery of attention, on one offline page.

mod chart;
mod extras;
mod figures;
mod gallery;
mod page;
mod summary;
mod tables;
mod trials;
pub(crate) mod wording;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use burn::prelude::Backend;
use vcr_data::Split;
use vcr_data::files::{printable, write_atomically};
use vcr_data::scenes::Scenes;

use crate::evaluation::{Subject, question_types};
use crate::scores::{ACCURACIES, mean, note_on_ties};
use crate::settings::Align;
use crate::statistics::Clusters;
use crate::{Run, Scores, Settings, Source};
pub(crate) use extras::Extras;
use tables::{Grid, markdown_text};
pub(crate) use trials::{Comparison, Trial, Trials};

/// What [`Report::write_results`] writes.
pub(crate) const RESULT_FILES: [&str; 5] =
    ["results.csv", "runs.csv", "results.md", "results.tex", "report.html"];

/// Evaluated runs, in one or more tables.
pub struct Report {
    title: String,
    /// The questions of the gallery.
    split: Split,
    /// What the scores are on, such as "140 questions of the val split of vcr".
    scope: String,
    comparisons: Vec<Comparison>,
    /// Whether those are a dataset's val split, and not the folds of a cross-validation.
    pub(crate) is_on_val: bool,
    /// Further sentences on what the reader must know, each after a space.
    pub(crate) notes: String,
    /// The questions whose pictures come first.
    pictures: Vec<usize>,
}

impl Report {
    pub(crate) fn new(
        title: String,
        split: Split,
        scope: String,
        comparisons: Vec<Comparison>,
    ) -> Self {
        let is_on_val = split.name() == "val";
        Self {
            title,
            split,
            scope,
            comparisons,
            is_on_val,
            notes: String::new(),
            pictures: Vec::new(),
        }
    }

    /// A page has room for some hundreds of pictures. These questions, by their ids, get theirs first.
    pub fn with_pictures(mut self, ids: &[String]) -> Result<Self> {
        for id in ids {
            let question = self.split.records().iter().position(|record| record.annot_id == *id);
            let path = self.split.path();
            self.pictures.push(
                question.with_context(|| format!("{} has no question {id:?}", path.display()))?,
            );
        }
        Ok(self)
    }

    /// Evaluates runs on one split. Finished ones that differ only in their seed share a row. The
    /// baseline is the first run without alignment, or else the first.
    pub fn of_runs<B: Backend>(
        runs: &[Run],
        source: &Source,
        extras: Extras,
        device: &B::Device,
    ) -> Result<Self> {
        let first = runs.first().context("a report needs a run")?;
        for run in runs {
            run.check_has_best().and(run.metrics())?;
        }
        let split = Subject::from(first.clone()).read_split::<B>(source, false, device)?;
        let is_labelled = split.records().iter().any(|record| record.labels.is_some());
        let mut rows: Vec<(&Run, Trials)> = Vec::new();
        for run in runs {
            let judged = extras.judge::<B>(run, source, &split, device);
            let (trial, mut shown) = judged.with_context(|| run.folder().display().to_string())?;
            let is_finished = |run: &Run| run.is_finished().unwrap_or(false);
            let known = rows.iter().position(|(first, trials)| {
                is_labelled
                    && trials.is_continued_by(run)
                    && first.inputs.check_same(&run.inputs).is_ok()
                    && is_finished(first)
                    && is_finished(run)
            });
            let row = known.unwrap_or(rows.len());
            if known.is_none() {
                rows.push((run, Trials::new([run.settings().clone()])));
            }
            // The pictures have the first run's boxes, to which other maps do not belong.
            if run.inputs.boxes != first.inputs.boxes {
                shown
                    .iter_mut()
                    .for_each(|own| (own.answers.maps, own.rationales.maps) = (None, None));
            }
            rows[row].1.add(trial, shown);
        }
        let is_unaligned = |run: &Run| {
            run.settings().align.similarity == Align::None && !run.inputs.custom_similarity
        };
        if let Some(baseline) = rows.iter().position(|row| is_unaligned(row.0)) {
            rows[..=baseline].rotate_right(1);
        }
        let names: Vec<_> = rows.iter().map(|row| short_name(row.0.folder())).collect();
        let rows = rows.into_iter().zip(&names).map(|((run, trials), name)| {
            let is_unique = names.iter().filter(|&other| other == name).count() == 1;
            let name = if is_unique { name.clone() } else { shown_path(run.folder()) };
            let state = if run.is_finished()? { "" } else { " (unfinished)" };
            Ok((printable(&name) + state, Rc::new(trials)))
        });
        let (rows, clusters) = (rows.collect::<Result<_>>()?, Clusters::by_image(&split));
        let table = Comparison::new("Scores".into(), rows, vec![0; names.len()], Some(&clusters));
        let scope = scope_of(&split, &source.folder()?);
        Ok(Self::new("Visual Commonsense Reasoning runs".into(), split, scope, vec![table]))
    }

    /// Writes the page, and its charts as SVG files in the folder `<name>-charts` beside it.
    pub fn write_page(&self, path: &Path) -> Result<()> {
        let folder = charts_folder(path);
        let types = self.types();
        let mut charts = Vec::new();
        for (index, table) in self.comparisons.iter().enumerate().filter(|_| self.is_labelled()) {
            let drawn = figures::charts(table, &types).into_iter().map(|chart| {
                let svg = chart.svg(&self.about())?;
                let name =
                    format!("{}-{}-{}.svg", index + 1, slug(&table.title), slug(chart.title));
                write(&folder.join(name), &svg).map(|()| (chart, svg))
            });
            charts.push(drawn.collect::<Result<Vec<_>>>()?);
        }
        write(path, page::render(self, &types, &charts)?.0)
    }

    /// Writes `results.csv`, `runs.csv`, `results.md`, `results.tex` and `report.html` in `folder`.
    pub fn write_results(&self, folder: &Path) -> Result<()> {
        let [results, runs, markdown, latex, page] = RESULT_FILES.map(|name| folder.join(name));
        write(&results, summary::results_csv(&self.comparisons, &self.about())?)?;
        write(&runs, summary::runs_csv(&self.comparisons, &self.about())?)?;
        let mut text =
            format!("# {}\n\n{}\n\n", markdown_text(&self.title), markdown_text(&self.opening()));
        for table in &self.comparisons {
            text += &format!("## {}\n\n", markdown_text(&table.title));
            for grid in [Grid::main(table), Grid::details(table), Grid::setup(table)?] {
                text += &(grid.markdown() + "\n");
            }
        }
        text += "## Terms\n\n";
        text.extend(self.glossary().map(|(term, meaning)| format!("- **{term}:** {meaning}\n")));
        write(&markdown, text)?;
        let tables = self.each_table(|table| Grid::main(table).latex(&self.caption(table)));
        write(&latex, tables)?;
        self.write_page(&page)
    }

    /// The main tables, for a terminal.
    pub fn text(&self) -> String {
        if !self.is_labelled() {
            return self.opening();
        }
        let tables =
            self.each_table(|table| format!("{}\n{}\n", table.title, Grid::main(table).terminal()));
        format!("{}\n\n{tables}", self.opening())
    }

    /// Each variant's `table`, `variant`, `seeds`, `stalled`, `scores` and `differences`.
    pub fn rows(&self) -> serde_json::Value {
        serde_json::json!(
            self.comparisons.iter().flat_map(|table| &table.summaries).collect::<Vec<_>>()
        )
    }

    /// The scores of a row's first run, in the first table.
    pub(crate) fn first_scores(&self, row: usize) -> &Scores {
        &self.comparisons[0].rows[row].1.runs[0].scores
    }

    fn each_table(&self, render: impl Fn(&Comparison) -> String) -> String {
        self.comparisons.iter().map(render).collect::<Vec<_>>().join("\n")
    }

    fn is_labelled(&self) -> bool {
        self.split.records().iter().any(|record| record.labels.is_some())
    }

    /// The first table's finding, and what the reader must know to trust it.
    pub(crate) fn opening(&self) -> String {
        if !self.is_labelled() {
            return format!(
                "Predictions for {}. They have no labels, and so no scores.{}",
                self.scope,
                self.caveats()
            );
        }
        self.verdict(&self.comparisons[0]) + &self.at_chance(&self.comparisons[0]) + &self.caveats()
    }

    /// Compares the variant that is furthest above its baseline with that baseline. A control is
    /// only there to be compared with.
    fn verdict(&self, table: &Comparison) -> String {
        let (rows, (key, score)) = (&table.summaries, ACCURACIES[table.accuracies() - 1]);
        let compared =
            rows.iter().enumerate().filter_map(|(row, own)| Some((row, own.differences.get(key)?)));
        let mut compared: Vec<_> = compared.collect();
        let is_control = |row: usize| {
            let align = &table.rows[row].1.settings[0].align;
            align.shuffle_partner || matches!(align.similarity, Align::Entropy | Align::Evidence)
        };
        if !compared.iter().all(|&(row, _)| is_control(row)) {
            compared.retain(|&(row, _)| !is_control(row));
        }
        let Some(&(row, difference)) = compared.iter().max_by(|a, b| a.1.mean.total_cmp(&b.1.mean))
        else {
            let scored =
                rows.iter().find_map(|row| Some((&row.variant, row.scores.get(key)?.mean)));
            return scored.map_or("No run has finished.".into(), |(name, share)| {
                format!("{name} gets {:.1} % {score}, on {}.", 100.0 * share, self.scope)
            });
        };
        let sides = [&rows[table.baselines[row]], &rows[row]];
        let (names, seeds) =
            (sides.map(|side| side.variant.as_str()), sides.map(|side| side.seeds));
        let verdict = wording::verdict(names, seeds, score, difference, &self.scope);
        match compared.len() {
            1 => verdict,
            count => format!(
                "{verdict} It is the best of {count} variants, and picking the best flatters it."
            ),
        }
    }

    fn caveats(&self) -> String {
        let mut text = String::new();
        if Scenes::has_made(&self.split.records()[0]) {
            text += " Generated scenes: these are not VCR results.";
        }
        if self.split.left_out() > 0 {
            text += &format!(" Invalid questions, which are left out: {}.", self.split.left_out());
        }
        if self.split.has_made_rationales() && self.comparisons[0].accuracies() > 1 {
            text += " The wrong rationales are other images' explanations, so QA→R compares with no published score.";
        }
        let rows = || self.comparisons.iter().flat_map(|table| &table.rows);
        let chose_on_val =
            |Settings { train, .. }: &Settings| train.epochs > 1 && train.holdout == 0.0;
        if self.is_on_val
            && self.is_labelled()
            && rows().flat_map(|row| &row.1.settings).any(chose_on_val)
        {
            text += " The same questions chose the checkpoints, which flatters the scores.";
        }
        text += &note_on_ties(
            self.comparisons.iter().flat_map(Comparison::runs).map(|run| run.scores.ties).sum(),
        );
        text + &self.notes
    }

    /// Names the rows that no seed has lifted clearly above guessing.
    fn at_chance(&self, table: &Comparison) -> String {
        let shares =
            self.split.records().iter().map(|record| 1.0 / record.answer_choices.len() as f64);
        let chance = mean(shares).unwrap_or_default();
        let guesses =
            |run: &Trial| run.scores.intervals.get("q_a").is_some_and(|[low, _]| *low <= chance);
        let rows = table
            .rows
            .iter()
            .filter(|(_, trials)| !trials.runs.is_empty() && trials.runs.iter().all(guesses));
        match &Vec::from_iter(rows.map(|row| row.0.as_str()))[..] {
            [] => String::new(),
            names => format!(
                " Not clearly above chance, which is {:.1} % of Q→A: {}.",
                100.0 * chance,
                names.join(", ")
            ),
        }
    }

    /// The terms that its tables use.
    fn glossary(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let has = |key: &str| {
            self.comparisons
                .iter()
                .flat_map(|table| &table.summaries)
                .any(|row| row.scores.contains_key(key))
        };
        wording::GLOSSARY
            .into_iter()
            .filter(move |(key, ..)| has(key))
            .map(|(_, term, meaning)| (term, meaning))
    }

    /// What every exported table says of its questions.
    fn about(&self) -> String {
        format!("{}.{}", self.scope, self.caveats())
    }

    fn caption(&self, table: &Comparison) -> String {
        format!("{}, on {}", table.title, self.about())
    }

    /// Each type of question with its count, the commonest first.
    fn types(&self) -> Vec<(String, usize)> {
        let mut counts = BTreeMap::new();
        for name in question_types(self.split.records()) {
            *counts.entry(name).or_default() += 1;
        }
        let mut types = Vec::from_iter(counts);
        types.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        types
    }
}

pub(crate) fn scope_of(split: &Split, data: &Path) -> String {
    format!(
        "{} questions of the {} split of {}",
        split.records().len(),
        split.name(),
        dataset_name(data)
    )
}

pub(crate) fn dataset_name(data: &Path) -> String {
    let data = std::path::absolute(data).unwrap_or(data.into());
    printable(&data.file_name().unwrap_or_default().to_string_lossy())
}

/// Where the charts of the page `path` are written.
pub(crate) fn charts_folder(path: &Path) -> PathBuf {
    path.with_file_name(format!("{}-charts", path.file_stem().unwrap_or_default().display()))
}

/// A run's folder, or the one above it if that holds a folder per seed.
fn short_name(folder: &Path) -> String {
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    let mut names = folder.iter().rev().map(|name| name.to_string_lossy());
    names.find(|name| !name.starts_with("seed-")).unwrap_or_default().into()
}

/// A page is for sharing, so it has a path from the working directory on, or else only its end.
fn shown_path(path: &Path) -> String {
    let within = std::env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok());
    let parts = Vec::from_iter(within.unwrap_or(path).iter().map(|part| part.to_string_lossy()));
    let kept = if within.is_some() || path.is_relative() { parts.len() } else { 2 };
    parts[parts.len().saturating_sub(kept)..].join("/")
}

/// A short name that is safe in any file system.
pub(crate) fn slug(text: &str) -> String {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '.')
        .filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(80).collect()
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    Ok(write_atomically(path, |file| file.write_all(content.as_ref()))?)
}
