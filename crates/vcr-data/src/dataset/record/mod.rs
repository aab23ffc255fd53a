//! One question, as a line of a split file holds it.

mod json;
pub(crate) mod plain;
pub(crate) mod rules;

use std::path::Path;

pub(crate) use json::{parse_json, parse_line};
pub(crate) use rules::{COUNTED_FROM_0, object_count_fault, objects_fault, sentence_fault};
use rules::{UNPAIRED, index_fault, label_fault, path_fault};

use crate::dataset::boxes::GRID;
use crate::dataset::detections::Provenance;
use crate::dataset::sentence::Whole;
use crate::{Problem, Sentence};

/// VCR's answers per question, and its rationales per question.
pub const CHOICES: usize = 4;

/// A question about an image, with its choices.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Where it stands in its file, counted from 1.
    pub line: usize,
    /// Its name, unique within the split.
    pub annot_id: String,
    /// The number that ends its `img_id`, by which TAB-VCR's files name the image.
    pub image_number: Option<u64>,
    /// The image, with `/` between folders: under `vcr1images/`, or under a plain dataset's folder.
    pub img_fn: String,
    /// The image's boxes, under `vcr1images/`; empty in a plain dataset.
    pub metadata_fn: String,
    /// The class name of each box.
    pub objects: Vec<String>,
    /// The question.
    pub question: Sentence,
    /// The answers to choose from.
    pub answer_choices: Vec<Sentence>,
    /// The rationales to choose from, if the dataset has any.
    pub rationale_choices: Vec<Sentence>,
    /// The correct choices, unless the split hides them.
    pub labels: Option<Labels>,
    /// The objects that the question is about, if the data names any.
    pub evidence: Vec<usize>,
    /// People's reasons for the correct answer, in free text.
    pub explanations: Vec<Sentence>,
    /// Only questions of one pool lend each other explanations as wrong rationales.
    pub rationale_pool: u32,
    /// Whether its rationales were made from explanations, and are not in its file.
    pub(crate) has_made_rationales: bool,
    pub(crate) boxes: Boxes,
    /// Present if a detector has found those.
    pub(crate) detected: Option<Box<Provenance>>,
    /// For each task, where its label would point if it were a choice's text and not its place.
    pub(crate) labels_as_text: [Option<u8>; 2],
}

/// Where the boxes of a record's objects are.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Boxes {
    MetadataFile,
    /// `[x1, y1, x2, y2]` in pixels of the upright image.
    Listed(Vec<[f32; 4]>),
    /// The record names no objects, so they are the cells of a grid.
    Grid,
}

/// The indices of the correct choices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Labels {
    /// The correct answer.
    pub answer: usize,
    /// The correct rationale; 0 if there are none.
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

impl From<Id> for String {
    fn from(id: Id) -> Self {
        match id {
            Id::Text(text) => text,
            Id::Number(number) => number.to_string(),
        }
    }
}

impl Record {
    pub(crate) fn parse(json: &[u8], file: &Path, line: usize) -> Result<Self, Vec<Problem>> {
        let raw: Line = json::parse_line(json, file, line)?;
        let problems: Vec<_> = (raw.faults().into_iter())
            .map(|(field, message)| Problem::new(file, message).on_line(line).in_field(field))
            .collect();
        if !problems.is_empty() {
            return Err(problems);
        }
        Ok(Self {
            line,
            annot_id: raw.annot_id.into(),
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
            evidence: Vec::from_iter(raw.evidence_object.map(|index| index.0 as usize)),
            explanations: Vec::new(),
            rationale_pool: 0,
            has_made_rationales: false,
            boxes: Boxes::MetadataFile,
            detected: None,
            labels_as_text: [None; 2],
        })
    }

    /// How many answers it has, and how many rationales.
    pub fn choice_counts(&self) -> [usize; 2] {
        [self.answer_choices.len(), self.rationale_choices.len()]
    }

    /// What a written explanation is compared with: its explanations, or else its correct rationale.
    pub fn references(&self) -> &[Sentence] {
        match self.labels {
            Some(Labels { rationale, .. }) if self.explanations.is_empty() => {
                self.rationale_choices.get(rationale..=rationale).unwrap_or_default()
            }
            _ => &self.explanations,
        }
    }

    /// The same about the cells of the grid, which its text cannot tag.
    pub fn on_grid(self) -> Self {
        Self { boxes: Boxes::Grid, objects: vec!["region".into(); GRID * GRID], ..self }
    }

    /// Whether it has no objects but the cells of the grid.
    pub fn is_on_grid(&self) -> bool {
        self.boxes == Boxes::Grid
    }

    /// Its image's name up to the last `@`, which VCR's stills of one clip share.
    pub fn clip(&self) -> &str {
        self.img_fn.rsplit_once('@').map_or(&self.img_fn, |(clip, _)| clip)
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.boxes != Boxes::MetadataFile
    }

    /// What its own file calls one of VCR's fields.
    pub(crate) fn key(&self, of_vcr: &'static str) -> &'static str {
        match of_vcr {
            "annot_id" if self.is_plain() => "id",
            "img_fn" if self.is_plain() => "image",
            "answer_label" if self.is_plain() => "answer",
            _ => of_vcr,
        }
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

        note("img_fn", path_fault(&self.img_fn, "vcr1images/"));
        note("metadata_fn", path_fault(&self.metadata_fn, "vcr1images/"));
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
            let unpaired = (label.is_none() && other_label.is_some()).then(|| UNPAIRED.into());
            note(&format!("{name}_label"), label_fault(label, CHOICES).or(unpaired));
        }
        note(
            "evidence_object",
            self.evidence_object.and_then(|index| index_fault(index.0, objects)),
        );
        faults
    }
}
