//! One question, as a line of a split file holds it.

use std::path::{Component, Path};

use serde::de::DeserializeOwned;

use crate::sentence::Whole;
use crate::{Problem, Sentence, Token};

/// Answers per question, and rationales per question.
pub const CHOICES: usize = 4;
/// The most words and tagged objects in one sentence. Real VCR stays near 100.
const MAX_WORDS: usize = 2_000;
/// The most objects in one image. Real VCR stays below 100.
const MAX_OBJECTS: usize = 2_000;

/// A question about an image, with its choices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// Where it stands in its file, counted from 1.
    pub line: usize,
    /// Its name, unique within the split.
    pub annot_id: String,
    /// The number that ends its `img_id`, by which TAB-VCR's files name the image.
    pub image_number: Option<u64>,
    /// The image, under `vcr1images/`.
    pub img_fn: String,
    /// The image's boxes, under `vcr1images/`.
    pub metadata_fn: String,
    /// The class name of each box.
    pub objects: Vec<String>,
    /// The question.
    pub question: Sentence,
    /// The answers to choose from.
    pub answer_choices: Vec<Sentence>,
    /// The rationales to choose from.
    pub rationale_choices: Vec<Sentence>,
    /// The correct choices, unless the split hides them.
    pub labels: Option<Labels>,
    /// The object that the question is about. Only generated scenes name it.
    pub evidence: Option<usize>,
}

/// The indices of the correct choices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Labels {
    /// The correct answer.
    pub answer: usize,
    /// The correct rationale.
    pub rationale: usize,
}

/// The only keys that are read. Several of the others give the label away.
#[derive(serde::Deserialize)]
#[serde(expecting = "a JSON object, one per line")]
struct Line {
    annot_id: String,
    img_id: Option<serde_json::Value>,
    img_fn: String,
    metadata_fn: String,
    objects: Vec<String>,
    question: Sentence,
    answer_choices: Vec<Sentence>,
    rationale_choices: Vec<Sentence>,
    answer_label: Option<Whole>,
    rationale_label: Option<Whole>,
    evidence_object: Option<Whole>,
}

impl Record {
    pub(crate) fn parse(json: &[u8], file: &Path, line: usize) -> Result<Self, Vec<Problem>> {
        let raw: Line = parse_json(json, file).map_err(|problem| vec![problem.on_line(line)])?;
        let problems: Vec<_> = (raw.faults().into_iter())
            .map(|(field, message)| Problem::new(file, message).on_line(line).in_field(field))
            .collect();
        if !problems.is_empty() {
            return Err(problems);
        }
        Ok(Self {
            line,
            annot_id: raw.annot_id,
            image_number: raw.img_id.and_then(|id| id.as_str()?.rsplit('-').next()?.parse().ok()),
            img_fn: raw.img_fn,
            metadata_fn: raw.metadata_fn,
            objects: raw.objects,
            question: raw.question,
            answer_choices: raw.answer_choices,
            rationale_choices: raw.rationale_choices,
            labels: (raw.answer_label.zip(raw.rationale_label))
                .map(|(a, r)| Labels { answer: a.0 as usize, rationale: r.0 as usize }),
            evidence: raw.evidence_object.map(|index| index.0 as usize),
        })
    }

    /// The question, then the answers, then the rationales.
    pub(crate) fn sentences(&self) -> impl Iterator<Item = &Sentence> {
        [&self.question].into_iter().chain(&self.answer_choices).chain(&self.rationale_choices)
    }
}

impl Line {
    /// Each wrong field, with what is wrong.
    fn faults(&self) -> Vec<(String, String)> {
        let objects = self.objects.len();
        let mut faults = Vec::new();
        let mut note =
            |field: &str, fault: Option<String>| faults.extend(fault.map(|f| (field.into(), f)));

        note("img_fn", path_fault(&self.img_fn));
        note("metadata_fn", path_fault(&self.metadata_fn));
        note(
            "objects",
            (objects > MAX_OBJECTS)
                .then(|| format!("{objects} objects; the limit is {MAX_OBJECTS}")),
        );
        note("question", sentence_fault(&self.question, objects));
        for (name, choices, label, other_label) in [
            ("answer", &self.answer_choices, self.answer_label, self.rationale_label),
            ("rationale", &self.rationale_choices, self.rationale_label, self.answer_label),
        ] {
            let count = choices.len();
            let miscounted = (count != CHOICES)
                .then(|| format!("found {count}; give exactly {CHOICES} choices"));
            note(&format!("{name}_choices"), miscounted);
            for (index, choice) in choices.iter().enumerate() {
                if let Some(fault) = sentence_fault(choice, objects) {
                    note(&format!("{name}_choices[{index}]"), Some(fault));
                }
            }
            let mislabelled = match (label, other_label) {
                (Some(Whole(label)), _) if label as usize >= CHOICES => {
                    Some(format!("{label} is not a choice; use 0 to {}", CHOICES - 1))
                }
                (None, Some(_)) => Some("is missing; give both labels or neither".into()),
                _ => None,
            };
            note(&format!("{name}_label"), mislabelled);
        }
        note(
            "evidence_object",
            self.evidence_object.and_then(|index| index_fault(index.0, objects)),
        );
        faults
    }
}

fn path_fault(path: &str) -> Option<String> {
    let inside = Path::new(path)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    (path.is_empty() || !inside)
        .then(|| format!("{path:?} must be a relative path inside vcr1images/"))
}

fn index_fault(index: u32, objects: usize) -> Option<String> {
    (index as usize >= objects).then(|| {
        format!("tag {index} is out of range: `objects` has {objects} entries, counted from 0")
    })
}

pub(crate) fn sentence_fault(sentence: &Sentence, objects: usize) -> Option<String> {
    let length = sentence.tokens().len().max(sentence.tagged().len());
    if length == 0 {
        Some("is empty; give at least one word".into())
    } else if length > MAX_WORDS {
        Some(format!("{length} words; the limit is {MAX_WORDS}"))
    } else if sentence.tokens().any(|token| token == Token::Tag(&[])) {
        Some("has an empty tag; name an object or remove the tag".into())
    } else {
        sentence.tagged().iter().find_map(|&index| index_fault(index, objects))
    }
}

/// Parses one JSON value, naming the field in which parsing stopped.
pub(crate) fn parse_json<T: DeserializeOwned>(json: &[u8], file: &Path) -> Result<T, Problem> {
    let json = crate::files::without_bom(json);
    let error = match serde_json::from_slice(json) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let message = match error.is_eof() {
        true => "the JSON is cut off; copy or download the file again".into(),
        false => error.to_string().replace(" at line 1 column ", " at column "),
    };
    // Tracking the path is slow, so only a failure pays for it.
    let tracked =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json));
    let field = tracked.err().map(|error| error.path().to_string());
    Err(Problem {
        field: field.filter(|path| path != "." && path != "?"),
        ..Problem::new(file, message)
    })
}
