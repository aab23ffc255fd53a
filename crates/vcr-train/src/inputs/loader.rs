//! The data loader: a split's examples, in batches that fit the device.

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{Batch, Examples, Padding};

use super::micro_batches::MicroBatchPlanner;
use super::prefetch;
use crate::Settings;
use crate::backend::{Host, faults, is_cpu};
use crate::process::{Progress, signals};

pub struct DataLoader {
    pub examples: Examples,
    pub planner: MicroBatchPlanner,
}

impl DataLoader {
    pub fn new<B: Backend>(examples: Examples, settings: &Settings) -> Self {
        let padding = if is_cpu::<B>() { Padding::Exact } else { Padding::Buckets };
        let examples = examples.with_padding(padding).staged(!is_cpu::<B>());
        let planner = MicroBatchPlanner::new(&examples, &settings.train);
        // Evaluation keeps no graph, so it starts large. Training measures what it can take.
        if !is_cpu::<B>() && settings.fits_micro_batch() {
            planner.fit(usize::MAX);
        }
        Self { planner, examples }
    }

    pub fn host_batches(&self, groups: &[Vec<usize>]) -> Result<Vec<Batch<Host>>> {
        groups.iter().map(|questions| self.host_batch(questions)).collect()
    }

    pub fn host_batch(&self, questions: &[usize]) -> Result<Batch<Host>> {
        Ok(self.examples.batch(questions, &Default::default())?)
    }

    /// Collects one result per question, in the split's order. `load` runs ahead of `run`. If a GPU
    /// runs out of memory, the questions that are left go into smaller groups.
    pub fn for_each_batch<B: Backend, U: Send, T>(
        &self,
        doing: &str,
        groups: &[Vec<usize>],
        device: &B::Device,
        load: impl Fn(&[usize]) -> Result<U> + Sync,
        run: impl Fn(&[usize], U) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let label = format!("{doing} {}", self.examples.split().name());
        let progress = Progress::new(label, groups.iter().map(Vec::len).sum(), "questions");
        // An earlier failure, as of loading the weights, must not pass for one of a batch.
        faults::checked::<B, _>(device, || Ok(()))?;
        let (mut results, mut groups) = (Vec::new(), groups.to_vec());
        loop {
            let mut done = 0;
            let run_all = |loaded: &mut dyn Iterator<Item = Result<U>>| {
                for (questions, loaded) in groups.iter().zip(loaded) {
                    let found = run(questions, loaded?)?;
                    faults::check()?;
                    results.extend(questions.iter().copied().zip(found));
                    progress.advance(questions.len());
                    done += 1;
                    signals::check()?;
                }
                Ok(())
            };
            let outcome = faults::checked::<B, _>(device, || {
                vcr_models::with_fixed_weights(|| {
                    prefetch::<B, _, _, _>(&groups, |group| load(group), run_all)
                })
            });
            match outcome {
                Err(error) if faults::is_out_of_memory(&error) && done < groups.len() => {
                    self.planner.shrink(&groups[done..=done], error)?;
                    faults::release::<B>(device);
                    faults::clear();
                    groups = self.planner.inference_batches_of(groups[done..].concat());
                }
                outcome => break outcome?,
            }
        }
        results.sort_by_key(|result| result.0);
        Ok(results.into_iter().map(|result| result.1).collect())
    }
}
