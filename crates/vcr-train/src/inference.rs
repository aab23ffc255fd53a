//! Running networks over a split.

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{Batch, Examples, Padding, TaskInput};
use vcr_data::leaderboard::Row;
use vcr_data::{CHOICES, Task};
use vcr_models::Backbone;

use crate::ahead::ahead;
use crate::backend::{Host, is_cpu};
use crate::grouping::Grouping;
use crate::networks::Networks;
use crate::progress::Progress;
use crate::settings::TrainSettings;
use crate::{Evaluation, Verdict};

/// Examples, with the passes that they are run in.
pub struct Questions {
    pub examples: Examples,
    pub grouping: Grouping,
}

impl Questions {
    pub fn new<B: Backend>(examples: Examples, settings: &TrainSettings) -> Self {
        let examples =
            examples.with_padding(if is_cpu::<B>() { Padding::Exact } else { Padding::Buckets });
        Self { grouping: Grouping::new(&examples, settings), examples }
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

    /// Collects one result per question, in the split's order. `load` runs ahead of `run`.
    pub fn for_each_batch<B: Backend, U: Send, T>(
        &self,
        doing: &str,
        groups: &[Vec<usize>],
        load: impl Fn(&[usize]) -> Result<U> + Sync,
        run: impl Fn(&[usize], U) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let label = format!("{doing} {}", self.examples.split().name());
        let progress = Progress::new(label, groups.iter().map(Vec::len).sum(), "questions");
        let mut results = Vec::new();
        ahead::<B, _, _, _>(
            groups,
            |questions| load(questions),
            |loaded| {
                for (questions, loaded) in groups.iter().zip(loaded) {
                    results.extend(questions.iter().copied().zip(run(questions, loaded?)?));
                    progress.advance(questions.len());
                    crate::interrupt::check()?;
                }
                anyhow::Ok(())
            },
        )?;
        results.sort_by_key(|result| result.0);
        Ok(results.into_iter().map(|result| result.1).collect())
    }
}
