//! Running networks over a split.

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{Batch, Examples, Padding, TaskInput};
use vcr_data::leaderboard::Row;
use vcr_data::{CHOICES, Task};
use vcr_models::Backbone;

use crate::ahead::ahead;
use crate::backend::{Host, faults, is_cpu};
use crate::grouping::Grouping;
use crate::networks::Networks;
use crate::progress::Progress;
use crate::{Evaluation, Settings, Verdict};

/// Examples, with the passes that they are run in.
pub struct Questions {
    pub examples: Examples,
    pub grouping: Grouping,
}

impl Questions {
    pub fn new<B: Backend>(examples: Examples, settings: &Settings) -> Self {
        let examples =
            examples.with_padding(if is_cpu::<B>() { Padding::Exact } else { Padding::Buckets });
        let grouping = Grouping::new(&examples, &settings.train);
        // Evaluation keeps no graph, so it starts large. Training measures what it can take.
        if !is_cpu::<B>() && settings.fits_micro_batch() {
            grouping.fit(usize::MAX);
        }
        Self { grouping, examples }
    }

    pub fn host_batches(&self, groups: &[Vec<usize>]) -> Result<Vec<Batch<Host>>> {
        groups.iter().map(|questions| self.host_batch(questions)).collect()
    }

    pub fn host_batch(&self, questions: &[usize]) -> Result<Batch<Host>> {
        Ok(self.examples.batch(questions, &Default::default())?)
    }

    pub fn evaluate<B: Backend, M: Backbone<B>>(
        &self,
        networks: &Networks<M>,
        device: &B::Device,
    ) -> Result<Evaluation> {
        let verdicts = self.judge_batches(&self.grouping.inference_batches(), networks, device)?;
        Evaluation::new(self.examples.split(), verdicts)
    }

    pub fn judge_batches<B: Backend, M: Backbone<B>>(
        &self,
        groups: &[Vec<usize>],
        networks: &Networks<M>,
        device: &B::Device,
    ) -> Result<Vec<[Verdict; 2]>> {
        self.for_each_batch::<B, _, _>(
            "evaluating",
            groups,
            device,
            |group| self.host_batch(group),
            |group, batch| {
                let Batch { answers, rationales, .. } = batch.into_backend(device);
                let answers = self.judge(networks, &answers, group, Task::Answer)?;
                let rationales = self.judge(networks, &rationales, group, Task::Rationale(0))?;
                Ok(answers.into_iter().zip(rationales).map(Into::into).collect())
            },
        )
    }

    /// Scores the rationales under each answer, and never reads a label.
    pub fn predict<B: Backend, M: Backbone<B>>(
        &self,
        networks: &Networks<M>,
        device: &B::Device,
    ) -> Result<Vec<Row>> {
        let (records, groups) =
            (self.examples.split().records(), self.grouping.inference_batches());
        self.for_each_batch::<B, _, _>(
            "predicting",
            &groups,
            device,
            |_| Ok(()),
            |questions, ()| {
                let objects = self.examples.objects(questions, device)?;
                let mut rows = vec![[[0.0; CHOICES]; CHOICES + 1]; questions.len()];
                let tasks = [Task::Answer].into_iter().chain((0..CHOICES).map(Task::Rationale));
                for (column, task) in tasks.enumerate() {
                    let asked: Vec<_> =
                        questions.iter().map(|&question| (question, task)).collect();
                    let input = self.examples.task_input(&asked, objects.clone())?;
                    for (row, verdict) in
                        rows.iter_mut().zip(self.judge(networks, &input, questions, task)?)
                    {
                        row[column].copy_from_slice(&verdict.probabilities);
                    }
                }
                Ok((questions.iter().zip(rows))
                    .map(|(&question, row)| Row::new(&records[question].annot_id, row))
                    .collect())
            },
        )
    }

    pub fn judge<B: Backend, M: Backbone<B>>(
        &self,
        networks: &Networks<M>,
        input: &TaskInput<B>,
        questions: &[usize],
        task: Task,
    ) -> Result<Vec<Verdict>> {
        let records = questions.iter().map(|&question| &self.examples.split().records()[question]);
        Verdict::read_all(networks.for_task(task).forward(input), input, records, task)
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
                    crate::interrupt::check()?;
                }
                Ok(())
            };
            let outcome = faults::checked::<B, _>(device, || {
                vcr_models::with_fixed_weights(|| {
                    ahead::<B, _, _, _>(&groups, |group| load(group), run_all)
                })
            });
            match outcome {
                Err(error) if faults::is_out_of_memory(&error) && done < groups.len() => {
                    self.grouping.shrink(&groups[done..=done], error)?;
                    faults::release::<B>(device);
                    faults::clear();
                    groups = self.grouping.inference_batches_of(groups[done..].concat());
                }
                outcome => break outcome?,
            }
        }
        results.sort_by_key(|result| result.0);
        Ok(results.into_iter().map(|result| result.1).collect())
    }
}
