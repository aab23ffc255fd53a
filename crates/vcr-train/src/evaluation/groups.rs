//! Scores by the kind of question, or by any field of the records.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};
use serde_json::Value;
use vcr_data::files::printable;
use vcr_data::{Record, Split, Token};

use crate::{Evaluation, Scores};

const QUESTION_WORDS: [&str; 7] = ["why", "what", "where", "how", "who", "which", "when"];
const YES_OR_NO: [&str; 15] = [
    "is", "are", "was", "were", "do", "does", "did", "has", "have", "will", "would", "can",
    "could", "should", "might",
];
const MOST_TYPES: usize = 9;

/// Each question's first question word. If all have the same, the next word tells them apart.
pub fn question_types(records: &[Record]) -> Vec<String> {
    let [coarse, fine] = [false, true].map(|with_next_word| {
        Vec::from_iter(records.iter().map(|record| name(record, with_next_word)))
    });
    let count = |names: &[String]| BTreeSet::from_iter(names).len();
    if count(&coarse) == 1 && count(&fine) <= MOST_TYPES { fine } else { coarse }
}

fn name(record: &Record, with_next_word: bool) -> String {
    let word = |token| {
        if let Token::Word(word) = token { printable(&word.to_lowercase()) } else { String::new() }
    };
    let words: Vec<_> = record.question.tokens().map(word).collect();
    match words.iter().position(|word| QUESTION_WORDS.contains(&word.as_str())) {
        _ if YES_OR_NO.contains(&words[0].as_str()) => "yes/no".into(),
        Some(at) => words[at..words.len().min(at + 1 + usize::from(with_next_word))].join(" "),
        None => "other".into(),
    }
}

/// Each question's value of `field`, by its id. `type` is the question word, unless the records
/// have a field of that name.
pub fn groups(split: &Split, field: &str) -> Result<HashMap<String, String>> {
    let (mut values, mut names) = (vec![None; split.records().len()], BTreeSet::new());
    split.read_fields(|question, mut fields| {
        values[question] = fields.remove(field).filter(|value| !value.is_null());
        names.extend(fields.into_iter().map(|field| field.0));
    })?;
    let text = |value: Option<Value>| match value {
        Some(Value::String(text)) => printable(&text),
        // pandas writes 2 as 2.0.
        Some(Value::Number(number)) if number.is_f64() => {
            number.to_string().trim_end_matches(".0").into()
        }
        Some(value) => printable(&value.to_string()),
        None => "(none)".into(),
    };
    let values = if values.iter().any(Option::is_some) {
        values.into_iter().map(text).collect()
    } else {
        ensure!(
            field == "type",
            "no record of {} has a field `{field}`; choose from type, {}",
            split.path().display(),
            Vec::from_iter(names).join(", ")
        );
        question_types(split.records())
    };
    Ok(split.records().iter().map(|record| record.annot_id.clone()).zip(values).collect())
}

impl Evaluation {
    /// The scores of each group of questions, the largest first.
    pub fn by<K: Ord>(&self, group_of: impl Fn(&crate::ScoredQuestion) -> K) -> Vec<(K, Scores)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (question, shown) in self.questions.iter().zip(&self.shown) {
            groups.entry(group_of(question)).or_default().push((question, shown));
        }
        let mut scores: Vec<_> =
            groups.into_iter().map(|(key, all)| (key, Scores::new(all.into_iter()))).collect();
        scores.sort_by_key(|(_, scores)| std::cmp::Reverse(scores.questions));
        scores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_goes_by_its_first_question_word() {
        let questions = [
            "If [0] left, what would happen?",
            "Why so?",
            "Is that why?",
            "WHAT now?",
            "[0] runs?",
        ];
        let records =
            questions.map(|text| Record::from_text(vec!["person".into()], text, &[], &[]).unwrap());
        assert_eq!(question_types(&records), ["what", "why", "yes/no", "what", "other"]);
    }
}
