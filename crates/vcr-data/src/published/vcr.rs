//! VCR as the hub has it in `Rowan/vcr`: a row for each image, with all its questions.
//!
//! The layout is known only from programs that read it, so every part is checked here. The records'
//! own checks then compare each image with its size and its boxes, and each tag with the objects.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::images::{Image, store};
use super::questions::{other_fields, within_limit};
use super::rows::Row;
use super::{Fault, Line};
use crate::Result;
use crate::dataset::record::rules::path_fault;

pub const COLUMNS: [&str; 7] =
    ["image", "img_fn", "width", "height", "objects", "boxes", "annotations"];
/// The fields of a record, with where they come from.
pub const FIELDS: [(&str, &str); 8] = [
    ("img_fn", "image"),
    ("metadata_fn", "boxes"),
    ("annot_id", "annotations.annot_id"),
    ("question", "annotations.question_tokens"),
    ("answer_choices", "annotations.answer_choice_tokens"),
    ("rationale_choices", "annotations.rationale_choice_tokens"),
    ("answer_label", "annotations.answer_label"),
    ("rationale_label", "annotations.rationale_label"),
];

#[derive(Deserialize)]
struct Annotation {
    annot_id: Value,
    question_tokens: Vec<Token>,
    answer_choice_tokens: Vec<Vec<Token>>,
    rationale_choice_tokens: Vec<Vec<Token>>,
    answer_label: Option<f64>,
    rationale_label: Option<f64>,
    objects: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(try_from = "RawToken")]
struct Token(Value);

#[derive(Deserialize)]
struct RawToken {
    kind: String,
    text: Option<String>,
    object_indices: Option<Vec<u32>>,
}

impl TryFrom<RawToken> for Token {
    type Error = String;

    fn try_from(RawToken { kind, text, object_indices }: RawToken) -> Result<Self, String> {
        match (&*kind, object_indices.unwrap_or_default()) {
            ("text", indices) if indices.is_empty() => Ok(Self(text.unwrap_or_default().into())),
            ("objects", indices) => Ok(Self(indices.into())),
            ("text", _) => Err("a token of the kind \"text\" has object_indices".into()),
            _ => Err(format!("a token's kind is {kind:?}; expected \"text\" or \"objects\"")),
        }
    }
}

/// A row's questions, each after the number that ends its id. Writes its image and its metadata.
pub fn lines(row: Row, file: usize, out: &Path) -> Result<Vec<(u64, Line)>> {
    let source = [file, row.number];
    let faulty = |fault| Ok(vec![(u64::MAX, Line { source, json: Err(fault) })]);
    let (files, records) = match unpacked(&row) {
        Ok(parts) => parts,
        Err(fault) => return faulty(fault),
    };
    for (name, bytes) in files {
        if !store(&out.join("vcr1images").join(&name), &bytes)? {
            return faulty(("image".into(), format!("another row has another {name:?}")));
        }
    }
    let line = |fields: Map<String, Value>| {
        let number = fields["annot_id"].as_str().and_then(|id| id.rsplit('-').next()?.parse().ok());
        (number.unwrap_or(u64::MAX), Line { source, json: within_limit(fields) })
    };
    Ok(records.into_iter().map(line).collect())
}

/// The order of VCR's own files, which a leaderboard file keeps.
pub fn in_order(mut lines: Vec<(u64, Line)>) -> impl Iterator<Item = Line> {
    lines.sort_by_key(|line| line.0);
    lines.into_iter().map(|line| line.1)
}

type Files = [(String, Vec<u8>); 2];

fn unpacked(row: &Row) -> Result<(Files, Vec<Map<String, Value>>), Fault> {
    let Image::Bytes(image) =
        Image::read(row, &["image".into()]).map_err(|message| ("image".into(), message))?
    else {
        return Err(("image".into(), "does not hold the image's bytes".into()));
    };
    let img_fn: String = cell(row, "img_fn")?;
    if let Some(message) = path_fault(&img_fn, "vcr1images/") {
        return Err((String::new(), format!("its img_fn {message}")));
    }
    let metadata_fn = format!("{}.json", img_fn.rsplit_once('.').map_or(&*img_fn, |parts| parts.0));
    let (objects, mut boxes): (Vec<String>, Vec<Vec<f32>>) =
        (cell(row, "objects")?, cell(row, "boxes")?);
    boxes.iter_mut().for_each(|numbers| numbers.truncate(4));
    let size = [cell::<f64>(row, "width")?, cell(row, "height")?];
    let mut metadata =
        json!({"width": size[0], "height": size[1], "names": objects, "boxes": boxes});
    if let Ok(outlines) = cell::<Vec<Vec<Vec<[f64; 2]>>>>(row, "segms") {
        metadata["segms"] = json!(outlines);
    }

    let mut records = Vec::new();
    for (place, own) in cell::<Vec<Annotation>>(row, "annotations")?.into_iter().enumerate() {
        let sentence =
            |tokens: Vec<Token>| Value::from_iter(tokens.into_iter().map(|token| token.0));
        let choices = |all: Vec<Vec<Token>>| Value::from_iter(all.into_iter().map(sentence));
        let label = |label: Option<f64>| json!(label.filter(|&label| label != -1.0));
        let mut fields = other_fields(&row.fields, |name| COLUMNS.contains(&name));
        fields.extend(
            row.fields["annotations"][place]
                .as_object()
                .into_iter()
                .flat_map(|all| other_fields(all, |_| false)),
        );
        fields.extend(
            [
                ("annot_id", own.annot_id),
                ("img_fn", json!(img_fn)),
                ("metadata_fn", json!(metadata_fn)),
                (
                    "objects",
                    json!(own.objects.as_ref().filter(|own| !own.is_empty()).unwrap_or(&objects)),
                ),
                ("question", sentence(own.question_tokens)),
                ("answer_choices", choices(own.answer_choice_tokens)),
                ("rationale_choices", choices(own.rationale_choice_tokens)),
                ("answer_label", label(own.answer_label)),
                ("rationale_label", label(own.rationale_label)),
            ]
            .map(|(key, value)| (key.into(), value)),
        );
        records.push(fields);
    }
    Ok(([(img_fn, image), (metadata_fn, metadata.to_string().into())], records))
}

fn cell<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T, Fault> {
    serde_path_to_error::deserialize(row.fields.get(column).unwrap_or(&Value::Null)).map_err(
        |error| {
            let path = error.path().to_string();
            (format!("{column}{}", path.trim_end_matches('.')), error.into_inner().to_string())
        },
    )
}
