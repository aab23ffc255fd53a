//! Where each line of an unpacked split came from, and what was wrong with the rows that gave none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::columns::Columns;
use super::rows::Format;
use super::{Fault, Line};
use crate::files::{open, write_atomically};
use crate::{Problem, Result};

#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// Each with whether it has rows, and no lines.
    files: Vec<(String, bool)>,
    /// The published column of each field.
    columns: BTreeMap<String, String>,
    /// How to name a column that was not recognised.
    advice: String,
    /// For each line, the place of its file, and its row there.
    sources: Vec<[usize; 2]>,
    faults: BTreeMap<usize, Fault>,
}

impl Origin {
    pub(super) fn new(files: &[PathBuf], columns: &Columns, lines: Vec<Line>) -> Self {
        let file = |path: &PathBuf| {
            (
                path.display().to_string(),
                matches!(Format::of(path), Some(Format::Parquet | Format::Json)),
            )
        };
        Self {
            files: files.iter().map(file).collect(),
            columns: columns.by_field(),
            advice: columns.advice("answer"),
            sources: lines.iter().map(|line| line.source).collect(),
            faults: (1..)
                .zip(lines)
                .filter_map(|(at, line)| Some((at, line.json.err()?)))
                .collect(),
        }
    }

    pub(super) fn file(split: &Path) -> PathBuf {
        split.with_extension("origin")
    }

    /// `None` if the file `split` was not unpacked from anything.
    pub fn read(split: &Path) -> Result<Option<Self>> {
        let path = Self::file(split);
        if !path.exists() {
            return Ok(None);
        }
        let origin = serde_json::from_reader(std::io::BufReader::new(open(&path)?));
        Ok(origin.map_err(|_| Problem::new(&path, "is damaged; delete it to have it rebuilt"))?)
    }

    pub(super) fn write(&self, split: &Path) -> Result<()> {
        write_atomically(&Self::file(split), |file| Ok(serde_json::to_writer(file, self)?))
    }

    pub(super) fn add_fault(&mut self, line: usize, fault: Fault) {
        self.faults.insert(line, fault);
    }

    /// As problems of the unpacked file `split`.
    pub fn faults(&self, split: &Path) -> Vec<Problem> {
        let problem = |(&line, (field, message)): (&usize, &Fault)| Problem {
            field: (!field.is_empty()).then(|| field.clone()),
            ..Problem::new(split, message).on_line(line)
        };
        self.faults.iter().map(problem).collect()
    }

    /// Moves a problem of the unpacked file to the published one.
    pub fn locate(&self, mut problem: Problem) -> Problem {
        let source = problem.line.and_then(|line| self.sources.get(line.checked_sub(1)?));
        let Some((&[_, row], (file, is_row))) =
            source.and_then(|own| Some((own, self.files.get(own[0])?)))
        else {
            return problem;
        };
        (problem.file, problem.line, problem.is_row) = (file.clone(), Some(row), *is_row);
        if let Some(field) = &mut problem.field {
            let (name, inner) = field.split_at(field.find(['[', '.']).unwrap_or(field.len()));
            match self.columns.get(name) {
                Some(column) => *field = format!("{column}{inner}"),
                None if name == "answer" => problem.message += &format!(". {}", self.advice),
                None => {}
            }
        }
        problem
    }
}
