//! The rows of a published file, one at a time and in one form.

mod json;
mod parquet;

use std::collections::BTreeSet;
use std::path::Path;

use ::parquet::data_type::ByteArray;
use serde_json::{Map, Value};

use crate::dataset::images::MAX_IMAGE_MIB;
use crate::files::table::Table;
use crate::{Problem, Result};

/// The longest row of text: the largest image in base64, and its question.
const MAX_ROW_BYTES: usize = (MAX_IMAGE_MIB as usize * 3 / 2) << 20;

#[derive(Default)]
pub struct Row {
    /// Counted from 1: the row or, in a file of lines, the line.
    pub number: usize,
    /// A binary value is null here.
    pub fields: Map<String, Value>,
    /// Every binary value, with the column that it is in, at any depth.
    pub binaries: Vec<(String, ByteArray)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Parquet,
    Table,
    Json,
    JsonLines,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_lowercase() {
            "parquet" => Some(Self::Parquet),
            "tsv" | "csv" => Some(Self::Table),
            "json" => Some(Self::Json),
            "jsonl" => Some(Self::JsonLines),
            _ => None,
        }
    }
}

pub fn read(path: &Path, take: impl FnMut(Row) -> Result<()>) -> Result<()> {
    match Format::of(path) {
        Some(Format::Parquet) => parquet::read(path, take),
        Some(Format::Table) => read_table(path, take),
        Some(Format::Json | Format::JsonLines) => json::read(path, take),
        None => {
            let message =
                "is no dataset; name a folder, or a .parquet, .tsv, .csv, .json or .jsonl file";
            Err(Problem::new(path, message).into())
        }
    }
}

/// Every cell is text, and an empty one is null.
fn read_table(path: &Path, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
    crate::files::open(path)?;
    let mut table = Table::open(path, ["question", "image"])?.with_limit(MAX_ROW_BYTES);
    let (header, mut names) = (table.header_or_first("question")?, BTreeSet::new());
    if let Some(name) = header.cells.iter().find(|name| !name.is_empty() && !names.insert(*name)) {
        return Err(Problem::new(path, "this column appears more than once; keep one")
            .in_field(name)
            .into());
    }
    while let Some((number, cells)) = table.next_row()? {
        header.check(number, &cells).map_err(|mut problem| {
            if let Some(first_missing) = header.cells.get(cells.len()) {
                problem.message += "; if the file is cut off, copy or download it again";
                problem.field = Some(first_missing.into());
            }
            problem
        })?;
        let value = |cell: &str| if cell.is_empty() { Value::Null } else { cell.into() };
        let fields = header.cells.iter().map(String::from).zip(cells.iter().map(value)).collect();
        take(Row { number, fields, binaries: Vec::new() })?;
    }
    Ok(())
}
