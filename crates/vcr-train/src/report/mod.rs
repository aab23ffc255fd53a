//! Runs side by side: tables, charts and a gallery of attention, on one offline page.

mod chart;
pub(crate) mod drawing;
mod figures;
pub(crate) mod font;
mod gallery;
mod page;
mod question_types;
mod statistics;
mod summary;
mod tables;
mod trials;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use vcr_data::Split;
use vcr_data::files::{printable, write_atomically};
use vcr_data::scenes::Scenes;

use crate::inputs::Skip;
use crate::settings::Align;
use crate::{Run, Scores, Source};
use question_types::QuestionType;
use tables::{Grid, markdown_text};
pub(crate) use trials::{Comparison, Trials};

/// What [`Report::write_results`] writes.
pub(crate) const RESULT_FILES: [&str; 5] =
    ["results.csv", "runs.csv", "results.md", "results.tex", "report.html"];

/// Evaluated runs, in one or more tables.
pub struct Report {
    title: String,
    split: Split,
    comparisons: Vec<Comparison>,
    failed_runs: usize,
}

impl Report {
    const LEGEND: &str = "Percentages, as mean ± standard deviation over seeds. Δ is the paired difference \
        from the variant's baseline, the first row unless the study names another, in points; its 95 % interval allows for both seeds and questions, and needs two \
        seeds. Agreement is the product of the correct answer's and the correct rationale's attention. \
        Evidence, where the data names it, is how often the correct answer attends most to the object in question.";

    pub(crate) fn new(
        title: String,
        split: Split,
        comparisons: Vec<Comparison>,
        failed_runs: usize,
    ) -> Self {
        Self { title, split, comparisons, failed_runs }
    }

    /// Evaluates runs on one split. Finished ones that differ only in their seed share a row. The
    /// baseline is the first run without alignment, or else the first.
    pub fn of_runs<B: Backend>(runs: &[Run], source: &Source, device: &B::Device) -> Result<Self> {
        let first = runs.first().context("a report needs a run")?.settings();
        for run in runs {
            run.check_has_best().and(run.metrics())?;
        }
        let split = source
            .read_labelled(Skip::new(source.skip_invalid, first, &first.model.needs()))?
            .split;
        let mut rows: Vec<(&Run, Trials)> = Vec::new();
        for run in runs {
            let evaluation = run.load::<B>(device).and_then(|trained| trained.judge(source));
            let evaluation = evaluation.with_context(|| run.folder().display().to_string())?;
            ensure!(
                evaluation.questions.len() == split.records().len(),
                "{} leaves out other invalid questions than the first run; `check` lists the problems",
                run.folder().display()
            );
            let is_finished = |run: &Run| run.is_finished().unwrap_or(false);
            let known = rows.iter().position(|(first, trials)| {
                trials.is_continued_by(run)
                    && first.inputs.check_same(&run.inputs).is_ok()
                    && is_finished(first)
                    && is_finished(run)
            });
            let row = known.unwrap_or(rows.len());
            rows.extend(known.is_none().then(|| (run, Trials::new(run.settings()))));
            rows[row].1.add(run, evaluation)?;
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
            let name = if is_unique { name.clone() } else { run.folder().display().to_string() };
            let state = if run.is_finished()? { "" } else { " (unfinished)" };
            Ok((printable(&name) + state, Rc::new(trials)))
        });
        let comparison = Comparison {
            title: "Scores".into(),
            baselines: vec![0; names.len()],
            rows: rows.collect::<Result<_>>()?,
        };
        Ok(Self::new("Visual Commonsense Reasoning runs".into(), split, vec![comparison], 0))
    }

    /// Writes the page, and its charts as SVG files in the folder `<name>-charts` beside it.
    pub fn write_page(&self, path: &Path) -> Result<()> {
        let folder = charts_folder(path);
        let types = QuestionType::all(self.split.records());
        let mut charts = Vec::new();
        for (index, table) in self.comparisons.iter().enumerate() {
            let drawn = figures::charts(table, &types).into_iter().map(|chart| {
                let svg = chart.svg()?;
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
        write(&results, summary::results_csv(&self.comparisons)?)?;
        write(&runs, summary::runs_csv(&self.comparisons)?)?;
        let sections = self.each_table(|table| {
            let (main, details) = (Grid::main(table).markdown(), Grid::details(table).markdown());
            format!("## {}\n\n{main}\n{details}", markdown_text(&table.title))
        });
        let [title, scope] = [&self.title, &self.scope()].map(|text| markdown_text(text));
        write(&markdown, format!("# {title}\n\n{scope} {}\n\n{sections}", Self::LEGEND))?;
        let tables = self.each_table(|table| {
            Grid::main(table).latex(&format!("{}. {}", table.title, self.scope()))
        });
        write(&latex, format!("% Needs \\usepackage{{booktabs}}.\n{tables}"))?;
        self.write_page(&page)
    }

    /// The main tables, for a terminal.
    pub fn text(&self) -> String {
        let tables =
            self.each_table(|table| format!("{}\n{}\n", table.title, Grid::main(table).terminal()));
        format!("{}\n\n{tables}", self.scope())
    }

    /// Each variant's `table`, `variant`, `seeds`, `scores` and `differences`.
    pub fn rows(&self) -> serde_json::Value {
        serde_json::json!(
            self.comparisons.iter().flat_map(Comparison::summaries).collect::<Vec<_>>()
        )
    }

    /// The scores of a row's first run, in the first table.
    pub(crate) fn first_scores(&self, row: usize) -> &Scores {
        &self.comparisons[0].rows[row].1.runs[0].scores
    }

    fn each_table(&self, render: impl Fn(&Comparison) -> String) -> String {
        self.comparisons.iter().map(render).collect::<Vec<_>>().join("\n")
    }

    fn scope(&self) -> String {
        let (records, name) = (self.split.records(), self.split.name());
        let mut scope = format!("{} questions of the {name} split.", records.len());
        if Scenes::has_made(&records[0]) {
            scope += " Generated scenes: these are not VCR results.";
        }
        if self.split.left_out() > 0 {
            scope += &format!(" Invalid questions, which are left out: {}.", self.split.left_out());
        }
        if self.failed_runs > 0 {
            scope += &format!(" Failed runs, which are left out: {}.", self.failed_runs);
        }
        scope
    }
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
