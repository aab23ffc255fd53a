//! From rows of any layout to the lines of a plain dataset.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use super::choices::{Choices, text_of};
use super::columns::{Columns, LABEL_ENDINGS};
use super::images::{self, Image};
use super::labels::{self, Label};
use super::rows::Row;
use super::{Fault, Line};
use crate::Result;
use crate::dataset::split::lines::MAX_LINE_BYTES;
use crate::dataset::split::rows::value;

const TASKS: [&str; 2] = ["answer", "rationale"];
/// Other columns are kept for `eval --by`, unless a cell is longer than this.
const LONGEST_OTHER_CELL: usize = 200;

/// The questions of a split so far. Only their text is held.
pub struct Questions<'a> {
    root: &'a Path,
    out: &'a Path,
    split: &'a str,
    drafts: Vec<([usize; 2], Result<Draft, Fault>)>,
    /// The image of each row that has its own, by the row's id.
    images: HashMap<String, String>,
    folders: BTreeSet<PathBuf>,
}

/// Of each task.
type Labels = [Option<Label>; 2];

/// A question without what depends on the other rows.
struct Draft {
    json: String,
    labels: Labels,
    /// A path, or the id of the row that has it.
    image: String,
    is_borrowed: bool,
}

impl<'a> Questions<'a> {
    pub fn new(root: &'a Path, out: &'a Path, split: &'a str) -> Self {
        Self {
            root,
            out,
            split,
            drafts: Vec::new(),
            images: HashMap::new(),
            folders: BTreeSet::new(),
        }
    }

    /// `file` is the place of the row's file among the split's.
    pub fn push(&mut self, row: Row, file: usize, columns: &Columns) -> Result<()> {
        let id = text(&row, columns, "id")
            .map(|id| id.unwrap_or(format!("{}-{}", self.split, self.drafts.len())));
        let image = match self.image(&row, columns) {
            Ok(Image::Bytes(bytes)) => {
                let name = images::name_of(&bytes, self.split);
                images::store(&self.out.join(&name), &bytes)?;
                Ok((name, false))
            }
            Ok(Image::Path(path)) => Ok((self.within_root(&path), false)),
            Ok(Image::OfRow(id)) => Ok((id, true)),
            Err(message) => Err(("image".into(), message)),
        };
        if let (Ok(id), Ok((name, false))) = (&id, &image) {
            self.images.insert(whole(id).into(), name.clone());
        }
        let draft = || {
            let ((image, is_borrowed), (mut fields, labels)) = (image?, fields(&row, columns)?);
            fields.insert("id".into(), id?.into());
            Ok(Draft { json: within_limit(fields)?, labels, image, is_borrowed })
        };
        self.drafts.push(([file, row.number], draft()));
        Ok(())
    }

    fn image(&self, row: &Row, columns: &Columns) -> Result<Image, String> {
        let Some(number) = text(row, columns, "coco_id").map_err(|fault| fault.1)? else {
            return Image::read(row, columns.of("image"));
        };
        let split = row.fields.get("split").and_then(Value::as_str).unwrap_or(self.split);
        Ok(Image::Path(format!("{split}2017/{number:0>12}.jpg")))
    }

    /// Notes the folder of an image, which is to be linked.
    fn within_root(&mut self, path: &str) -> String {
        let path = PathBuf::from(path.replace('\\', "/"));
        let path = path.strip_prefix(self.root).unwrap_or(&path);
        if let Some(Component::Normal(top)) =
            path.components().find(|part| *part != Component::CurDir)
        {
            self.folders.insert(top.into());
        }
        path.to_string_lossy().into()
    }

    /// What the paths of images begin with.
    pub fn image_folders(&self) -> impl Iterator<Item = PathBuf> {
        self.folders.iter().cloned()
    }

    /// The error is for labels that could mean either of two things.
    pub fn finish(self) -> Result<Vec<Line>, String> {
        let mut kinds = Vec::new();
        for (task, name) in TASKS.into_iter().enumerate() {
            let all =
                self.drafts.iter().filter_map(|own| own.1.as_ref().ok()?.labels[task].as_ref());
            kinds.push(labels::kind_of(&Vec::from_iter(all), name)?);
        }
        let line = |Draft { mut json, labels, image, is_borrowed }| {
            let mut name = &image;
            if is_borrowed {
                let lent = self.images.get(whole(&image));
                name = lent.ok_or(("image".into(), format!("{image:?} is neither an image, nor a path, nor the id of a row that has one")))?;
            }
            json.pop();
            json += &format!(r#","image":{}"#, Value::from(&**name));
            for ((task, label), &kind) in TASKS.into_iter().zip(labels).zip(&kinds) {
                if let Some(label) = label {
                    let place = label.place(kind).map_err(|message| (task.into(), message))?;
                    json += &format!(r#","{task}_index":{place}"#);
                }
            }
            Ok(json + "}")
        };
        Ok(self
            .drafts
            .into_iter()
            .map(|(source, draft)| Line { source, json: draft.and_then(line) })
            .collect())
    }
}

/// pandas writes 3 as 3.0.
fn whole(id: &str) -> &str {
    id.strip_suffix(".0").unwrap_or(id)
}

/// The text in the first column of `key`.
fn text(row: &Row, columns: &Columns, key: &str) -> Result<Option<String>, Fault> {
    let Some(column) = columns.of(key).first() else { return Ok(None) };
    if row.binaries.iter().any(|binary| binary.0 == *column) {
        return Err((key.into(), "is binary, and not text".into()));
    }
    text_of(row.fields.get(column).unwrap_or(&Value::Null)).map_err(|message| (key.into(), message))
}

/// All of a record but its id, its image and the labels beside it.
fn fields(row: &Row, columns: &Columns) -> Result<(Map<String, Value>, Labels), Fault> {
    let mut fields = other_fields(&row.fields, |name| columns.is_taken(name));
    let mut question = text(row, columns, "question")?.unwrap_or_default();
    let mut labels = [None, None];
    for (task, label) in TASKS.into_iter().zip(&mut labels) {
        let (key, mut given) = (format!("{task}s"), Vec::new());
        for (kind, ending) in LABEL_ENDINGS.into_iter().enumerate() {
            given.extend(
                text(row, columns, &format!("{task}{ending}"))?
                    .map(|text| (text, kind.checked_sub(1))),
            );
        }
        let choices = if task == "answer" && columns.has_choices_in_question() {
            Choices::cut_from(&mut question).map_err(|message| ("question".into(), message))?
        } else {
            Choices::read(row, &key, columns.of(&key)).map_err(|message| (key.clone(), message))?
        };
        // A key that states its kind is surer than one that does not.
        let given = given.into_iter().min_by_key(|(_, kind)| kind.unwrap_or(usize::MAX));
        let choices =
            choices.without_missing(given.as_ref().and_then(|own| labels::letter(&own.0)));
        *label = given.and_then(|(text, kind)| Label::new(text, &choices, kind));
        fields.insert(key, choices.texts());
    }
    // The hint comes second, since a text that is too long loses its end.
    if let Some(hint) =
        text(row, columns, "hint")?.filter(|hint| !["", "nan"].contains(&hint.trim()))
    {
        question = format!("{question}\n{hint}");
    }
    fields.insert("question".into(), question.into());
    for key in ["explanations", "objects", "evidence_objects"] {
        let cells = Vec::from_iter(columns.of(key).iter().filter_map(|name| row.fields.get(name)));
        let list = match &cells[..] {
            [] => continue,
            [Value::String(cell)] => value(key, cell).map_err(|message| (key.into(), message))?,
            [cell] => (*cell).clone(),
            _ => cells.into_iter().cloned().collect(),
        };
        fields.insert(key.into(), list);
    }
    Ok((fields, labels))
}

/// The short texts and the numbers of a row.
pub fn other_fields(
    all: &Map<String, Value>,
    is_taken: impl Fn(&str) -> bool,
) -> Map<String, Value> {
    let is_short = |value: &Value| match value {
        Value::String(text) => text.len() <= LONGEST_OTHER_CELL,
        other => other.is_number() || other.is_boolean(),
    };
    let kept = all.iter().filter(|(name, value)| is_short(value) && !is_taken(name));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The record as JSON. If that is too long, the fault names its longest field.
pub fn within_limit(fields: Map<String, Value>) -> Result<String, Fault> {
    let json = serde_json::to_string(&fields).expect("JSON values can be written");
    if json.len() <= MAX_LINE_BYTES / 2 {
        return Ok(json);
    }
    let sizes = fields.iter().map(|(name, value)| (value.to_string().len(), name));
    let (size, name) = sizes.max().expect("a long record has a field");
    Err((
        name.clone(),
        format!(
            "has {size} bytes; the limit for all of a question's text is {}",
            MAX_LINE_BYTES / 2
        ),
    ))
}
