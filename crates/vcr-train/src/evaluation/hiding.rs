//! What a model makes of each question without one of its objects, for each object in turn.

use anyhow::Result;
use burn::prelude::*;
use vcr_models::Backbone;

use super::inference::Inference;
use crate::Verdict;

/// For each annotated object that a question's model sees, Q→A and QA→R without it.
pub type Hidden = Vec<[Verdict; 2]>;

impl<B: Backend, M: Backbone<B>> Inference<'_, B, M> {
    /// For every question. `most` is how many objects the model sees.
    pub fn without_each_object(&self, most: usize) -> Result<Vec<Hidden>> {
        let records = self.loader.examples.split().records();
        let counts = Vec::from_iter(records.iter().map(|record| record.objects.len().min(most)));
        let mut hidden = vec![Hidden::new(); records.len()];
        for object in 0..counts.iter().copied().fold(0, usize::max) {
            let questions = Vec::from_iter((0..records.len()).filter(|&at| counts[at] > object));
            let groups = self.loader.planner.inference_batches_of(questions.clone());
            let verdicts = self.judge_batches(
                &format!("hiding object {object} in"),
                &groups,
                |input, group, _| {
                    // The whole image comes first in a list of objects.
                    Ok(input.without_objects(&vec![Some(1 + object); group.len()]))
                },
            )?;
            for (question, verdicts) in questions.into_iter().zip(verdicts) {
                hidden[question].push(verdicts.map(|verdict| Verdict { maps: None, ..verdict }));
            }
        }
        Ok(hidden)
    }
}
