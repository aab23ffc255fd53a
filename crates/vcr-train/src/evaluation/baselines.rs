//! What can be scored without a model.

use std::collections::{BTreeMap, HashMap};

use vcr_data::{Labels, Record, Sentence};

use crate::Baseline;
use crate::scores::{absent, mean};

/// The choices of one task, with the place of the right one.
type Asked<'a> = (&'a [Sentence], usize);

/// `chance` guesses. `majority` always picks the place, or the text, that is most often right among
/// these very questions. `with_rationales` says of each question whether its second task counts.
pub fn baselines(
    questions: &[(&Record, Labels)],
    with_rationales: &[bool],
) -> BTreeMap<String, Baseline> {
    let answers = Vec::from_iter(
        questions.iter().map(|(record, labels)| (&record.answer_choices[..], labels.answer)),
    );
    let counted =
        || questions.iter().zip(with_rationales).enumerate().filter(|(_, (_, counts))| **counts);
    let rationales = Vec::from_iter(
        counted()
            .map(|(_, ((record, labels), _))| (&record.rationale_choices[..], labels.rationale)),
    );
    let baseline = |credits: fn(&[Asked]) -> Vec<f64>| {
        let (of_answers, of_rationales) = (credits(&answers), credits(&rationales));
        let both =
            counted().zip(&of_rationales).map(|((place, _), credit)| of_answers[place] * credit);
        let [q_a, qa_r, q_ar] =
            [mean(of_answers.iter().copied()), mean(of_rationales.iter().copied()), mean(both)]
                .map(|share| share.unwrap_or_else(absent));
        Baseline { q_a, qa_r, q_ar }
    };
    [("chance".into(), baseline(guessing)), ("majority".into(), baseline(majority))].into()
}

fn guessing(all: &[Asked]) -> Vec<f64> {
    all.iter().map(|(choices, _)| 1.0 / choices.len() as f64).collect()
}

/// Where the favourite is not among a question's choices, it guesses.
fn majority(all: &[Asked]) -> Vec<f64> {
    let credits = |pick: &dyn Fn(&[Sentence]) -> Option<usize>| {
        let credit = |&(choices, label): &Asked| {
            pick(choices).map_or(1.0 / choices.len() as f64, |pick| f64::from(pick == label))
        };
        Vec::from_iter(all.iter().map(credit))
    };
    let place = commonest(all.iter().map(|&(_, label)| label));
    let text = commonest(all.iter().map(|&(choices, label)| choices[label].to_string()));
    let by_place = credits(&|choices| place.filter(|&place| place < choices.len()));
    let by_text =
        credits(&|choices| choices.iter().position(|choice| Some(choice.to_string()) == text));
    if by_text.iter().sum::<f64>() > by_place.iter().sum() { by_text } else { by_place }
}

/// The first of equally common ones, in their own order.
fn commonest<T: Ord + std::hash::Hash>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = HashMap::<T, usize>::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_iter().max_by(|a, b| a.1.cmp(&b.1).then(b.0.cmp(&a.0))).map(|own| own.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_majority_is_a_text_where_the_choices_are_shuffled() {
        let record = |answers: &[&str]| {
            let answers = Vec::from_iter(answers.iter().map(ToString::to_string));
            Record::from_text(Vec::new(), "?", &answers, &[]).unwrap()
        };
        let records = [
            record(&["yes", "no"]),
            record(&["no", "yes"]),
            record(&["no", "yes"]),
            record(&["a", "b", "c", "d"]),
        ];
        let questions = Vec::from_iter(
            records.iter().zip([0, 1, 1, 3].map(|answer| Labels { answer, rationale: 0 })),
        );
        let found = baselines(&questions, &[false; 4]);
        assert_eq!([found["chance"].q_a, found["majority"].q_a], [1.75 / 4.0, 3.25 / 4.0]);
        assert!(found["majority"].qa_r.is_nan());
    }
}
