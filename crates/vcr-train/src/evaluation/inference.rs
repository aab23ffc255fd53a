//! Running networks over a split.

use anyhow::{Context, Result};
use burn::prelude::*;
use burn::tensor::Element;
use vcr_data::Task;
use vcr_data::batch::{Batch, TaskInput};
use vcr_data::leaderboard::Probabilities;
use vcr_models::{Backbone, Prediction};

use crate::backend::is_cpu;
use crate::inputs::DataLoader;
use crate::run::Networks;
use crate::{Evaluation, Verdict};

/// On the CPU. A step of writing reads every weight for one token of each question.
const WRITTEN_AT_ONCE: usize = 36;

/// Networks without dropout, and the questions that they answer.
pub struct Inference<'a, B: Backend, M> {
    pub networks: &'a Networks<M>,
    pub loader: &'a DataLoader,
    pub device: &'a B::Device,
}

impl<B: Backend, M: Backbone<B>> Inference<'_, B, M> {
    pub fn evaluate(&self) -> Result<Evaluation> {
        let groups = self.loader.planner.inference_batches();
        let verdicts = self.judge_batches("evaluating", &groups, |input, _, _| Ok(input))?;
        Evaluation::of_some(self.loader.examples.split(), &self.loader.planner.questions, verdicts)
    }

    /// `change` gets each task's input with its questions, before the network does.
    pub fn judge_batches(
        &self,
        doing: &str,
        groups: &[Vec<usize>],
        change: impl Fn(TaskInput<B>, &[usize], Task) -> Result<TaskInput<B>>,
    ) -> Result<Vec<[Verdict; 2]>> {
        let Self { loader, device, .. } = *self;
        let load = |group: &[usize]| loader.host_batch(group);
        loader.for_each_batch::<B, _, _>(doing, groups, device, load, |group, batch| {
            let Batch { answers, mut rationales, .. } = batch.into_backend(device);
            let answers = self.with_images_encoded(answers);
            rationales.image_inputs = answers.image_inputs.clone();
            let run = |input, task| {
                let input = change(input, group, task)?;
                anyhow::Ok((self.networks.for_task(task).forward(&input), input, task))
            };
            let read = |(prediction, input, task)| self.read(prediction, &input, group, task);
            // The host lays out the second task while a GPU computes the first.
            let answers = run(answers, Task::Answer)?;
            let rationales = if rationales.candidates.is_empty() {
                vec![Verdict::default(); group.len()]
            } else {
                read(run(rationales, Task::Rationale(0))?)?
            };
            Ok(read(answers)?.into_iter().zip(rationales).map(Into::into).collect())
        })
    }

    /// Scores the rationales under each answer, and never reads a label.
    pub fn predict(&self) -> Result<Vec<Probabilities>> {
        let (examples, groups) = (&self.loader.examples, self.loader.planner.inference_batches());
        let predict = |questions: &[usize], ()| {
            let first = self.input(questions, Task::Answer)?;
            let records =
                || questions.iter().map(|&question| &examples.split().records()[question]);
            let mut rows: Vec<_> =
                records().map(|record| Probabilities::new(&record.annot_id, Vec::new())).collect();
            let [answers, rationales] = examples.split().records()[questions[0]].choice_counts();
            for task in [Task::Answer]
                .into_iter()
                .chain((0..answers).filter(|_| rationales > 0).map(Task::Rationale))
            {
                let verdicts = if task == Task::Answer {
                    self.judge(&first, questions, task)?
                } else {
                    let asked = Vec::from_iter(questions.iter().map(|&question| (question, task)));
                    self.judge(&examples.task_input_like(&asked, &first)?, questions, task)?
                };
                for (row, verdict) in rows.iter_mut().zip(verdicts) {
                    row.groups.push(verdict.probabilities);
                }
            }
            Ok(rows)
        };
        self.loader.for_each_batch::<B, _, _>(
            "predicting",
            &groups,
            self.device,
            |_| Ok(()),
            predict,
        )
    }

    /// One task of every question, which `task_of` names. It never reads a label. A question without
    /// choices for its task gets an empty verdict.
    pub fn judge_all(&self, doing: &str, task_of: impl Fn(usize) -> Task) -> Result<Vec<Verdict>> {
        let (examples, groups) = (&self.loader.examples, self.loader.planner.inference_batches());
        self.loader.for_each_batch::<B, _, _>(
            doing,
            &groups,
            self.device,
            |_| Ok(()),
            |questions, ()| {
                let asked =
                    Vec::from_iter(questions.iter().map(|&question| (question, task_of(question))));
                let objects = examples.objects(questions, B::FloatElem::dtype(), self.device)?;
                let input = examples.task_input(&asked, objects)?;
                if input.candidates.is_empty() {
                    return Ok(vec![Verdict::default(); questions.len()]);
                }
                self.judge(&input, questions, asked[0].1)
            },
        )
    }

    /// For every question, a reason for its answer among `answers`. People's names are tags again.
    pub fn write(&self, answers: &[usize], most_tokens: usize) -> Result<Vec<String>> {
        let size = if is_cpu::<B>() { WRITTEN_AT_ONCE } else { 4 * WRITTEN_AT_ONCE };
        let (records, groups) =
            (self.loader.examples.split().records(), self.loader.planner.by_length(size));
        self.loader.for_each_batch::<B, _, _>(
            "explaining",
            &groups,
            self.device,
            |_| Ok(()),
            |questions, ()| {
                let asked =
                    Vec::from_iter(questions.iter().map(|&at| (at, Task::Rationale(answers[at]))));
                let written = self
                    .networks
                    .for_task(asked[0].1)
                    .generate(&self.prompts(&asked)?, most_tokens);
                let written =
                    written.context("only a language model such as `smolvlm` writes text")?;
                Ok(questions
                    .iter()
                    .zip(written)
                    .map(|(&at, text)| records[at].with_tags(&text).to_string())
                    .collect())
            },
        )
    }

    /// What a model reads before it writes its own response to these tasks.
    pub fn prompts(&self, asked: &[(usize, Task)]) -> Result<TaskInput<B>> {
        let (examples, questions) =
            (&self.loader.examples, Vec::from_iter(asked.iter().map(|own| own.0)));
        Ok(examples
            .prompts(asked, examples.objects(&questions, B::FloatElem::dtype(), self.device)?)?)
    }

    /// One task of some questions.
    pub fn input(&self, questions: &[usize], task: Task) -> Result<TaskInput<B>> {
        let examples = &self.loader.examples;
        let objects = examples.objects(questions, B::FloatElem::dtype(), self.device)?;
        let asked = Vec::from_iter(questions.iter().map(|&question| (question, task)));
        Ok(self.with_images_encoded(examples.task_input(&asked, objects)?))
    }

    fn with_images_encoded(&self, mut input: TaskInput<B>) -> TaskInput<B> {
        if let Some(encoded) = self.networks.encode_images(&input) {
            input.image_inputs = encoded;
        }
        input
    }

    pub fn judge(
        &self,
        input: &TaskInput<B>,
        questions: &[usize],
        task: Task,
    ) -> Result<Vec<Verdict>> {
        self.read(self.networks.for_task(task).forward(input), input, questions, task)
    }

    fn read(
        &self,
        prediction: Prediction<B>,
        input: &TaskInput<B>,
        questions: &[usize],
        task: Task,
    ) -> Result<Vec<Verdict>> {
        let records =
            questions.iter().map(|&question| &self.loader.examples.split().records()[question]);
        Verdict::read_all(prediction, input, records, task)
    }
}
