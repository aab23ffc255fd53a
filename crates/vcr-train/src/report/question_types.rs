//! Scores by the kind of question.

use std::collections::BTreeMap;

use vcr_data::files::printable;
use vcr_data::{Record, Token};

use super::tables::Grid;
use super::{Comparison, Trials};
use crate::evaluation::mean;

const QUESTION_WORDS: [&str; 7] = ["why", "what", "where", "how", "who", "which", "when"];
const YES_OR_NO: [&str; 15] = [
    "is", "are", "was", "were", "do", "does", "did", "has", "have", "will", "would", "can",
    "could", "should", "might",
];
const MOST_TYPES: usize = 9;

pub struct QuestionType {
    pub name: String,
    questions: Vec<usize>,
}

impl QuestionType {
    /// The commonest first. If all questions are of one type, its next word tells them apart.
    pub fn all(records: &[Record]) -> Vec<Self> {
        let group = |with_next_word| {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (question, record) in records.iter().enumerate() {
                groups.entry(name(record, with_next_word)).or_default().push(question);
            }
            groups
        };
        let groups = Some(group(false)).filter(|groups| groups.len() > 1);
        let finer = || Some(group(true)).filter(|groups| groups.len() <= MOST_TYPES);
        let groups = groups.or_else(finer).unwrap_or_else(|| group(false));
        let mut types: Vec<_> =
            groups.into_iter().map(|(name, questions)| Self { name, questions }).collect();
        types.sort_by_key(|kind| std::cmp::Reverse(kind.questions.len()));
        types
    }

    /// The mean over seeds of Q→A, QA→R or Q→AR.
    pub fn accuracy(&self, trials: &Trials, task: usize) -> Option<f64> {
        let hits = trials
            .runs
            .iter()
            .flat_map(|run| self.questions.iter().map(|&question| run.hits[question][task]));
        mean(hits.map(f64::from))
    }

    pub fn grid(types: &[Self], comparison: &Comparison) -> Grid {
        let headings = types.iter().map(|kind| format!("{} ({})", kind.name, kind.questions.len()));
        let header = [["Q→A", "QA→R", "Q→AR"][..comparison.accuracies()].join(" / ")]
            .into_iter()
            .chain(headings)
            .collect();
        let rows = comparison.rows.iter().map(|(name, trials)| {
            let percent = |share: Option<f64>| {
                share.map_or("–".into(), |share| format!("{:.1}", 100.0 * share))
            };
            let cells = types.iter().map(|kind| {
                Vec::from_iter(
                    (0..comparison.accuracies()).map(|task| percent(kind.accuracy(trials, task))),
                )
                .join(" / ")
            });
            [name.clone()].into_iter().chain(cells).collect()
        });
        Grid([header].into_iter().chain(rows).collect())
    }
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
        let found: Vec<_> = QuestionType::all(&records)
            .into_iter()
            .map(|kind| (kind.name, kind.questions))
            .collect();
        let expected =
            [("what", vec![0, 3]), ("other", vec![4]), ("why", vec![1]), ("yes/no", vec![2])];
        assert_eq!(found, expected.map(|(name, questions)| (name.to_string(), questions)));
    }
}
