//! Does a model decide through the objects, and does its rationale belong to its answer?

use serde::{Deserialize, Serialize};
use statrs::statistics::{Data, OrderStatistics, RankTieBreaker, Statistics};
use vcr_data::files::Fingerprint;

use super::hiding::Hidden;
use super::verdict::top;
use crate::scores::{is_absent, present};
use crate::statistics::Clusters;
use crate::{ScoredQuestion, Verdict};

/// A smaller change of a probability is rounding.
const NOISE: f64 = 1e-6;

/// The measures of one question, as a study stores them. `None` where one is not defined.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QuestionReasoning {
    /// Without the object that the picked choice attends to most, and without a random one.
    drops: Option<[Drops; 2]>,
    pub consistency: Option<f64>,
    pub follows: Option<f64>,
}

/// What hiding one object from each task costs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Drops {
    /// Of Q→A, QA→R and Q→AR.
    accuracies: [Option<f64>; 3],
    /// Of the picked answer and the picked rationale.
    probabilities: [Option<f64>; 2],
}

impl QuestionReasoning {
    /// `under_each_answer` has the rationales' probabilities, if they could be computed.
    pub fn new(question: &ScoredQuestion, hidden: &Hidden, under_each_answer: &[Vec<f64>]) -> Self {
        let tasks = [&question.answers, &question.rationales];
        let costs = [0, 1].map(|task| {
            let verdict: &Verdict = tasks[task];
            let cost = |without: &[Verdict; 2]| {
                let cost = verdict.probabilities.get(verdict.pick())?
                    - without[task].probabilities[verdict.pick()];
                Some(if cost.abs() < NOISE { 0.0 } else { cost })
            };
            Vec::from_iter(hidden.iter().filter_map(cost))
        });
        let drops = |objects: [usize; 2]| {
            let [answers, rationales] = [0, 1].map(|task| {
                hidden.get(objects[task]).map_or(tasks[task], |own| &own[task]).clone()
            });
            let after = ScoredQuestion { answers, rationales, ..question.clone() }.outcomes();
            Drops {
                accuracies: [0, 1, 2]
                    .map(|score| present(question.outcomes()[score] - after[score])),
                probabilities: [0, 1].map(|task| costs[task].get(objects[task]).copied()),
            }
        };
        let most_attended =
            tasks.map(|verdict| verdict.picked_map().map_or(0, |map| top(&map[1..=hidden.len()])));
        let random =
            Fingerprint::default().add(&question.annot_id).number() % hidden.len().max(1) as u64;
        let picks = Vec::from_iter(under_each_answer.iter().map(|shares| top(shares)));
        Self {
            drops: question
                .answers
                .maps
                .is_some()
                .then(|| [most_attended, [random as usize; 2]].map(drops)),
            consistency: rank_correlation(&costs),
            follows: picks.first().map(|first| f64::from(picks.iter().any(|pick| pick != first))),
        }
    }

    /// How much more the picked answer's probability falls without its top object than without a random one.
    pub fn faithfulness(&self) -> Option<f64> {
        let [most_attended, random] = self.drops?;
        Some(most_attended.probabilities[0]? - random.probabilities[0]?)
    }

    /// The same for Q→A.
    pub fn faithfulness_q_a(&self) -> Option<f64> {
        let [most_attended, random] = self.drops?;
        Some(most_attended.accuracies[0]? - random.accuracies[0]?)
    }
}

/// Spearman's; `None` if a side's values are all the same, or it has none.
fn rank_correlation(sides: &[Vec<f64>; 2]) -> Option<f64> {
    if sides.iter().any(|side| side.iter().all(|value| *value == side[0])) {
        return None;
    }
    let [left, right] = sides.clone().map(|side| Data::new(side).ranks(RankTieBreaker::Average));
    Some(left.iter().covariance(right.iter()) / (left.iter().std_dev() * right.iter().std_dev()))
}

/// A mean over the questions on which a measure is defined.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// At 95 %, allowing for questions that share an image. A single image gives none.
    pub interval: Option<[f64; 2]>,
    pub questions: usize,
}

impl Estimate {
    fn of(values: &[Option<f64>], clusters: &Clusters) -> Option<Self> {
        let defined = Vec::from_iter(values.iter().flatten().copied());
        let interval = clusters.only(|question| values[question].is_some());
        (!defined.is_empty()).then(|| Self {
            mean: defined.iter().mean(),
            interval: interval.mean_interval(&defined),
            questions: defined.len(),
        })
    }
}

/// The measures of a split, as `eval --faithfulness` gives them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reasoning {
    /// Absent for a model without attention.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub faithfulness: Option<Faithfulness>,
    /// The rank correlation, over objects, between what hiding each costs the answer and the rationale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consistency: Option<Estimate>,
    /// How often another given answer makes the model pick another rationale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows: Option<Estimate>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Faithfulness {
    /// Without the object that the picked choice attends to most.
    pub most_attended: MeanDrops,
    /// Without a random one, the same in every run.
    pub random: MeanDrops,
    /// The first less the second, for the picked answer's probability.
    pub gap: Option<Estimate>,
}

/// With every object, less without one, as fractions.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MeanDrops {
    pub q_a: f64,
    /// NaN if there are no rationales.
    #[serde(skip_serializing_if = "is_absent")]
    pub qa_r: f64,
    #[serde(skip_serializing_if = "is_absent")]
    pub q_ar: f64,
    /// Of the picked answer's probability.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<Estimate>,
    /// Of the picked rationale's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rationale: Option<Estimate>,
}

impl Reasoning {
    pub fn new(questions: &[QuestionReasoning], clusters: &Clusters) -> Self {
        let estimate = |read: &dyn Fn(&QuestionReasoning) -> Option<f64>| {
            Estimate::of(&Vec::from_iter(questions.iter().map(read)), clusters)
        };
        let [most_attended, random] = [0, 1].map(|kind| {
            let [q_a, qa_r, q_ar] = [0, 1, 2].map(|score| {
                estimate(&|own| own.drops?[kind].accuracies[score]).map_or(f64::NAN, |own| own.mean)
            });
            let [answer, rationale] =
                [0, 1].map(|task| estimate(&|own| own.drops?[kind].probabilities[task]));
            MeanDrops { q_a, qa_r, q_ar, answer, rationale }
        });
        let gap = estimate(&QuestionReasoning::faithfulness);
        let follows = estimate(&|own| own.follows).map(|own| Estimate {
            interval: own.interval.map(|ends| ends.map(|end| end.max(0.0))),
            ..own
        });
        Self {
            faithfulness: present(random.q_a).map(|_| Faithfulness { most_attended, random, gap }),
            consistency: estimate(&|own| own.consistency),
            follows,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(first: f64) -> Verdict {
        Verdict {
            probabilities: vec![first, 1.0 - first],
            maps: Some(vec![vec![0.4, 0.1, 0.3, 0.2]; 2]),
        }
    }

    fn measured(
        answers: [f64; 3],
        rationales: [f64; 3],
        under_each_answer: &[Vec<f64>],
    ) -> QuestionReasoning {
        let question = ScoredQuestion {
            annot_id: String::new(),
            answer_label: 0,
            rationale_label: 0,
            evidence_objects: Vec::new(),
            answers: verdict(0.75),
            rationales: verdict(0.75),
            explanation: None,
        };
        let hidden = answers
            .into_iter()
            .zip(rationales)
            .map(|(answer, rationale)| [answer, rationale].map(verdict));
        QuestionReasoning::new(&question, &hidden.collect(), under_each_answer)
    }

    #[test]
    fn the_measures_follow_their_definitions() {
        let (first, second) = (vec![0.9, 0.1], vec![0.2, 0.8]);
        let found = measured([0.75, 0.25, 0.625], [0.7, 0.6, 0.7], &[first.clone(), second]);
        let top = found.drops.unwrap()[0];
        assert_eq!(
            (top.probabilities[0], top.accuracies),
            (Some(0.5), [Some(1.0), Some(0.0), Some(1.0)])
        );
        // The ranks are 1, 3, 2 and 1.5, 3, 1.5.
        assert!((found.consistency.unwrap() - 0.75_f64.sqrt()).abs() < 1e-12);
        assert_eq!(found.follows, Some(1.0));

        let opposed = measured([0.1, 0.2, 0.3], [0.3, 0.2, 0.1], &[first.clone(), first]);
        assert_eq!((opposed.consistency, opposed.follows), (Some(-1.0), Some(0.0)));
        let blind = measured([0.75, 0.75 + 1e-8, 0.75], [0.1, 0.2, 0.3], &[]);
        assert_eq!(
            (blind.consistency, blind.faithfulness(), blind.follows),
            (None, Some(0.0), None)
        );
    }
}
