//! How much a reply depends on each object.

use anyhow::Result;
use burn::prelude::*;
use serde::Serialize;
use vcr_data::Task;
use vcr_data::batch::TaskInput;
use vcr_models::Backbone;

use crate::Verdict;
use crate::evaluation::inference::Inference;

/// Copies of the question in one pass, each without another object.
const COPIES: usize = 8;

/// For each object, how much the picked choice's probability falls without it. Written text has no
/// rival, so it gets the share by which its odds fall.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Effects {
    /// On the answer.
    pub answer: Vec<f64>,
    /// On the rationale, if there is one.
    pub rationale: Option<Vec<f64>>,
}

impl<B: Backend, M: Backbone<B>> Inference<'_, B, M> {
    /// Of the first `objects` on the loader's only question, which has got `verdict` in `task`.
    pub(super) fn effects(
        &self,
        task: Task,
        verdict: &Verdict,
        objects: usize,
    ) -> Result<Vec<f64>> {
        let (is_written, pick) = (verdict.is_of_written_text(), verdict.pick());
        // The whole image comes first in a list of objects. Hiding none gives the value to start from.
        let hidden = Vec::from_iter([None].into_iter().chain((1..=objects).map(Some)));
        let (mut values, one) = (Vec::new(), self.input(&[0], task)?);
        for hidden in hidden.chunks(COPIES) {
            let copies = vec![0; hidden.len()];
            let input = self
                .loader
                .examples
                .task_input_like(&vec![(0, task); hidden.len()], &repeated(&one, hidden.len()))?;
            let input = input.without_objects(hidden);
            if is_written {
                let scores = self.networks.for_task(task).forward(&input).scores;
                values.extend(scores.try_into_data()?.iter::<f64>());
            } else {
                let verdicts = self.judge(&input, &copies, task)?;
                values.extend(verdicts.iter().map(|own| own.probabilities[pick]));
            }
        }
        let fall = |without: &f64| {
            if is_written { 1.0 - (without - values[0]).exp() } else { values[0] - without }
        };
        Ok(values[1..].iter().map(fall).collect())
    }
}

/// The objects and the images of one question, so many times, without encoding them again.
fn repeated<B: Backend>(one: &TaskInput<B>, times: usize) -> TaskInput<B> {
    let mut all = TaskInput::new(one.objects.repeated(times), Vec::new(), one.padding);
    for (name, rows) in &one.image_inputs {
        all.image_inputs.insert(name.clone(), rows.clone().repeat_dim(0, times));
    }
    for (name, grids) in &one.image_grids {
        all.image_grids.insert(name.clone(), grids.repeat(times));
    }
    all
}
