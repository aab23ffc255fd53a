//! The rows of a CSV file with their true line numbers, read in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};
use std::path::Path;

use csv::StringRecord;

use crate::{Error, Problem, Result};

/// The longest row. Real ones stay below 1 kB.
const MAX_ROW_BYTES: usize = 1 << 20;
/// The header lies within these.
const START_BYTES: u64 = 1 << 16;

pub(super) struct Table<'a> {
    path: &'a Path,
    csv: csv::Reader<LineFeeder>,
}

impl<'a> Table<'a> {
    /// The delimiter is whichever stands beside the name `column` in the header. A pipe is welcome
    /// here: the user names it, and it is read once.
    pub fn open(path: &'a Path, column: &str) -> Result<Self> {
        let (mut file, mut start) = (File::open(path).map_err(Error::io(path))?, Vec::new());
        file.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::io(path))?;
        let text = String::from_utf8_lossy(&start).to_lowercase();
        let (before, after) = text.rsplit_once(column).unwrap_or_default();
        let neighbours = [
            after.trim_start_matches(['"', ' ']).bytes().next(),
            before.trim_end_matches(['"', ' ']).bytes().last(),
        ];
        let delimiter = neighbours.into_iter().flatten().find(|byte| b",;\t|".contains(byte));

        let file = BufReader::new(Cursor::new(start).chain(file));
        let feeder = LineFeeder { file, line: 1, row_line: None, row_bytes: 0 };
        let csv = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter.unwrap_or(b','))
            .from_reader(feeder);
        Ok(Self { path, csv })
    }

    /// The next row that is not blank, trimmed, and the line on which it begins.
    pub fn next_row(&mut self) -> Result<Option<(usize, StringRecord)>> {
        let mut cells = StringRecord::new();
        loop {
            let outcome = self.csv.read_record(&mut cells);
            let feeder = self.csv.get_mut();
            let line = feeder.row_line.take().unwrap_or(feeder.line);
            let fault = |message: String| Problem::new(self.path, message).on_line(line).into();
            if std::mem::take(&mut feeder.row_bytes) > MAX_ROW_BYTES {
                return Err(fault(format!(
                    "is longer than {MAX_ROW_BYTES} bytes; write one question per line, and close every quote"
                )));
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

/// Hands the parser at most a line at a time, and ends the input once a row is too long. The
/// parser's own line numbers lag after CRLF and blank lines.
struct LineFeeder {
    file: BufReader<Chain<Cursor<Vec<u8>>, File>>,
    line: usize,
    row_line: Option<usize>,
    row_bytes: usize,
}

impl Read for LineFeeder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_ROW_BYTES {
            return Ok(0);
        }
        let available = self.file.fill_buf()?;
        let mut line = available.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let length = line.read(buffer)?;
        self.file.consume(length);

        let fed = &buffer[..length];
        if !fed.trim_ascii().is_empty() {
            self.row_line.get_or_insert(self.line);
        }
        self.line += usize::from(fed.ends_with(b"\n"));
        self.row_bytes += length;
        Ok(length)
    }
}
