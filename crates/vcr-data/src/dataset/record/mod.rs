//! One question, as a line of a split file holds it.

mod json;
mod rules;

use std::path::Path;

pub(crate) use json::parse_json;
use rules::{index_fault, path_fault};
pub(crate) use rules::{object_count_fault, objects_fault, sentence_fault};

use crate::dataset::sentence::Whole;
use crate::{Problem, Sentence};

/// Answers per question, and rationales per question.
pub const CHOICES: usize = 4;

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
    /// The image, under `vcr1images/`, with `/` between folders.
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
    /// The object that the question is about, if the data names it.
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
    annot_id: Id,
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

/// pandas turns a column of ids that are all digits into numbers.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a name such as \"val-0\"")]
enum Id {
    Text(String),
    Number(u64),
}

impl Record {
    pub(crate) fn parse(json: &[u8], file: &Path, line: usize) -> Result<Self, Vec<Problem>> {
        let raw: Line = parse_json(json, file)
            .or_else(|problem| parse_json(&json::with_nan_as_null(json).ok_or(problem)?, file))
            .map_err(|problem| vec![problem.on_line(line)])?;
        let problems: Vec<_> = (raw.faults().into_iter())
            .map(|(field, message)| Problem::new(file, message).on_line(line).in_field(field))
            .collect();
        if !problems.is_empty() {
            return Err(problems);
        }
        Ok(Self {
            line,
            annot_id: match raw.annot_id {
                Id::Text(text) => text,
                Id::Number(number) => number.to_string(),
            },
            image_number: raw.img_id.and_then(|id| id.as_str()?.rsplit('-').next()?.parse().ok()),
            img_fn: raw.img_fn.replace('\\', "/"),
            metadata_fn: raw.metadata_fn.replace('\\', "/"),
            // A copy has no spare capacity.
            objects: raw.objects.to_vec(),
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
        note("objects", objects_fault(&self.objects));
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
