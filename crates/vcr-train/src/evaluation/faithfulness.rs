//! Is the attention real? If so, hiding the most attended object hurts more than hiding any.

use anyhow::{Context, Result};
use burn::prelude::*;
use vcr_data::Task;
use vcr_data::files::Fingerprint;
use vcr_models::Backbone;

use super::inference::Inference;
use super::verdict::top;
use crate::scores::is_absent;
use crate::{Evaluation, Scores};

/// How far the accuracy falls when one annotated object is hidden from each task.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Faithfulness {
    /// Without the object that the picked choice attends to most.
    pub most_attended: AccuracyDrops,
    /// Without a random one, the same in every run.
    pub random: AccuracyDrops,
}

/// Accuracy with every object minus accuracy without one, as fractions.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct AccuracyDrops {
    /// Q→A
    pub q_a: f64,
    /// QA→R; NaN if there are no rationales.
    #[serde(skip_serializing_if = "is_absent")]
    pub qa_r: f64,
    /// Q→AR; NaN if there are no rationales.
    #[serde(skip_serializing_if = "is_absent")]
    pub q_ar: f64,
}

/// `whole` is the evaluation with every object.
pub fn faithfulness<B: Backend, M: Backbone<B>>(
    inference: &Inference<B, M>,
    whole: &Evaluation,
) -> Result<Faithfulness> {
    // `choose` gets a question's name and its attention on the annotated objects.
    let drops = |choose: fn(&str, &[f64]) -> usize| {
        let evaluation =
            inference.evaluate_changed("hiding objects in", |input, group, task| {
                let mut hidden = Vec::new();
                // The whole image and the annotated objects have a class, and detections have none.
                for (&question, classes) in group.iter().zip(&input.objects.classes) {
                    let judged = &whole.questions[question];
                    let verdict =
                        if task == Task::Answer { &judged.answers } else { &judged.rationales };
                    let map =
                        verdict.picked_map().context("this backbone has no attention to test")?;
                    let map = &map[1..classes.len()];
                    hidden.push((!map.is_empty()).then(|| 1 + choose(&judged.annot_id, map)));
                }
                Ok(input.without_objects(&hidden))
            })?;
        let (Scores { q_a, qa_r, q_ar, .. }, whole) = (evaluation.scores, &whole.scores);
        anyhow::Ok(AccuracyDrops {
            q_a: whole.q_a - q_a,
            qa_r: whole.qa_r - qa_r,
            q_ar: whole.q_ar - q_ar,
        })
    };
    Ok(Faithfulness {
        most_attended: drops(|_, map| top(map))?,
        random: drops(|name, map| {
            (Fingerprint::default().add(name).number() % map.len() as u64) as usize
        })?,
    })
}
