//! A question of a plain dataset: text, an image, and any number of choices.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::{self, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::json::parse_line;
use super::rules::{UNPAIRED, label_fault, objects_fault, path_fault, sentence_fault};
use super::{Boxes, Id, Labels, Record};
use crate::dataset::detections::{Detections, Object};
use crate::dataset::sentence::Whole;
use crate::{Problem, Sentence};

/// How many answers a question may have, and how many rationales.
pub const CHOICES: RangeInclusive<usize> = 2..=16;
/// Cells per side of the grid.
pub const GRID: usize = 3;

/// The only keys that are read.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object, one per line")]
struct Line {
    id: Id,
    image: String,
    question: Text,
    answers: Vec<Text>,
    answer: Option<Whole>,
    rationales: Option<Vec<Text>>,
    rationale: Option<Whole>,
    objects: Option<Vec<Object>>,
}

/// Text, which may have been saved as a number.
#[derive(serde::Serialize)]
pub struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor).map(Self)
    }
}

struct TextVisitor;

impl de::Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"text, such as "Why is [0] here?""#)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

/// Whether a line is a plain dataset's and not VCR's; `None` if it says neither.
pub fn is_plain(json: &[u8]) -> Option<bool> {
    #[derive(Deserialize)]
    struct Keys {
        answer_choices: Option<IgnoredAny>,
        img_fn: Option<IgnoredAny>,
        answers: Option<IgnoredAny>,
        image: Option<IgnoredAny>,
    }
    // A file with CR alone between its lines should be told so.
    let first = json.split(|&byte| byte == b'\r').next()?;
    let keys: Keys = parse_line(first, Path::new(""), 0).ok()?;
    let is_vcr = keys.answer_choices.or(keys.img_fn).is_some();
    (is_vcr || keys.answers.or(keys.image).is_some()).then_some(!is_vcr)
}

pub fn parse(
    json: &[u8],
    detections: &Detections,
    file: &Path,
    line: usize,
) -> Result<Record, Vec<Problem>> {
    let raw: Line = parse_line(json, file, line)?;
    let img_fn = raw.image.replace('\\', "/");
    let objects = raw.objects.as_deref().or_else(|| detections.of(&img_fn));
    let names: Vec<_> = objects.into_iter().flatten().map(|object| object.name.clone()).collect();
    let sentences = |texts: &[Text]| {
        Vec::from_iter(texts.iter().map(|text| Sentence::typed(&text.0, !names.is_empty())))
    };
    let (question, answers) =
        (Sentence::typed(&raw.question.0, !names.is_empty()), sentences(&raw.answers));
    let rationales = sentences(raw.rationales.as_deref().unwrap_or_default());

    let mut problems = Vec::new();
    let mut note = |field: &str, fault: Option<String>| {
        problems.extend(fault.map(|fault| Problem::new(file, fault).on_line(line).in_field(field)));
    };
    note("image", path_fault(&raw.image, "the dataset's folder"));
    note("objects", objects_fault(&names));
    note("question", sentence_fault(&question, names.len()));
    let has_rationales = !rationales.is_empty() || raw.rationale.is_some();
    let tasks = [("answer", &answers, raw.answer), ("rationale", &rationales, raw.rationale)];
    for (name, choices, label) in tasks.into_iter().take(1 + usize::from(has_rationales)) {
        if !CHOICES.contains(&choices.len()) {
            let fault = format!(
                "found {}; give {} to {} choices",
                choices.len(),
                CHOICES.start(),
                CHOICES.end()
            );
            note(&format!("{name}s"), Some(fault));
            continue;
        }
        for (index, choice) in choices.iter().enumerate() {
            note(&format!("{name}s[{index}]"), sentence_fault(choice, names.len()));
        }
        let unpaired =
            (label.is_none() && raw.answer.or(raw.rationale).is_some()).then(|| UNPAIRED.into());
        note(name, label_fault(label, choices.len()).or(unpaired));
    }
    if !problems.is_empty() {
        return Err(problems);
    }
    let (boxes, objects) = match objects {
        Some(objects) => {
            (Boxes::Listed(objects.iter().map(|object| object.corners).collect()), names)
        }
        None => (Boxes::Grid, vec!["region".into(); GRID * GRID]),
    };
    let rationale = raw.rationale.map_or(0, |label| label.0 as usize);
    Ok(Record {
        line,
        annot_id: raw.id.into(),
        image_number: None,
        img_fn,
        metadata_fn: String::new(),
        objects,
        question,
        answer_choices: answers,
        rationale_choices: rationales,
        labels: raw.answer.map(|label| Labels { answer: label.0 as usize, rationale }),
        evidence: None,
        boxes,
    })
}
