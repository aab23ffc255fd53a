//! Accuracy, and what the attention maps say.

use std::collections::{BTreeMap, HashMap};

use super::verdict::top;
use crate::scores::{ACCURACIES, absent, mean};
use crate::statistics::{Clusters, share_interval};
use crate::{ScoredQuestion, Scores};

/// What a question is about, as numbers that equal those of others about the same.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shown {
    pub file: usize,
    /// A plain dataset may list other objects in the same file.
    pub objects: usize,
}

impl Scores {
    pub(super) fn new<'a>(all: impl Iterator<Item = (&'a ScoredQuestion, &'a Shown)>) -> Self {
        let (questions, shown): (Vec<_>, Vec<_>) = all.unzip();
        let clusters = Clusters::new(shown.iter().map(|shown| shown.file));
        let tasks = if questions.iter().any(|question| question.has_rationales()) { 3 } else { 1 };
        let (mut shares, mut intervals) = ([absent(); 3], BTreeMap::new());
        for (task, (key, _)) in ACCURACIES.into_iter().enumerate().take(tasks) {
            let mut hits =
                Vec::from_iter(questions.iter().map(|question| question.outcomes()[task]));
            let clusters = clusters.only(|question| !hits[question].is_nan());
            hits.retain(|hit| !hit.is_nan());
            shares[task] = hits.iter().sum::<f64>() / hits.len() as f64;
            intervals
                .extend(share_interval(&hits, &clusters).map(|interval| (key.into(), interval)));
        }
        let verdicts =
            questions.iter().flat_map(|question| [&question.answers, &question.rationales]);
        let with_attention = |(question, shown)| Some((Attention::of(question)?, shown));
        let (attention, shown): (Vec<_>, Vec<_>) =
            questions.iter().copied().zip(shown).filter_map(with_attention).unzip();
        let [q_a, qa_r, q_ar] = shares;
        Self {
            questions: questions.len(),
            q_a,
            qa_r,
            q_ar,
            intervals,
            ties: verdicts.filter(|verdict| verdict.best().len() > 1).count(),
            agreement: mean(attention.iter().map(Attention::agreement)),
            agreement_wrong: mean(attention.iter().flat_map(Attention::wrong_agreements)),
            agreement_other: mean(across_questions(&attention, &shown).into_iter()),
            wrong_object: mean(
                attention.iter().filter_map(Attention::agrees_wrongly).map(f64::from),
            ),
            evidence: mean(attention.iter().filter_map(Attention::finds_evidence).map(f64::from)),
            entropy: mean(attention.iter().flat_map(Attention::correct).map(entropy)),
            whole_image: mean(attention.iter().flat_map(Attention::correct).map(|map| map[0])),
            baselines: BTreeMap::new(),
            explanations: None,
        }
    }
}

impl ScoredQuestion {
    /// `c^{A+}·c^{R+}`, if the model has attention.
    pub fn agreement(&self) -> Option<f64> {
        Attention::of(self).map(|attention| attention.agreement())
    }

    /// Its control: the same between a correct choice and the other task's wrong ones.
    pub(crate) fn agreement_wrong(&self) -> Option<f64> {
        mean(Attention::of(self)?.wrong_agreements())
    }
}

/// The agreement of each question's correct answer with the correct rationale of the question
/// before it that has the same objects.
fn across_questions(attention: &[Attention], shown: &[&Shown]) -> Vec<f64> {
    let mut last = HashMap::new();
    let agree = |(attention, shown): (&Attention, &&Shown)| {
        let [answer, rationale] = attention.correct();
        Some(dot(answer, &last.insert(shown.objects, rationale.to_vec())?))
    };
    attention.iter().zip(shown).filter_map(agree).collect()
}

struct Attention<'a> {
    answers: &'a [Vec<f64>],
    rationales: &'a [Vec<f64>],
    question: &'a ScoredQuestion,
}

impl<'a> Attention<'a> {
    fn of(question: &'a ScoredQuestion) -> Option<Self> {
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

    fn agrees_wrongly(&self) -> Option<bool> {
        let [answer, rationale] = self.correct().map(top);
        Some(!self.finds_evidence()? && answer == rationale)
    }

    fn finds_evidence(&self) -> Option<bool> {
        // The whole image comes before the annotated objects.
        let (evidence, top) = (&self.question.evidence_objects, top(self.correct()[0]));
        (!evidence.is_empty()).then(|| evidence.iter().any(|object| top == object + 1))
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(p, q)| p * q).sum()
}

fn entropy(map: &[f64]) -> f64 {
    map.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).sum()
}

#[cfg(test)]
mod tests {
    use vcr_data::Split;

    use super::*;
    use crate::{Baseline, Evaluation, Verdict};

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
            q_a: 0.5,
            qa_r: 0.5,
            q_ar: 0.25,
            intervals: BTreeMap::new(),
            agreement_other: None,
            wrong_object: Some(0.0),
            ties: 2,
            agreement: Some(0.5),
            agreement_wrong: Some(0.25),
            evidence: Some(1.0),
            entropy: Some(std::f64::consts::LN_2 / 2.0),
            whole_image: Some(0.25),
            baselines: [
                ("chance".into(), Baseline { q_a: 0.25, qa_r: 0.25, q_ar: 0.0625 }),
                ("majority".into(), Baseline { q_a: 1.0, qa_r: 1.0, q_ar: 1.0 }),
            ]
            .into(),
            explanations: None,
        };
        assert_eq!(
            Evaluation::new(&Split::read(folder.path(), "val").unwrap(), verdicts.to_vec())
                .unwrap()
                .scores,
            expected
        );
    }

    #[test]
    fn maps_that_ignore_the_question_agree_across_questions_and_on_the_wrong_object() {
        let question = |top: usize, evidence| {
            let map = Vec::from_iter((0..3).map(|place| f64::from(place == top)));
            let verdict = Verdict { probabilities: vec![1.0, 0.0], maps: Some(vec![map; 2]) };
            ScoredQuestion {
                annot_id: String::new(),
                answer_label: 0,
                rationale_label: 0,
                evidence_objects: vec![evidence],
                explanation: None,
                answers: verdict.clone(),
                rationales: verdict,
            }
        };
        let shown = [0, 1, 0].map(|image| Shown { file: image, objects: image });
        for (tops, other, wrong) in [([1, 1, 2], 0.0, 0.0), ([1, 2, 1], 1.0, 2.0 / 3.0)] {
            let questions = [question(tops[0], 0), question(tops[1], 0), question(tops[2], 1)];
            let scores = Scores::new(questions.iter().zip(&shown));
            assert_eq!(scores.agreement, Some(1.0));
            assert_eq!((scores.agreement_other, scores.wrong_object), (Some(other), Some(wrong)));
        }
    }
}
