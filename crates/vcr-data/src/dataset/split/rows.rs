//! The rows of a plain dataset's CSV file, each as the JSON line that says the same.

use std::path::Path;

use csv::StringRecord;
use serde_json::{Map, Value, json};

use super::lists::list;
use crate::dataset::record::plain::{CHOICES, Text};
use crate::files::table::{Header, Table};
use crate::{Object, Problem, Result, files};

const KEYS: [&str; 14] = [
    "id",
    "image",
    "question",
    "answers",
    "answer",
    "answer_index",
    "answer_text",
    "rationales",
    "rationale",
    "rationale_index",
    "rationale_text",
    "objects",
    "explanations",
    "evidence_objects",
];

type Json = Result<Vec<u8>, Problem>;
type Fields = Result<Map<String, Value>, Problem>;

pub struct Rows<'a> {
    path: &'a Path,
    table: Table<'a>,
    header: Header<'a>,
    /// Each key of a record, with its column or with one numbered column per choice.
    keys: Vec<(&'static str, Columns)>,
}

enum Columns {
    One(usize),
    Numbered(Vec<usize>),
}

impl<'a> Rows<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        // A split is read more than once, so it cannot be a pipe.
        files::open(path)?;
        let mut table = Table::open(path, ["question", "image"])?;
        let (header, mut keys) = (table.header(&["question"])?, Vec::new());
        for key in KEYS {
            let numbered = |number| format!("{}_{number}", key.trim_end_matches('s'));
            let is_list = matches!(key, "answers" | "rationales");
            if is_list && !header.has(key) && header.has(&numbered(1)) {
                // One more than the limit, so that too many are refused and not dropped.
                let last = (0..=*CHOICES.end()).rfind(|&number| header.has(&numbered(number)));
                let places = (0..=last.unwrap_or(0)).map(|number| header.place(&numbered(number)));
                keys.push((key, Columns::Numbered(places.collect::<Result<_, _>>()?)));
            } else if header.has(key) || matches!(key, "id" | "image" | "question" | "answers") {
                keys.push((key, Columns::One(header.place(key)?)));
            }
        }
        Ok(Self { path, table, header, keys })
    }

    /// The next row's line and its JSON. Only what is wrong with the file as a whole is the outer error.
    pub fn next(&mut self) -> Result<Option<(usize, Json)>> {
        let Some((line, cells)) = self.table.next_row()? else { return Ok(None) };
        let json =
            self.fields(line, &cells).map(|fields| Value::from(fields).to_string().into_bytes());
        Ok(Some((line, json)))
    }

    /// The same as fields, with the columns that a record does not have.
    pub fn next_with_own_columns(&mut self) -> Result<Option<(usize, Fields)>> {
        let Some((line, cells)) = self.table.next_row()? else { return Ok(None) };
        let fields = self.fields(line, &cells).map(|mut fields| {
            for (name, cell) in self.header.cells.iter().zip(&cells) {
                fields.entry(name).or_insert(cell.into());
            }
            fields
        });
        Ok(Some((line, fields)))
    }

    fn fields(&self, line: usize, cells: &StringRecord) -> Fields {
        self.header.check(line, cells)?;
        let mut record = Map::new();
        for (key, columns) in &self.keys {
            let value = match columns {
                Columns::One(place) => value(key, &cells[*place]),
                Columns::Numbered(places) => {
                    let count = places
                        .iter()
                        .rposition(|&place| !cells[place].is_empty())
                        .map_or(0, |last| last + 1);
                    Ok(places[..count].iter().map(|&place| &cells[place]).collect())
                }
            };
            let fault = |message| Problem::new(self.path, message).on_line(line).in_field(*key);
            record.insert(key.to_string(), value.map_err(fault)?);
        }
        Ok(record)
    }
}

/// A single text may begin with a tag, such as `[0]`.
fn is_list_of_texts(cell: &str) -> bool {
    cell.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '\'', ']']))
}

pub fn value(key: &str, cell: &str) -> Result<Value, String> {
    match key {
        "id" | "image" | "question" => Ok(cell.into()),
        _ if cell.is_empty() => Ok(if key == "answers" { json!([]) } else { Value::Null }),
        "answer_text" | "rationale_text" => Ok(cell.into()),
        "answers" | "rationales" => list::<Text>(cell, r#"["Yes.", "No."]"#),
        "explanations" if !is_list_of_texts(cell) => Ok(cell.into()),
        "explanations" => list::<Text>(cell, r#"["It is wet."]"#),
        "evidence_objects" => list::<f64>(cell, "[0, 2]"),
        "objects" => list::<Object>(cell, r#"[{"name": "dog", "box": [x1, y1, x2, y2]}]"#),
        _ => match cell.replacen(',', ".", 1).parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(number.into()),
            _ => {
                Err(format!("{cell:?} is no number; give the right choice's place, counted from 0"))
            }
        },
    }
}
