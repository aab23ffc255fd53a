//! Which of a published file's columns holds what.

use std::collections::{BTreeMap, BTreeSet};

use super::vcr;

/// Our keys, each with what the known layouts call it. The first that a file has is taken.
const KEYS: [(&str, &[&str]); 18] = [
    ("id", &["id", "question_id", "index"]),
    ("image", &["image", "image_path"]),
    ("question", &["question"]),
    ("hint", &["hint"]),
    ("answers", &["choices", "answers", "options"]),
    ("answer", &["answer"]),
    ("answer_index", &["answer_index", "correct_choice_idx"]),
    ("answer_letter", &["answer_letter"]),
    ("answer_text", &["answer_text"]),
    ("rationales", &["rationales"]),
    ("rationale", &["rationale"]),
    ("rationale_index", &["rationale_index"]),
    ("rationale_letter", &["rationale_letter"]),
    ("rationale_text", &["rationale_text"]),
    ("explanations", &["explanations", "explanation", "solution"]),
    ("objects", &["objects"]),
    ("evidence_objects", &["evidence_objects"]),
    ("coco_id", &[]),
];
/// After a task's name, these give the keys of its label.
pub const LABEL_ENDINGS: [&str; 4] = ["", "_index", "_letter", "_text"];

pub struct Columns {
    /// What the user has named. An empty list says that no column is to be read.
    named: BTreeMap<&'static str, Vec<String>>,
    /// Every column of the file so far.
    seen: BTreeSet<String>,
    found: BTreeMap<&'static str, Vec<String>>,
}

impl Columns {
    /// Each of `named` is one of our keys, with a column or several between commas.
    pub fn new(named: &[(String, String)]) -> Result<Self, String> {
        let keys = KEYS.map(|key| key.0);
        let pair = |(ours, theirs): &(String, String)| {
            let key = keys.into_iter().find(|key| key == ours).ok_or_else(|| {
                format!(
                    "--column {ours}={theirs} names no key of ours; choose from {}",
                    keys.join(", ")
                )
            })?;
            let columns = theirs.split(',').map(str::trim).filter(|name| !name.is_empty());
            Ok((key, columns.map(String::from).collect()))
        };
        let named = named.iter().map(pair).collect::<Result<_, String>>()?;
        Ok(Self { named, seen: BTreeSet::new(), found: BTreeMap::new() })
    }

    /// For the next file.
    pub fn forget(&mut self) {
        self.seen.clear();
    }

    pub fn see<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        let new = Vec::from_iter(names.filter(|name| !self.seen.contains(*name)).cloned());
        if !new.is_empty() {
            self.seen.extend(new);
            self.found = self.recognised();
        }
    }

    fn recognised(&self) -> BTreeMap<&'static str, Vec<String>> {
        let is_free = |column: &&String| !self.named.values().flatten().any(|own| own == *column);
        let find = |name: &str| {
            self.seen.iter().filter(is_free).find(|own| own.eq_ignore_ascii_case(name)).cloned()
        };
        let series = |names: &mut dyn Iterator<Item = String>| {
            Vec::from_iter(names.map_while(|name| find(&name)))
        };
        let mut found = BTreeMap::new();
        for (key, names) in KEYS {
            found
                .extend(names.iter().find_map(|name| find(name)).map(|column| (key, vec![column])));
        }
        let letters = series(&mut ('A'..='Z').map(String::from));
        if letters.len() > 1 && !found.contains_key("answers") {
            // VLMEvalKit's layout.
            found.insert("answers", letters);
            found
                .remove("answer")
                .into_iter()
                .for_each(|column| _ = found.insert("answer_letter", column));
        }
        for (key, name) in [("answers", "answer"), ("rationales", "rationale")] {
            let numbered = series(&mut (0..).map(|number| format!("{name}_{number}")));
            if numbered.len() > 1 {
                found.entry(key).or_insert(numbered);
            }
        }
        if find("lecture").is_some() {
            // ScienceQA's label is a place, also where its choices are numbers.
            found
                .remove("answer")
                .into_iter()
                .for_each(|column| _ = found.insert("answer_index", column));
        }
        if find("difficult_direct_answer").or(find("correct_choice_idx")).is_some() {
            // A-OKVQA's rationales are all right, and its own files name COCO's images by number.
            found
                .remove("rationales")
                .into_iter()
                .for_each(|column| _ = found.insert("explanations", column));
            if !found.contains_key("image") {
                found.extend(find("image_id").map(|column| ("coco_id", vec![column])));
            }
        }
        for task in ["answer", "rationale"] {
            let is_label =
                |key: &str| LABEL_ENDINGS.iter().any(|ending| key == format!("{task}{ending}"));
            if self.named.keys().any(|key| is_label(key)) {
                found.retain(|key, _| !is_label(key));
            }
        }
        found.extend(self.named.clone());
        // Without choices to point at, a `rationale` is a reason in free text.
        if !found.contains_key("rationales")
            && let Some(column) = found.remove("rationale")
        {
            found.entry("explanations").or_insert(column);
        }
        found.retain(|_, columns| !columns.is_empty());
        found
    }

    /// The columns of one of our keys.
    pub fn of(&self, key: &str) -> &[String] {
        self.found.get(key).map_or(&[], Vec::as_slice)
    }

    /// Whether one of our keys has this name, or reads this column.
    pub fn is_taken(&self, name: &str) -> bool {
        KEYS.iter().any(|key| key.0 == name) || self.found.values().flatten().any(|own| own == name)
    }

    pub fn is_vcr(&self) -> bool {
        self.named.is_empty() && self.seen.contains("annotations") && self.seen.contains("img_fn")
    }

    /// Whether the choices may be in the question's text, as they are in MMStar.
    pub fn has_choices_in_question(&self) -> bool {
        self.of("answers").is_empty() && self.seen.contains("l2_category")
    }

    pub fn check(&self) -> Result<(), String> {
        if self.is_vcr() {
            let missing = vcr::COLUMNS.into_iter().find(|&name| !self.seen.contains(name));
            return missing.map_or(Ok(()), |name| {
                Err(format!("has no column `{name}`, which VCR needs. {}", self.list()))
            });
        }
        if self.seen.contains("question_tokens") || self.seen.contains("answer_choices") {
            return Err("has VCR's questions without their images; name the folder that has `image_examples` or `vcr1images` too".into());
        }
        if let Some(name) = self.named.values().flatten().find(|name| !self.seen.contains(*name)) {
            return Err(format!("has no column `{name}`. {}", self.list()));
        }
        for (key, is_known) in [
            ("question", false),
            ("image", !self.of("coco_id").is_empty()),
            ("answers", self.has_choices_in_question()),
        ] {
            if self.of(key).is_empty() && !is_known {
                return Err(format!(
                    "has no column that is known to hold the {key}. {}",
                    self.advice(key)
                ));
            }
        }
        Ok(())
    }

    fn list(&self) -> String {
        format!(
            "Its columns are {}",
            Vec::from_iter(self.seen.iter().map(String::as_str)).join(", ")
        )
    }

    pub fn advice(&self, key: &str) -> String {
        format!("{}; name one with --column {key}=NAME", self.list())
    }

    /// For each field that a record's problem can name, the column that it came from.
    pub fn by_field(&self) -> BTreeMap<String, String> {
        if self.is_vcr() {
            return vcr::FIELDS
                .iter()
                .map(|&(field, column)| (field.into(), column.into()))
                .collect();
        }
        let mut columns = BTreeMap::new();
        for (key, names) in &self.found {
            columns.insert(key.to_string(), names.join(","));
            // A label's problem is named after its task, and after the key that we write it under.
            if let Some((task @ ("answer" | "rationale"), _)) =
                key.split_once('_').or(Some((key, "")))
            {
                columns.extend(
                    [task.into(), format!("{task}_index")].map(|field| (field, names.join(","))),
                );
            }
        }
        columns
    }
}
