//! The records of a split's file, in whichever format it has.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::SPLITS;
use super::lines::Lines;
use super::rows::Rows;
use crate::dataset::boxes::ImageObjects;
use crate::dataset::record::plain;
use crate::{DefaultBoxes, Problem, Record, Result};

/// Lines that are parsed side by side. With the limit on a line, this bounds the memory in use.
const LINES_AT_ONCE: usize = 128;

type Parsed = Result<Record, Vec<Problem>>;

/// A CSV file counts only in a folder without `.jsonl` splits, since beside them it is more likely
/// to hold predictions.
pub fn file_of(folder: &Path, name: &str) -> PathBuf {
    let [lines, table] = ["jsonl", "csv"].map(|ending| folder.join(format!("{name}.{ending}")));
    let has_lines =
        lines.exists() || SPLITS.iter().any(|split| folder.join(format!("{split}.jsonl")).exists());
    if !has_lines && table.exists() { table } else { lines }
}

pub struct Reader<'a> {
    path: &'a Path,
    format: Format<'a>,
    /// Present for a plain dataset.
    pub detections: Option<ImageObjects>,
}

enum Format<'a> {
    Lines(Lines<'a>),
    Rows(Box<Rows<'a>>),
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path, folder: &Path, boxes: &DefaultBoxes) -> Result<Self> {
        let (format, is_plain) = if path.extension().is_some_and(|ending| ending == "csv") {
            (Format::Rows(Rows::open(path)?.into()), true)
        } else {
            let mut first = Lines::open(path)?.map_while(Result::ok).take(LINES_AT_ONCE);
            let is_plain = first.find_map(|line| plain::is_plain(line.json(path).ok()?));
            (Format::Lines(Lines::open(path)?), is_plain == Some(true))
        };
        Ok(Self { path, format, detections: is_plain.then(|| boxes.resolve(folder)).transpose()? })
    }

    /// The next few records, and none at the end. Only what is wrong with the file as a whole is
    /// the outer error.
    pub fn next_few(&mut self) -> Result<Vec<Parsed>> {
        let Self { path, format, detections } = self;
        let parse = |json: &[u8], line| match &*detections {
            Some(detections) => plain::parse(json, detections, path, line),
            None => Record::parse(json, path, line),
        };
        Ok(match format {
            Format::Lines(lines) => {
                let some = lines.take(LINES_AT_ONCE).collect::<Result<Vec<_>>>()?;
                some.par_iter().map(|line| parse(line.json(path)?, line.number)).collect()
            }
            Format::Rows(rows) => {
                let some = std::iter::from_fn(|| rows.next().transpose()).take(LINES_AT_ONCE);
                let some = some.collect::<Result<Vec<_>>>()?.into_par_iter();
                some.map(|(line, json)| parse(&json.map_err(|problem| vec![problem])?, line))
                    .collect()
            }
        })
    }
}
