//! A question of a plain dataset: text, an image, and any number of choices.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::{self, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::json::parse_line;
use super::rules::{UNPAIRED, index_fault, label_fault, objects_fault, path_fault, sentence_fault};
use super::{Boxes, Id, Labels, Record};
use crate::dataset::boxes::ImageObjects;
use crate::dataset::detections::Object;
use crate::dataset::sentence::Whole;
use crate::{Problem, Sentence};

/// How many answers a question may have, and how many rationales.
pub const CHOICES: RangeInclusive<usize> = 2..=16;

/// The only keys that are read.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object, one per line")]
struct Line {
    id: Id,
    image: String,
    question: Text,
    answers: Vec<Text>,
    answer: Option<Whole>,
    answer_index: Option<Whole>,
    answer_text: Option<Text>,
    rationales: Option<Vec<Text>>,
    rationale: Option<Whole>,
    rationale_index: Option<Whole>,
    rationale_text: Option<Text>,
    objects: Option<Vec<Object>>,
    explanations: Option<Texts>,
    evidence_objects: Option<Vec<Whole>>,
    rationale_pool: Option<Whole>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Texts {
    One(Text),
    Several(Vec<Option<Text>>),
}

impl Texts {
    /// Without the blank ones, which tables have for a gap.
    fn filled(&self) -> Vec<&str> {
        let mut texts = match self {
            Self::One(text) => vec![&*text.0],
            Self::Several(texts) => texts.iter().flatten().map(|text| &*text.0).collect(),
        };
        texts.retain(|text| !text.trim().is_empty());
        texts
    }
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
    ImageObjects { lines, allows_grid }: &ImageObjects,
    file: &Path,
    line: usize,
) -> Result<Record, Vec<Problem>> {
    let raw: Line = parse_line(json, file, line)?;
    let img_fn = raw.image.replace('\\', "/");
    let entry = lines.0.get(&img_fn).filter(|_| raw.objects.is_none());
    let objects = raw.objects.as_ref().or(entry.map(|entry| &entry.objects));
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
    if objects.is_none() && !allows_grid {
        let fault =
            "has no line in objects.jsonl, as the other images have; run `detect --data` again";
        note("image", Some(format!("{img_fn:?} {fault}")));
    }
    let rationale_texts = raw.rationales.as_deref().unwrap_or_default();
    let [answer, rationale] = [
        ("answer", &raw.answers[..], [raw.answer, raw.answer_index], &raw.answer_text),
        ("rationale", rationale_texts, [raw.rationale, raw.rationale_index], &raw.rationale_text),
    ]
    .map(|(name, choices, places, text)| {
        label(choices, places, text.as_ref())
            .map_err(|fault| note(name, Some(fault)))
            .unwrap_or(Some(Whole(0)))
    });
    note("question", sentence_fault(&question, names.len()));
    let explanations = raw.explanations.iter().flat_map(Texts::filled);
    let explanations =
        Vec::from_iter(explanations.map(|text| Sentence::typed(text, !names.is_empty())));
    for (index, explanation) in explanations.iter().enumerate() {
        note(&format!("explanations[{index}]"), sentence_fault(explanation, names.len()));
    }
    let evidence = BTreeSet::from_iter(raw.evidence_objects.iter().flatten().map(|index| index.0));
    note("evidence_objects", evidence.last().and_then(|&last| index_fault(last, names.len())));
    let has_rationales = !rationales.is_empty() || rationale.is_some();
    let tasks = [("answer", &answers, answer), ("rationale", &rationales, rationale)];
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
        let unpaired = (label.is_none() && answer.or(rationale).is_some()).then(|| UNPAIRED.into());
        note(name, label_fault(label, choices.len()).or(unpaired));
    }
    if !problems.is_empty() {
        return Err(problems);
    }
    let boxes = objects.into_iter().flatten().map(|object| object.corners).collect();
    let as_text = |label: Option<Whole>, choices: &[Text]| {
        let number = f64::from(label?.0);
        choices.iter().position(|text| text.0.trim().parse() == Ok(number)).map(|place| place as u8)
    };
    let rationale = rationale.map_or(0, |label| label.0 as usize);
    let record = Record {
        line,
        annot_id: raw.id.into(),
        image_number: None,
        img_fn,
        metadata_fn: String::new(),
        objects: names,
        question,
        answer_choices: answers,
        rationale_choices: rationales,
        labels: answer.map(|label| Labels { answer: label.0 as usize, rationale }),
        evidence: evidence.into_iter().map(|index| index as usize).collect(),
        explanations,
        rationale_pool: raw.rationale_pool.map_or(0, |pool| pool.0),
        has_made_rationales: false,
        boxes: Boxes::Listed(boxes),
        detected: entry.and_then(|entry| entry.detected.clone()).map(Box::new),
        labels_as_text: [
            as_text(raw.answer, &raw.answers),
            as_text(raw.rationale, rationale_texts),
        ],
    };
    Ok(if objects.is_some() { record } else { record.on_grid() })
}

/// The right choice, from the one key that gives its place or its text.
fn label(
    choices: &[Text],
    places: [Option<Whole>; 2],
    text: Option<&Text>,
) -> Result<Option<Whole>, String> {
    match (places, text) {
        ([place, None] | [None, place], None) => Ok(place),
        ([None, None], Some(Text(text))) => {
            let place = choices.iter().position(|choice| choice.0.trim() == text.trim());
            let place = place.ok_or(format!("the text {text:?} is none of the choices"))?;
            Ok(Some(Whole(place as u32)))
        }
        _ => Err("is given under more than one key; keep one".into()),
    }
}
