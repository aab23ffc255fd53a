//! The objects of a JSON array, or of a file with one on each line, as `datasets` writes its `.json`.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Deserializer;
use serde::de::{self, SeqAccess, Visitor};

use super::{MAX_ROW_BYTES, Row};
use crate::dataset::record::parse_line;
use crate::dataset::split::lines::Lines;
use crate::files::{open, without_bom};
use crate::{Error, Problem, Result};

pub fn read(path: &Path, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
    let mut file = BufReader::with_capacity(1 << 16, open(path)?);
    let start = file.fill_buf().map_err(Error::io(path))?;
    let (mark, is_array) =
        (start.len() - without_bom(start).len(), without_bom(start).trim_ascii().starts_with(b"["));
    if !is_array {
        for line in Lines::open(path)?.with_limit(MAX_ROW_BYTES) {
            let line = line?;
            let fields = line.json(path).and_then(|json| parse_line(json, path, line.number));
            take(Row {
                number: line.number,
                fields: fields.map_err(Error::Invalid)?,
                binaries: Vec::new(),
            })?;
        }
        return Ok(());
    }

    file.consume(mark);
    let (mut array, mut json) =
        (Array { take, rows: 0, failure: None }, serde_json::Deserializer::from_reader(file));
    let Err(error) = json.deserialize_seq(&mut array).and_then(|()| json.end()) else {
        return Ok(());
    };
    let message = if error.is_eof() {
        "the JSON is cut off; copy or download the file again".into()
    } else {
        format!(
            "{error}; write an array of objects in UTF-8, without comments, trailing commas or NaN"
        )
    };
    Err(array.failure.unwrap_or(Problem::new(path, message).on_row(array.rows + 1).into()))
}

/// Hands on each element as it is parsed, so the array is never in memory.
struct Array<F> {
    take: F,
    rows: usize,
    failure: Option<Error>,
}

impl<'de, F: FnMut(Row) -> Result<()>> Visitor<'de> for &mut Array<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of questions")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(fields) = elements.next_element()? {
            self.rows += 1;
            if let Err(error) = (self.take)(Row { number: self.rows, fields, binaries: Vec::new() })
            {
                self.failure = Some(error);
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
