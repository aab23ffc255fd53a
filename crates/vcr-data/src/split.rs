//! One `.jsonl` file of a dataset folder.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rayon::prelude::*;

use crate::files::{Fingerprint, without_bom};
use crate::{Error, Labels, Problem, Record, Result, Token};

/// The splits that a dataset folder may hold.
pub const SPLITS: [&str; 3] = ["train", "val", "test"];
/// The longest line. Real ones stay below 10 kB.
const MAX_LINE_BYTES: usize = 1 << 20;
/// Lines that are parsed side by side.
const LINES_AT_ONCE: usize = 512;

/// The valid records of one split, in file order.
#[derive(Debug)]
pub struct Split {
    name: String,
    folder: PathBuf,
    records: Vec<Record>,
    /// For each distinct image, the first record that shows it.
    first_records: Vec<usize>,
    /// For each record, its index among the distinct images.
    images: Vec<usize>,
    text_fingerprint: OnceLock<String>,
}

impl Split {
    /// The names of the splits that `folder` holds; an error if there is none.
    pub fn names_in(folder: &Path) -> Result<Vec<&'static str>> {
        let names: Vec<_> =
            SPLITS.into_iter().filter(|name| file_of(folder, name).exists()).collect();
        if names.is_empty() {
            let remedy = "found no train.jsonl, val.jsonl or test.jsonl here; name the folder that holds them";
            return Err(Problem::new(folder, remedy).into());
        }
        Ok(names)
    }

    /// Reads `<folder>/<name>.jsonl`, and refuses it if any record is wrong.
    pub fn read(folder: &Path, name: &str) -> Result<Self> {
        let (split, problems) = Self::read_leniently(folder, name)?;
        Error::unless_empty(problems)?;
        Ok(split)
    }

    /// Reads the valid records, and lists the problems of the others.
    pub fn read_leniently(folder: &Path, name: &str) -> Result<(Self, Vec<Problem>)> {
        let path = file_of(folder, name);
        let (mut records, mut problems) = (Vec::new(), Vec::new());
        let mut lines_by_id = HashMap::new();
        for record in parse_lines(&path)? {
            match record {
                Err(faults) => problems.extend(faults),
                Ok(record) => match lines_by_id.insert(record.annot_id.clone(), record.line) {
                    None => records.push(record),
                    Some(earlier) => {
                        let message = format!(
                            "{:?} is also on line {earlier}; give each question its own",
                            record.annot_id
                        );
                        problems.push(
                            Problem::new(&path, message).on_line(record.line).in_field("annot_id"),
                        );
                    }
                },
            }
        }
        if records.is_empty() && problems.is_empty() {
            problems.push(Problem::new(&path, "holds no questions"));
        }

        let mut first_records = Vec::new();
        let mut indices = HashMap::new();
        let images = (records.iter().enumerate())
            .map(|(index, record)| {
                *indices.entry((&record.img_fn, &record.metadata_fn)).or_insert_with(|| {
                    first_records.push(index);
                    first_records.len() - 1
                })
            })
            .collect();
        let (name, folder, text_fingerprint) = (name.into(), folder.into(), OnceLock::new());
        Ok((Self { name, folder, records, first_records, images, text_fingerprint }, problems))
    }

    /// Whether the split is generated scenes, judged by its first record.
    pub fn is_generated(folder: &Path, name: &str) -> bool {
        let path = file_of(folder, name);
        let first = lines(&path).ok().and_then(|mut lines| lines.next()?.ok());
        let record = first.map(|(line, json)| Record::parse(&json, &path, line));
        matches!(record, Some(Ok(Record { evidence: Some(_), .. })))
    }

    /// `train`, `val` or `test`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `.jsonl` file.
    pub fn path(&self) -> PathBuf {
        file_of(&self.folder, &self.name)
    }

    /// The questions.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The number of distinct images.
    pub fn image_count(&self) -> usize {
        self.first_records.len()
    }

    /// Which of the distinct images, in order of first use, a question shows.
    pub fn image_of(&self, question: usize) -> usize {
        self.images[question]
    }

    /// The first question that shows one of the distinct images.
    pub fn first_record_of(&self, image: usize) -> &Record {
        &self.records[self.first_records[image]]
    }

    pub(crate) fn image_file(&self, name: &str) -> PathBuf {
        self.folder.join("vcr1images").join(name)
    }

    /// Every question's labels, or an error that names the first without any.
    pub fn labels(&self) -> Result<Vec<Labels>> {
        (0..self.records.len()).map(|question| self.labels_of(question)).collect()
    }

    pub(crate) fn labels_of(&self, question: usize) -> Result<Labels> {
        let record = &self.records[question];
        record.labels.ok_or_else(|| {
            let message =
                "is missing, and training and scoring need labels; `predict` works without them";
            Problem::new(&self.path(), message).on_line(record.line).in_field("answer_label").into()
        })
    }

    /// What is legal but makes a score misleading.
    pub fn warnings(&self) -> Vec<String> {
        let copies =
            self.records.iter().filter(|r| r.rationale_choices == r.answer_choices).count();
        let warning = format!(
            "{}: in {copies} of {} questions the rationales are copies of the answers, so QA→R and Q→AR mean nothing there",
            self.path().display(),
            self.records.len()
        );
        (copies > 0).then_some(warning).into_iter().collect()
    }

    /// A digest of the questions' text and labels, however the file spells them.
    pub fn text_fingerprint(&self) -> &str {
        self.text_fingerprint.get_or_init(|| self.digest_text())
    }

    fn digest_text(&self) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            for sentence in record.sentences() {
                digest.add_number(sentence.tokens().len() as u64);
                for token in sentence.tokens() {
                    match token {
                        Token::Word(word) => _ = digest.add(word),
                        Token::Tag(tag) => {
                            for &index in tag {
                                digest
                                    .add_number(index.into())
                                    .add(&record.objects[index as usize]);
                            }
                        }
                    }
                }
            }
            if let Some(labels) = record.labels {
                digest.add([labels.answer as u8, labels.rationale as u8]);
            }
        }
        digest.hex()
    }
}

fn file_of(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.jsonl"))
}

fn parse_lines(path: &Path) -> Result<Vec<Result<Record, Vec<Problem>>>> {
    let (mut lines, mut parsed) = (lines(path)?, Vec::new());
    loop {
        let some = lines.by_ref().take(LINES_AT_ONCE).collect::<Result<Vec<_>>>()?;
        if some.is_empty() {
            return Ok(parsed);
        }
        parsed.par_extend(some.par_iter().map(|(line, json)| Record::parse(json, path, *line)));
    }
}

/// Each line that is not blank, with its number.
fn lines(path: &Path) -> Result<impl Iterator<Item = Result<(usize, Vec<u8>)>> + use<>> {
    let mut reader = BufReader::new(File::open(path).map_err(Error::io(path))?);
    let (path, mut bytes, mut line) = (path.to_owned(), Vec::new(), 0);
    let mut next = move || -> Result<Option<_>> {
        loop {
            bytes.clear();
            line += 1;
            let mut limited = (&mut reader).take(MAX_LINE_BYTES as u64 + 1);
            if limited.read_until(b'\n', &mut bytes).map_err(Error::io(&path))? == 0 {
                return Ok(None);
            }
            if bytes.len() > MAX_LINE_BYTES {
                let message =
                    format!("is longer than {MAX_LINE_BYTES} bytes; write one question per line");
                return Err(Problem::new(&path, message).on_line(line).into());
            }
            // A spreadsheet's or PowerShell's "Unicode" would otherwise fail on every line.
            if line == 1 && (bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff")) {
                return Err(Problem::new(&path, "is UTF-16; save it as UTF-8").into());
            }
            let json = without_bom(&bytes).trim_ascii();
            if line == 1 && json.starts_with(b"[") {
                let message = "begins a JSON array; write one question's object per line";
                return Err(Problem::new(&path, message).on_line(line).into());
            }
            if !json.is_empty() {
                return Ok(Some((line, json.to_vec())));
            }
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}
