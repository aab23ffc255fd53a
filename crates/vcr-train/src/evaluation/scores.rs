//! Accuracy, and what the attention maps say.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vcr_data::{Split, leaderboard};

use super::verdict::top;
use crate::{Evaluation, Judged, Verdict};

/// The scores of one split. Shares are fractions.
///
/// `c^{A+}` and `c^{R+}` are the maps of the correct answer and the correct rationale.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// How many questions were scored.
    pub questions: usize,
    /// Q→A: the answer is right.
    pub q_a: f64,
    /// QA→R: the rationale is right, given the correct answer. NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub qa_r: f64,
    /// Q→AR: both are right. NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub q_ar: f64,
    /// How many picks were between equal probabilities. The first counts.
    pub ties: usize,
    /// The mean of `c^{A+}·c^{R+}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
    /// The same between a correct choice and the other task's wrong ones. If it is as high, the
    /// maps agree without depending on the choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement_wrong: Option<f64>,
    /// How often the evidence tops `c^{A+}`, where the data names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<f64>,
    /// The mean entropy of `c^{A+}` and `c^{R+}`, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entropy: Option<f64>,
    /// Their mean weight on the whole image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_image: Option<f64>,
}

fn absent() -> f64 {
    f64::NAN
}

pub(super) fn is_absent(share: &f64) -> bool {
    share.is_nan()
}

/// A share, unless the data has no rationales for it.
pub(crate) fn present(share: f64) -> Option<f64> {
    Some(share).filter(|share| !is_absent(share))
}

/// Scores any tool's leaderboard file against a labelled split.
pub fn score_file(file: &Path, data: &Path, split: &str) -> Result<Scores> {
    let split = Split::read(data, split)?;
    split.warnings().iter().for_each(|warning| warning!("{warning}"));
    let labels = split.labels()?;
    let verdicts: Vec<_> = (leaderboard::read_probabilities(file, &split)?.iter().zip(labels))
        .map(|(row, labels)| {
            [0, 1 + labels.answer].map(|group| row.groups.get(group).cloned().unwrap_or_default())
        })
        .map(|tasks| tasks.map(|probabilities| Verdict { probabilities, maps: None }))
        .collect();
    Ok(Evaluation::new(&split, verdicts)?.scores)
}

impl Scores {
    /// What checkpoints are chosen by: Q→AR, then Q→A plus QA→R.
    pub(crate) fn selection_metric(&self) -> (f64, f64) {
        (self.headline(), self.q_a + present(self.qa_r).unwrap_or(0.0))
    }

    /// Q→AR or, without rationales, Q→A.
    pub(crate) fn headline(&self) -> f64 {
        present(self.q_ar).unwrap_or(self.q_a)
    }

    pub(crate) fn new(questions: &[Judged]) -> Self {
        let share = |hit: fn([bool; 2]) -> bool| {
            questions.iter().filter(|question| hit(question.hits())).count() as f64
                / questions.len() as f64
        };
        let verdicts =
            questions.iter().flat_map(|question| [&question.answers, &question.rationales]);
        let attention: Vec<_> = questions.iter().filter_map(Attention::of).collect();
        let has_rationales = questions.iter().any(Judged::has_rationales);
        let of_rationales = |hit| if has_rationales { share(hit) } else { absent() };
        Self {
            questions: questions.len(),
            q_a: share(|[answer, _]| answer),
            qa_r: of_rationales(|[_, rationale]| rationale),
            q_ar: of_rationales(|[answer, rationale]| answer && rationale),
            ties: verdicts.filter(|verdict| is_tied(&verdict.probabilities)).count(),
            agreement: mean(attention.iter().map(Attention::agreement)),
            agreement_wrong: mean(attention.iter().flat_map(Attention::wrong_agreements)),
            evidence: mean(attention.iter().filter_map(Attention::finds_evidence).map(f64::from)),
            entropy: mean(attention.iter().flat_map(Attention::correct).map(entropy)),
            whole_image: mean(attention.iter().flat_map(Attention::correct).map(|map| map[0])),
        }
    }
}

impl Judged {
    /// `c^{A+}·c^{R+}`, if the model has attention.
    pub fn agreement(&self) -> Option<f64> {
        Attention::of(self).map(|attention| attention.agreement())
    }
}

struct Attention<'a> {
    answers: &'a [Vec<f64>],
    rationales: &'a [Vec<f64>],
    question: &'a Judged,
}

impl<'a> Attention<'a> {
    fn of(question: &'a Judged) -> Option<Self> {
        let (answers, rationales) =
            (question.answers.maps.as_ref()?, question.rationales.maps.as_ref()?);
        Some(Self { answers, rationales, question })
    }

    fn correct(&self) -> [&[f64]; 2] {
        [&self.answers[self.question.answer_label], &self.rationales[self.question.rationale_label]]
    }

    fn agreement(&self) -> f64 {
        let [answer, rationale] = self.correct();
        dot(answer, rationale)
    }

    fn wrong_agreements(&self) -> impl Iterator<Item = f64> {
        let [answer, rationale] = self.correct();
        let sides = [
            (self.answers, self.question.answer_label, rationale),
            (self.rationales, self.question.rationale_label, answer),
        ];
        sides.into_iter().flat_map(|(maps, label, target)| {
            (0..maps.len())
                .filter(move |&choice| choice != label)
                .map(move |choice| dot(&maps[choice], target))
        })
    }

    fn finds_evidence(&self) -> Option<bool> {
        // The whole image comes before the annotated objects.
        Some(top(self.correct()[0]) == self.question.evidence_object? + 1)
    }
}

fn is_tied(values: &[f64]) -> bool {
    let best = top(values);
    values.iter().skip(best + 1).any(|value| *value == values[best])
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(p, q)| p * q).sum()
}

fn entropy(map: &[f64]) -> f64 {
    map.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).sum()
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then_some(sum / count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attention_scores_follow_their_definitions() {
        let folder = tempfile::tempdir().unwrap();
        let choices = [["a"], ["b"], ["c"], ["d"]];
        let record = serde_json::json!({
            "annot_id": "0", "img_fn": "i", "metadata_fn": "m", "objects": ["cup", "cup"], "question": ["?"],
            "answer_choices": choices, "rationale_choices": choices,
            "answer_label": 1, "rationale_label": 2, "evidence_object": 1,
        });
        std::fs::write(folder.path().join("val.jsonl"), record.to_string()).unwrap();
        let verdict = |probabilities: [f64; 4], label: usize, correct: [f64; 3]| {
            let mut maps = vec![vec![1.0, 0.0, 0.0]; 4];
            maps[label] = correct.to_vec();
            Verdict { probabilities: probabilities.to_vec(), maps: Some(maps) }
        };
        let verdicts = [[
            verdict([0.1, 0.4, 0.4, 0.1], 1, [0.0, 0.0, 1.0]),
            verdict([0.4, 0.1, 0.4, 0.1], 2, [0.5, 0.0, 0.5]),
        ]];

        let expected = Scores {
            questions: 1,
            q_a: 1.0,
            qa_r: 0.0,
            q_ar: 0.0,
            ties: 2,
            agreement: Some(0.5),
            agreement_wrong: Some(0.25),
            evidence: Some(1.0),
            entropy: Some(std::f64::consts::LN_2 / 2.0),
            whole_image: Some(0.25),
        };
        assert_eq!(
            Evaluation::new(&Split::read(folder.path(), "val").unwrap(), verdicts.to_vec())
                .unwrap()
                .scores,
            expected
        );
    }
}
