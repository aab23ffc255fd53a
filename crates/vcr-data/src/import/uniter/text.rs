//! A `txt_db`. Nothing in it is stored: it shows whether a checkpoint saw the tokens that we make.

use std::path::Path;

use lz4_flex::frame::FrameDecoder;

use super::ImageKeys;
use crate::batch::{Piece, TextEncoding};
use crate::import::Progress;
use crate::import::formats::{Fault, Lmdb, Place, read_value};
use crate::{CHOICES, Record, Result, Split, Task};

#[derive(serde::Deserialize)]
struct Example {
    input_ids: Vec<u32>,
    input_ids_as: [Vec<u32>; CHOICES],
    input_ids_rs: [Vec<u32>; CHOICES],
    /// Negative where the split has no labels.
    qa_target: Option<i64>,
    qar_target: Option<i64>,
    img_fname: ImageKeys,
}

/// Each image's keys, and a note on how the stored token ids compare with ours.
pub(super) fn compare(
    folder: &Path,
    split: &Split,
    encoding: &TextEncoding,
    progress: &mut dyn FnMut(Progress),
) -> Result<(Vec<ImageKeys>, String)> {
    let (database, records) = (Lmdb::open(folder)?, split.records());
    database.check_is_whole(records.iter().map(|record| &record.annot_id))?;
    let (mut keys, mut differing, mut first, total) = (Vec::new(), 0, None, records.len());
    for (question, record) in records.iter().enumerate() {
        let place = Place::new(database.path(), &record.annot_id);
        let example = Example::decode(&database.get(&record.annot_id)?);
        let example = example.map_err(|fault| place.damaged(fault))?;
        if let Some(fault) = example.label_difference(record) {
            return Err(place.of_other_data(fault));
        }
        if let Some(difference) = example.token_difference(record, encoding) {
            differing += 1;
            first.get_or_insert((&record.annot_id, difference));
        }
        if split.image_of(question) == keys.len() {
            keys.push(example.img_fname);
        }
        progress(Progress { stage: "tokens", done: question + 1, total });
    }
    let Some((id, difference)) = first else {
        return Ok((keys, format!("the stored token ids equal ours in all {total} questions")));
    };
    let count =
        format!("the stored token ids differ from ours in {differing} of {total} questions");
    if 2 * differing > total {
        return Err(Place::new(database.path(), id).refuse(format!(
            "{count}, first here, where {difference}; give this split's txt_db and the tokeniser that made it (bert-base-cased)"
        )));
    }
    Ok((keys, format!("{count}, first in {id}, where {difference}")))
}

impl Example {
    fn decode(value: &[u8]) -> Result<Self, Fault> {
        Ok(rmp_serde::from_slice(&read_value(FrameDecoder::new(value))?)?)
    }

    fn label_difference(&self, record: &Record) -> Option<String> {
        let labels = record.labels?;
        let stored = [self.qa_target?, self.qar_target?];
        let ours = [labels.answer as i64, labels.rationale as i64];
        (stored[0] >= 0 && stored != ours)
            .then(|| format!("has the labels {stored:?}, but line {} has {ours:?}", record.line))
    }

    fn token_difference(&self, record: &Record, encoding: &TextEncoding) -> Option<String> {
        let differ = |sentence: &str, stored: &[u32], pieces: &[Piece]| {
            let ours: Vec<_> = pieces.iter().map(|piece| piece.id).collect();
            (stored != ours)
                .then(|| format!("{sentence} is stored as {stored:?} and we make {ours:?}"))
        };
        let tasks = [
            (Task::Answer, "answer", &self.input_ids_as),
            (Task::Rationale(0), "rationale", &self.input_ids_rs),
        ];
        tasks.into_iter().find_map(|(task, kind, stored)| {
            record.phrasings(task).iter().enumerate().find_map(|(choice, phrasing)| {
                let ours = encoding.encode(phrasing, usize::MAX);
                differ("the question", &self.input_ids, &ours.question).or_else(|| {
                    differ(&format!("{kind} {choice}"), &stored[choice], &ours.response)
                })
            })
        })
    }
}
