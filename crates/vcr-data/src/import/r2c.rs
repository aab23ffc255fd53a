//! R2C's BERT features, which TAB-VCR uses too.

use std::path::{Path, PathBuf};

use super::formats::{Hdf5, add_ends};
use super::{Import, Imported, Progress};
use crate::files::Fingerprint;
use crate::store::f16;
use crate::{CHOICES, Record, Result, Task};

/// The words of four candidates, about as many as in VCR.
const TYPICAL_ROWS: usize = 100;

/// R2C's files for one split.
#[derive(Clone, Debug)]
pub struct R2c {
    answers: PathBuf,
    rationales: PathBuf,
}

impl R2c {
    /// `bert_da_answer_<split>.h5` and `bert_da_rationale_<split>.h5`.
    pub fn new(answers: impl Into<PathBuf>, rationales: impl Into<PathBuf>) -> Self {
        Self { answers: answers.into(), rationales: rationales.into() }
    }
}

impl Import<'_> {
    /// Writes a store of words, named `r2c` by default. A question has two entries or, if the
    /// file holds its rationales under each answer as that of the test split does, five.
    pub fn r2c(&self, source: &R2c, mut progress: impl FnMut(Progress)) -> Result<Imported> {
        self.refuse_plain()?;
        let (import, records) = (self.or_named("r2c"), self.split.records());
        let mut digest = Fingerprint::default();
        let mut open = |path: &Path| {
            let mut file = Hdf5::open(path)?;
            file.check_is_whole(0..records.len() as u64)?;
            add_ends(&mut digest, path).map(|()| file)
        };
        let (mut answers, mut rationales) = (open(&source.answers)?, open(&source.rationales)?);
        let width = answers.read(0, "answer_answer0")?.columns();
        if width == 0 {
            return Err(answers.place(0, "answer_answer0").damaged("it has no features"));
        }
        let under_each_answer = rationales.has(0, "answer_rationale00")?;
        let per_question = 1 + if under_each_answer { CHOICES } else { 1 };

        let entry = |index: usize| {
            let question = index / per_question;
            let (file, task, name) = match (index % per_question, records[question].labels) {
                (0, _) => (&mut answers, Task::Answer, "answer".into()),
                (slot, Some(labels)) if slot == 1 && !under_each_answer => {
                    (&mut rationales, Task::Rationale(labels.answer), "rationale".into())
                }
                (slot, _) => {
                    (&mut rationales, Task::Rationale(slot - 1), format!("rationale{}", slot - 1))
                }
            };
            words(file, question as u64, &name, &records[question], task, width)
        };
        let target = import.target("words", [records.len() * per_question, width], &digest, None);
        let store = target.with_typical_rows(TYPICAL_ROWS).write(&mut progress, entry)?;
        let note = "the rationales have features under each of the four answers";
        let notes = under_each_answer.then(|| note.into()).into_iter().collect();
        Ok(Imported { name: import.name().into(), stores: vec![store], layout: None, notes })
    }
}

/// The rows of a task's candidates, whose arrays are `ctx_<name><choice>` and `answer_<name><choice>`.
fn words(
    file: &mut Hdf5,
    group: u64,
    name: &str,
    record: &Record,
    task: Task,
    width: usize,
) -> Result<Vec<f16>> {
    let mut parts = Vec::new();
    for (choice, phrasing) in record.phrasings(task).iter().enumerate() {
        let query = phrasing.question.len() + phrasing.given_answer.len();
        for (side, words) in [("ctx", query), ("answer", phrasing.response.len())] {
            let key = format!("{side}_{name}{choice}");
            let (features, place) = (file.read(group, &key)?, file.place(group, &key));
            if features.rows() != words {
                let (rows, id) = (features.rows(), &record.annot_id);
                return Err(
                    place.of_other_data(format!("has {rows} rows for {words} words of {id}"))
                );
            }
            parts.push(features.to_f16(width, &place)?);
        }
    }
    Ok(parts.concat())
}
