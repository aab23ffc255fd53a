//! The lines of a `.jsonl` file, read in bounded memory.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use crate::files::{self, without_bom};
use crate::{Error, Problem, Result};

/// The longest line. Real ones stay below 10 kB.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// A line that is not blank.
pub struct Line {
    pub number: usize,
    /// The limit, if the line is past it.
    json: Result<Vec<u8>, usize>,
}

impl Line {
    pub fn json(&self, file: &Path) -> Result<&[u8], Vec<Problem>> {
        self.json.as_deref().map_err(|limit| {
            let message = format!("is longer than {limit} bytes; write one question per line");
            vec![Problem::new(file, message).on_line(self.number)]
        })
    }
}

/// Yields an error only for what is wrong with the file as a whole.
pub struct Lines<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    bytes: Vec<u8>,
    number: usize,
    has_begun: bool,
    limit: usize,
}

impl<'a> Lines<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let reader = BufReader::with_capacity(1 << 16, files::open(path)?);
        Ok(Self {
            path,
            reader,
            bytes: Vec::new(),
            number: 0,
            has_begun: false,
            limit: MAX_LINE_BYTES,
        })
    }

    /// For lines that may hold an image.
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    fn read(&mut self) -> Result<Option<Line>> {
        loop {
            self.bytes.clear();
            self.number += 1;
            let mut limited = (&mut self.reader).take(self.limit as u64 + 1);
            if limited.read_until(b'\n', &mut self.bytes).map_err(Error::io(self.path))? == 0 {
                return Ok(None);
            }
            let json = without_bom(&self.bytes).trim_ascii();
            let is_whole = self.bytes.len() <= self.limit || self.bytes.ends_with(b"\n");
            if is_whole && json.is_empty() {
                continue;
            }
            if !self.has_begun
                && let Some(fault) = format_fault(json)
            {
                return Err(Problem::new(self.path, fault).on_line(self.number).into());
            }
            self.has_begun = true;
            if !is_whole {
                self.reader.skip_until(b'\n').map_err(Error::io(self.path))?;
            }
            return Ok(Some(Line {
                number: self.number,
                json: is_whole.then(|| json.to_vec()).ok_or(self.limit),
            }));
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

/// What a first line gives away of a file that would otherwise fail on every line.
fn format_fault(first_line: &[u8]) -> Option<&'static str> {
    match first_line {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("is UTF-16; save it as UTF-8"),
        [b'[', ..] => Some(
            "begins a JSON array; end its name in .json, or write one question's object per line",
        ),
        b"{" => Some("begins indented JSON; write one question's object per line"),
        _ => None,
    }
}
