//! Is the attention real? If so, hiding the most attended object hurts more than hiding any.

use anyhow::{Context, Result};
use burn::prelude::*;
use vcr_data::Task;
use vcr_data::files::Fingerprint;
use vcr_models::Backbone;

use crate::inference::Questions;
use crate::networks::Networks;
use crate::verdict::top;
use crate::{Evaluation, Scores, Verdict};

/// How far the accuracy falls when one annotated object is hidden from each task.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Faithfulness {
    /// Without the object that the picked choice attends to most.
    pub most_attended: Drops,
    /// Without a random one, the same in every run.
    pub random: Drops,
}

/// Accuracy with every object minus accuracy without one, as fractions.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Drops {
    /// Q→A
    pub q_a: f64,
    /// QA→R
    pub qa_r: f64,
    /// Q→AR
    pub q_ar: f64,
}

impl Questions {
    /// `whole` is the evaluation with every object.
    pub fn faithfulness<B: Backend, M: Backbone<B>>(
        &self,
        whole: &Evaluation,
        networks: &Networks<M>,
        device: &B::Device,
    ) -> Result<Faithfulness> {
        // `choose` gets a question's name and its attention on the annotated objects.
        let drops = |choose: fn(&str, &[f64]) -> usize| {
            let groups = self.grouping.inference_batches();
            let load = |group: &[usize]| self.host_batch(group);
            let verdicts = self.for_each_batch::<B, _, _>(
                "hiding objects in",
                &groups,
                device,
                load,
                |group, batch| {
                    let batch = batch.into_backend::<B>(device);
                    let judge =
                        |task, input: &vcr_data::batch::TaskInput<B>| -> Result<Vec<Verdict>> {
                            let hidden = group.iter().map(|&question| {
                                let judged = &whole.questions[question];
                                let verdict = if task == Task::Answer {
                                    &judged.answers
                                } else {
                                    &judged.rationales
                                };
                                let map = &verdict
                                    .picked_map()
                                    .context("this backbone has no attention to test")?[1..];
                                Ok((!map.is_empty()).then(|| 1 + choose(&judged.annot_id, map)))
                            });
                            let hidden = hidden.collect::<Result<Vec<_>>>()?;
                            self.judge(networks, &input.without_objects(&hidden), group, task)
                        };
                    let answers = judge(Task::Answer, &batch.answers)?;
                    let rationales = judge(Task::Rationale(0), &batch.rationales)?;
                    Ok(answers.into_iter().zip(rationales).map(Into::into).collect())
                },
            )?;
            let Scores { q_a, qa_r, q_ar, .. } =
                Evaluation::new(self.examples.split(), verdicts)?.scores;
            let whole = &whole.scores;
            anyhow::Ok(Drops {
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
}
