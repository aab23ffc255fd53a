//! One file of questions in a dataset folder.

mod digest;
mod distractors;
mod fields;
mod labels;
pub mod lines;
pub mod lists;
mod overlap;
mod reader;
pub mod rows;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use distractors::MadeRationales;
pub use overlap::Overlap;
use reader::{Reader, file_of};

use crate::dataset::record::Boxes;
use crate::published::Origin;
use crate::scenes::Scenes;
use crate::text::sentences::Sentences;
use crate::{BoxOrigin, DefaultBoxes, Error, Labels, Problem, Record, Result};

/// The splits that a dataset folder may hold.
pub const SPLITS: [&str; 3] = ["train", "val", "test"];
/// A file with this many problems before its first question is some other kind of file.
const HOPELESS_PROBLEMS: usize = 10_000;

/// The valid records of one split, in file order.
#[derive(Debug)]
pub struct Split {
    name: String,
    folder: PathBuf,
    path: PathBuf,
    records: Vec<Record>,
    /// For each distinct image, the first record that shows it.
    first_records: Vec<usize>,
    /// For each record, its index among the distinct images.
    images: Vec<usize>,
    left_out: usize,
    text_fingerprint: OnceLock<String>,
    pub(crate) sentences: OnceLock<Sentences>,
}

impl Split {
    /// The names of the splits that `folder` holds; an error if there is none.
    pub fn names_in(folder: &Path) -> Result<Vec<&'static str>> {
        let names: Vec<_> =
            SPLITS.into_iter().filter(|name| file_of(folder, name).exists()).collect();
        if names.is_empty() {
            let remedy = "found no train.jsonl, val.jsonl or test.jsonl here, no such .csv, and no parquet, TSV or JSON file; name the folder that holds them";
            return Err(Problem::new(folder, remedy).into());
        }
        Ok(names)
    }

    /// Reads `<folder>/<name>.jsonl` or a plain dataset's `.csv`, and refuses it if any record is wrong.
    pub fn read(folder: &Path, name: &str) -> Result<Self> {
        Self::read_with(folder, name, &DefaultBoxes::Folder)
    }

    /// The same, with these `boxes` for the records that list no objects.
    pub fn read_with(folder: &Path, name: &str, boxes: &DefaultBoxes) -> Result<Self> {
        let (split, problems) = Self::read_leniently_with(folder, name, boxes)?;
        Error::unless_empty(problems)?;
        Ok(split)
    }

    /// Reads the valid records, and lists the problems of the others. A problem with the file as
    /// a whole, such as having no valid record, is an error.
    pub fn read_leniently(folder: &Path, name: &str) -> Result<(Self, Vec<Problem>)> {
        Self::read_leniently_with(folder, name, &DefaultBoxes::Folder)
    }

    /// The same, with these `boxes` for the records that list no objects.
    pub fn read_leniently_with(
        folder: &Path,
        name: &str,
        boxes: &DefaultBoxes,
    ) -> Result<(Self, Vec<Problem>)> {
        let path = file_of(folder, name);
        let (mut reader, mut lines_by_id) = (Reader::open(&path, folder, boxes)?, HashMap::new());
        let (mut records, mut problems, mut left_out) = (Vec::new(), Vec::new(), 0);
        let origin = Origin::read(&path)?;
        while !records.is_empty() || problems.len() < HOPELESS_PROBLEMS {
            let some = reader.next_few()?;
            if some.is_empty() {
                break;
            }
            for record in some {
                let record = record.and_then(|record| match_tasks(record, records.first(), &path));
                match record.and_then(|record| claim_id(record, &mut lines_by_id, &path)) {
                    Ok(record) => records.push(record),
                    Err(faults) => {
                        problems.extend(faults);
                        left_out += 1;
                    }
                }
            }
        }
        let mut misread = labels::check(&records, &problems, &path).err();
        if let Some(origin) = origin {
            let faults = origin.faults(&path);
            let lines = HashSet::<_>::from_iter(faults.iter().filter_map(|fault| fault.line));
            records.retain(|record| !lines.contains(&record.line));
            left_out += lines.len();
            problems.extend(faults);
            problems.sort_by_key(|problem| problem.line);
            problems = problems.into_iter().map(|problem| origin.locate(problem)).collect();
            misread = misread.map(|problem| origin.locate(problem));
        }
        if records.is_empty() {
            Error::unless_empty(problems)?;
            return Err(Problem::new(&path, "holds no questions").into());
        }
        misread.map_or(Ok(()), Err)?;
        let mut detectors =
            records.iter().filter_map(|record| Some(&record.detected.as_ref()?.detector));
        if detectors.next().is_some_and(|first| detectors.any(|other| other != first)) {
            let message = "has lines of several detectors or thresholds; run `detect --data` again";
            return Err(Problem::new(&crate::Detections::file(folder), message).into());
        }
        Ok((Self::new(name.into(), folder.into(), records, left_out), problems))
    }

    /// One question that is in no file.
    pub fn of_question(record: Record) -> Self {
        Self::new("ask".into(), PathBuf::new(), vec![record], 0)
    }

    /// Whether a split's file is a plain dataset's, judged by its first lines.
    pub fn is_plain_file(folder: &Path, name: &str) -> bool {
        let (path, none) = (file_of(folder, name), DefaultBoxes::Detected(Default::default()));
        Reader::open(&path, folder, &none).is_ok_and(|reader| reader.detections.is_some())
    }

    /// Where its boxes come from.
    pub fn box_origin(&self) -> BoxOrigin {
        if self.records.iter().any(Record::is_on_grid) {
            return BoxOrigin::Grid;
        }
        let detected = self.records.iter().find_map(|record| record.detected.as_ref());
        detected.map_or(BoxOrigin::Annotated, |own| BoxOrigin::Detected(own.detector.clone()))
    }

    /// Whether any sentence tags an object.
    pub fn has_tags(&self) -> bool {
        self.records
            .iter()
            .flat_map(Record::sentences)
            .any(|sentence| sentence.tagged().next().is_some())
    }

    /// Whether all its rationales are copies of the answers, as in GD-VCR.
    pub fn has_copied_rationales(&self) -> bool {
        self.records.iter().all(|record| record.rationale_choices == record.answer_choices)
    }

    /// The split as if its file lacked these questions: the others and their images are numbered
    /// afresh. It may end up empty.
    pub fn without(self, questions: &[usize]) -> Self {
        let (unwanted, before) = (HashSet::<_>::from_iter(questions), self.records.len());
        let records: Vec<_> = (self.records.into_iter().enumerate())
            .filter_map(|(question, record)| (!unwanted.contains(&question)).then_some(record))
            .collect();
        let left_out = self.left_out + before - records.len();
        Self::new(self.name, self.folder, records, left_out)
    }

    /// How many lines [`read_leniently`](Self::read_leniently) and [`without`](Self::without)
    /// have left out.
    pub fn left_out(&self) -> usize {
        self.left_out
    }

    fn new(name: String, folder: PathBuf, records: Vec<Record>, left_out: usize) -> Self {
        let mut first_records = Vec::new();
        let mut indices = HashMap::new();
        let images = (records.iter().enumerate())
            .map(|(index, record)| {
                // Two records of a plain dataset may list different objects in one image.
                let listed = match &record.boxes {
                    Boxes::Listed(boxes) => {
                        Some(bytemuck::cast_slice::<_, u32>(boxes.as_flattened()))
                    }
                    _ => None,
                };
                *indices.entry((&record.img_fn, &record.metadata_fn, listed)).or_insert_with(|| {
                    first_records.push(index);
                    first_records.len() - 1
                })
            })
            .collect();
        let (path, (text_fingerprint, sentences)) = (file_of(&folder, &name), Default::default());
        Self {
            name,
            folder,
            path,
            records,
            first_records,
            images,
            left_out,
            text_fingerprint,
            sentences,
        }
    }

    /// Whether the split is generated scenes, judged by its first valid record.
    pub fn is_generated(folder: &Path, name: &str) -> bool {
        let path = file_of(folder, name);
        let Ok(mut reader) = Reader::open(&path, folder, &DefaultBoxes::Grid) else { return false };
        let batches = std::iter::from_fn(|| reader.next_few().ok().filter(|some| !some.is_empty()));
        let first = batches.flatten().take(HOPELESS_PROBLEMS).find_map(Result::ok);
        first.is_some_and(|record| Scenes::has_made(&record))
    }

    /// `train`, `val` or `test`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is a plain dataset's, and not in VCR's format.
    pub fn is_plain(&self) -> bool {
        self.records.first().is_some_and(Record::is_plain)
    }

    /// Whether its questions have rationales. Of those that are made, a question may have none.
    pub fn has_rationales(&self) -> bool {
        self.records.iter().any(|record| !record.rationale_choices.is_empty())
    }

    /// Whether any question names the object that it is about.
    pub fn names_evidence(&self) -> bool {
        self.records.iter().any(|record| !record.evidence.is_empty())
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
        if self.is_plain() {
            self.folder.join(name)
        } else {
            self.folder.join("vcr1images").join(name)
        }
    }

    /// Its problems, at their places in the published files that it was unpacked from, if any.
    pub(crate) fn in_source(&self, problems: Vec<Problem>) -> Vec<Problem> {
        match (!problems.is_empty()).then(|| Origin::read(&self.path)) {
            Some(Ok(Some(origin))) => problems.into_iter().map(|own| origin.locate(own)).collect(),
            _ => problems,
        }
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
            let problem = Problem::new(self.path(), message).on_line(record.line);
            Error::Invalid(self.in_source(vec![problem.in_field(record.key("answer_label"))]))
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
}

/// Refuses a record that has rationales where the first has none, or the other way round.
fn match_tasks(
    record: Record,
    first: Option<&Record>,
    path: &Path,
) -> Result<Record, Vec<Problem>> {
    let counts = [first.unwrap_or(&record), &record].map(|record| record.rationale_choices.len());
    let Some(first) = first.filter(|_| (counts[0] == 0) != (counts[1] == 0)) else {
        return Ok(record);
    };
    let message = format!(
        "has {}, and line {} has {}; give rationales to every question or to none",
        counts[1], first.line, counts[0]
    );
    Err(vec![Problem::new(path, message).on_line(record.line).in_field("rationales")])
}

/// Refuses a record whose id an earlier one has.
fn claim_id(
    record: Record,
    lines_by_id: &mut HashMap<String, usize>,
    path: &Path,
) -> Result<Record, Vec<Problem>> {
    match lines_by_id.entry(record.annot_id.clone()) {
        Entry::Vacant(entry) => {
            entry.insert(record.line);
            Ok(record)
        }
        Entry::Occupied(earlier) => {
            let (id, line) = (earlier.key(), earlier.get());
            let message = format!("{id:?} is also on line {line}; give each question its own");
            Err(vec![
                Problem::new(path, message).on_line(record.line).in_field(record.key("annot_id")),
            ])
        }
    }
}
