//! TAB-VCR's matches between plain words and detections.
//!
//! They are pickles of dicts, lists and integers. The reader builds such data only: it has no way
//! to import or call anything that a pickle names.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::formats::Place;
use crate::files::Fingerprint;
use crate::store::f16;
use crate::{CHOICES, Error, Record, Result, Sentence, Split, Token};

/// Sentence, word and detection.
pub(super) const WIDTH: usize = 3;
/// f16 holds every whole number up to this one.
const LARGEST_INDEX: usize = 2048;

/// From a token's index, where a tag counts once, to the detections of the class that it names.
type Matches = BTreeMap<u16, FirstDetection>;

/// The first detection of a class stands for all of them.
#[derive(serde::Deserialize)]
#[serde(from = "Vec<u16>")]
struct FirstDetection(Option<u16>);

impl From<Vec<u16>> for FirstDetection {
    fn from(detections: Vec<u16>) -> Self {
        Self(detections.first().copied())
    }
}

/// The rows of each question.
pub(super) struct NewTags(Vec<Vec<[f16; WIDTH]>>);

impl NewTags {
    /// `detections` has each image's count.
    pub fn read(
        folder: &Path,
        split: &Split,
        detections: &[u64],
        digest: &mut Fingerprint,
    ) -> Result<Self> {
        let mut reader =
            Reader { split, detections, rows: vec![Vec::new(); split.records().len()] };
        let [questions, answers, rationales] = ["question", "answer", "rationale"]
            .map(|kind| folder.join(format!("{kind}_annotid2detidx.pkl")));
        reader.add(&questions, 0, std::slice::from_ref::<Matches>)?;
        reader.add(&answers, 1, <[Matches; CHOICES]>::as_slice)?;
        reader.add(&rationales, 1 + CHOICES, <[Matches; CHOICES]>::as_slice)?;
        digest.add_file(&questions)?.add_file(&answers)?.add_file(&rationales)?;
        Ok(Self(reader.rows))
    }

    pub fn entry(&self, question: usize) -> Vec<f16> {
        self.0[question].as_flattened().to_vec()
    }

    pub fn summary(&self) -> String {
        let tags: usize = self.0.iter().map(Vec::len).sum();
        let tagged = self.0.iter().filter(|rows| !rows.is_empty()).count();
        format!("{tags} new tags in {tagged} of {} questions", self.0.len())
    }
}

struct Reader<'a> {
    split: &'a Split,
    detections: &'a [u64],
    rows: Vec<Vec<[f16; WIDTH]>>,
}

impl Reader<'_> {
    /// Adds a pickle that has a `T` per question, for the sentences from `first` on.
    fn add<T: DeserializeOwned>(
        &mut self,
        path: &Path,
        first: usize,
        by_sentence: impl Fn(&T) -> &[Matches],
    ) -> Result<()> {
        let file = File::open(path).map_err(Error::io(path))?;
        let by_id: HashMap<String, T> = serde_pickle::from_reader(file, Default::default())
            .map_err(|fault| Place::whole(path).damaged(fault))?;
        for (question, record) in self.split.records().iter().enumerate() {
            let place = Place::new(path, &record.annot_id);
            let matches = by_sentence(by_id.get(&record.annot_id).ok_or_else(|| place.missing())?);
            let detections = self.detections[self.split.image_of(question)];
            let rows = rows(record, first, matches, detections);
            self.rows[question].extend(rows.map_err(|fault| place.of_other_data(fault))?);
        }
        Ok(())
    }
}

fn rows(
    record: &Record,
    first: usize,
    matches: &[Matches],
    detections: u64,
) -> Result<Vec<[f16; WIDTH]>, String> {
    let mut rows = Vec::new();
    for ((number, sentence), matches) in record.sentences().enumerate().skip(first).zip(matches) {
        for (&token, detection) in matches {
            let word = word_at(sentence, token.into())?;
            let Some((word, detection)) = word.zip(detection.0.map(usize::from)) else { continue };
            if detection as u64 >= detections {
                return Err(format!("names detection {detection}, but the image has {detections}"));
            }
            if word.max(detection) > LARGEST_INDEX {
                return Err(format!("names a word or detection beyond number {LARGEST_INDEX}"));
            }
            rows.push([number, word, detection].map(|index| f16::from_f32(index as f32)));
        }
    }
    Ok(rows)
}

/// A token's index once tags are written out. None for a tag, which keeps its annotated object.
fn word_at(sentence: &Sentence, token: usize) -> Result<Option<usize>, String> {
    let words = |token| match token {
        Token::Word(_) => 1,
        Token::Tag(objects) => objects.len(),
    };
    match sentence.tokens().nth(token) {
        Some(Token::Word(_)) => Ok(Some(sentence.tokens().take(token).map(words).sum())),
        Some(Token::Tag(_)) => Ok(None),
        None => Err(format!("names word {token} of a sentence of {}", sentence.tokens().len())),
    }
}
