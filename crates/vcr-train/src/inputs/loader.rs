//! The data loader: a split's examples, in batches that fit the device.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{Batch, Examples, Padding};
use vcr_data::files::Fingerprint;

use super::micro_batches::MicroBatchPlanner;
use super::prefetch;
use crate::Settings;
use crate::backend::{Host, faults, is_cpu};
use crate::process::{Progress, signals};

pub struct DataLoader {
    pub examples: Arc<Examples>,
    pub planner: MicroBatchPlanner,
    /// Whether training must keep to the micro-batches of its settings, whatever memory there is.
    pub has_fixed_passes: bool,
}

impl DataLoader {
    pub fn new<B: Backend>(examples: Examples, settings: &Settings) -> Self {
        let padding = if is_cpu::<B>() { Padding::Exact } else { Padding::Buckets };
        let examples = examples.with_padding(padding).staged(!is_cpu::<B>());
        let planner = MicroBatchPlanner::new(&examples, settings);
        // Evaluation keeps no graph, so it starts large. Training measures what it can take.
        if !is_cpu::<B>() && settings.fits_micro_batch() {
            planner.fit(usize::MAX);
        }
        Self { planner, examples: examples.into(), has_fixed_passes: false }
    }

    /// Parts the questions into those to train on and at least this `share` to validate on. A clip
    /// is in one of the two, and the same one for every seed.
    pub fn hold_out(self, share: f64) -> Result<[Self; 2]> {
        let (split, mut clips) = (self.examples.split(), BTreeMap::<_, Vec<_>>::new());
        for (question, record) in split.records().iter().enumerate() {
            clips
                .entry(Fingerprint::default().add(record.clip()).number())
                .or_default()
                .push(question);
        }
        ensure!(
            clips.len() > 1,
            "{} has one clip or image, so no part of it can be held out; add others",
            split.path().display()
        );
        let mut held_out = Vec::new();
        while clips.len() > 1 && (held_out.len() as f64) < share * split.records().len() as f64 {
            held_out.extend(clips.pop_first().expect("there are clips").1);
        }
        note!(
            "{} of the training split's questions are held out, and choose the checkpoint",
            held_out.len()
        );
        Ok([clips.into_values().flatten().collect(), held_out].map(|questions| Self {
            examples: self.examples.clone(),
            has_fixed_passes: self.has_fixed_passes,
            planner: self.planner.only(questions),
        }))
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
