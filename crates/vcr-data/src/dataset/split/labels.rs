//! Labels that are each valid, but together show that they mean something other than a place.

use std::path::Path;

use crate::dataset::record::COUNTED_FROM_0;
use crate::{Problem, Record};

/// Among so many questions, it is no accident if the first choice is never right.
const ENOUGH_QUESTIONS: usize = 10;

/// `problems` are those of the other records. Leaving them out would not make the rest right.
pub fn check(records: &[Record], problems: &[Problem], path: &Path) -> Result<(), Problem> {
    for (task, name) in ["answer", "rationale"].into_iter().enumerate() {
        let labelled = records.iter().filter_map(|record| {
            let labels = record.labels?;
            Some((record, [labels.answer, labels.rationale][task]))
        });
        let is_one_past = |problem: &&Problem| {
            problem.message.ends_with(COUNTED_FROM_0)
                && problem.field.as_ref().is_some_and(|own| own.starts_with(name))
        };
        let one_past = Vec::from_iter(problems.iter().filter(is_one_past));
        if let Some(&first) = one_past.first()
            && (one_past.len() > 1 || records.len() >= ENOUGH_QUESTIONS)
            && labelled.clone().all(|(_, label)| label > 0)
        {
            let message = "no label is 0, and this one is past the last choice, so they seem to count from 1; subtract 1 from each";
            return Err(Problem { message: message.into(), ..first.clone() });
        }

        let as_text = |record: &Record| record.labels_as_text[task].map(usize::from);
        let ambiguous = labelled.clone().find(|&(record, label)| as_text(record) != Some(label));
        if let Some((record, _)) = ambiguous
            && labelled.clone().all(|(record, _)| as_text(record).is_some())
        {
            let message = format!(
                "every label is also the text of one of its choices, so it may mean either; rename the field to `{name}_index` if it is a place, counted from 0, or to `{name}_text`"
            );
            return Err(Problem::new(path, message).on_line(record.line).in_field(name));
        }
    }
    Ok(())
}
