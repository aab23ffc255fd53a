//! The rows of a CSV file with their true line numbers, read in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};
use std::path::Path;

use csv::StringRecord;

use super::quotes::Quotes;
use crate::{Error, Problem, Result};

/// The longest row. Real ones stay below 1 kB.
const MAX_ROW_BYTES: usize = 1 << 20;
/// Rows that may stand above the header, such as a title or Excel's `sep=`.
const MAX_TITLE_ROWS: usize = 10;
/// The header lies within these.
const START_BYTES: u64 = 1 << 16;

pub struct Table<'a> {
    path: &'a Path,
    csv: csv::Reader<LineFeeder>,
}

impl<'a> Table<'a> {
    /// The delimiter is whichever stands beside the first name in the header, which is the line
    /// that has both. A pipe is welcome here: the user names it, and it is read once.
    pub fn open(path: &'a Path, names: [&str; 2]) -> Result<Self> {
        let (mut file, mut start) = (File::open(path).map_err(Error::io(path))?, Vec::new());
        file.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::io(path))?;
        let text = String::from_utf8_lossy(&start).to_lowercase();
        let header =
            text.split(['\r', '\n']).find(|line| names.iter().all(|name| line.contains(name)));
        let (before, after) = header.unwrap_or(&text).rsplit_once(names[0]).unwrap_or_default();
        let neighbours = [
            after.trim_start_matches(['"', ' ']).bytes().next(),
            before.trim_end_matches(['"', ' ']).bytes().last(),
        ];
        let delimiter = (neighbours.into_iter().flatten())
            .chain(header.unwrap_or_default().bytes())
            .find(|byte| b",;\t|".contains(byte));

        let file = BufReader::with_capacity(1 << 16, Cursor::new(start).chain(file));
        let is_tsv = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("tsv"));
        let delimiter = delimiter.unwrap_or(if is_tsv { b'\t' } else { b',' });
        let (quotes, limit) = (Quotes::default(), MAX_ROW_BYTES);
        let feeder =
            LineFeeder { file, line: 1, row_line: None, row_bytes: 0, limit, delimiter, quotes };
        let csv = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .from_reader(feeder);
        Ok(Self { path, csv })
    }

    /// For rows that may hold an image.
    pub fn with_limit(mut self, limit: usize) -> Self {
        self.csv.get_mut().limit = limit;
        self
    }

    /// The first row that has one of `names`, or else the very first.
    pub fn header(&mut self, names: &[&str]) -> Result<Header<'a>> {
        let mut first = None;
        for _ in 0..=MAX_TITLE_ROWS {
            let Some((line, cells)) = self.next_row()? else { break };
            let header = Header { path: self.path, line, cells };
            if names.iter().any(|name| header.has(name)) {
                return Ok(header);
            }
            first.get_or_insert(header);
        }
        first.ok_or_else(|| Problem::new(self.path, "is empty; write it again").into())
    }

    /// The same for columns of any names. No row is passed over unless the header has `name`.
    pub fn header_or_first(&mut self, name: &str) -> Result<Header<'a>> {
        let mut probe = Self::open(self.path, [name; 2])?.with_limit(self.csv.get_ref().limit);
        if probe.header(&[name]).is_ok_and(|header| header.has(name)) {
            return self.header(&[name]);
        }
        let (line, cells) =
            self.next_row()?.ok_or_else(|| Problem::new(self.path, "is empty; write it again"))?;
        Ok(Header { path: self.path, line, cells })
    }

    /// The next row that is not blank, trimmed, and the line on which it begins.
    pub fn next_row(&mut self) -> Result<Option<(usize, StringRecord)>> {
        let mut cells = StringRecord::new();
        loop {
            let outcome = self.csv.read_record(&mut cells);
            let feeder = self.csv.get_mut();
            let line = feeder.row_line.take().unwrap_or(feeder.line);
            let fault = |message: String| Problem::new(self.path, message).on_line(line).into();
            if std::mem::take(&mut feeder.row_bytes) > feeder.limit {
                return Err(fault(format!(
                    "is longer than {} bytes; write one question per line, and close every quote",
                    feeder.limit
                )));
            }
            if let Some(line) = feeder.quotes.fault.filter(|_| outcome.is_ok()) {
                let message = "has a quote that does not close at the end of its cell; put the whole cell in quotes, and double those inside it";
                return Err(Problem::new(self.path, message).on_line(line).into());
            }
            match outcome.map_err(csv::Error::into_kind) {
                Ok(true) => cells.trim(),
                Ok(false) => return Ok(None),
                Err(csv::ErrorKind::Io(cause)) => return Err(Error::io(self.path)(cause)),
                Err(_) => return Err(fault("is not UTF-8; save it as CSV in UTF-8".into())),
            }
            if cells.iter().any(|cell| !cell.is_empty()) {
                return Ok(Some((line, cells)));
            }
        }
    }
}

/// The names of the columns, in which case is ignored and a space counts as `_`.
pub struct Header<'a> {
    path: &'a Path,
    line: usize,
    pub cells: StringRecord,
}

impl Header<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.cells.iter().any(|cell| is_named(cell, name))
    }

    pub fn place(&self, name: &str) -> Result<usize, Problem> {
        let places = (0..self.cells.len()).filter(|&at| is_named(&self.cells[at], name));
        let message = match Vec::from_iter(places)[..] {
            [place] => return Ok(place),
            [] => "this column is missing; the first line must name the columns",
            _ => "this column appears more than once; keep one",
        };
        Err(Problem::new(self.path, message).on_line(self.line).in_field(name))
    }

    /// Refuses a row that has another number of cells.
    pub fn check(&self, line: usize, row: &StringRecord) -> Result<(), Problem> {
        if row.len() == self.cells.len() {
            return Ok(());
        }
        let message = format!("has {} cells, but the header has {}", row.len(), self.cells.len());
        Err(Problem::new(self.path, message).on_line(line))
    }
}

fn is_named(cell: &str, name: &str) -> bool {
    cell.replace(' ', "_").eq_ignore_ascii_case(name)
}

/// Hands the parser at most a line at a time, and ends the input once a row is too long. The
/// parser's own line numbers lag after CRLF and blank lines.
struct LineFeeder {
    file: BufReader<Chain<Cursor<Vec<u8>>, File>>,
    line: usize,
    row_line: Option<usize>,
    row_bytes: usize,
    limit: usize,
    delimiter: u8,
    quotes: Quotes,
}

impl Read for LineFeeder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > self.limit {
            return Ok(0);
        }
        let available = self.file.fill_buf()?;
        let mut line = available.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let length = line.read(buffer)?;
        self.file.consume(length);

        let fed = &buffer[..length];
        self.quotes.follow(fed, self.delimiter, self.line);
        if !fed.trim_ascii().is_empty() {
            self.row_line.get_or_insert(self.line);
        }
        self.line += usize::from(fed.ends_with(b"\n"));
        self.row_bytes += length;
        Ok(length)
    }
}
