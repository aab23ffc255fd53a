//! The training loop.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::module::{AutodiffModule, ParamId};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use vcr_models::Backbone;

use super::derived_seed;
use super::objective::{Objective, Tally};
use super::optimizer::Optimizer;
use super::state::State;
use crate::inference::Questions;
use crate::networks::Networks;
use crate::progress::Progress;
use crate::run::Checkpoint;
use crate::{Run, Scores};

/// A run stops after this many steps in a row without a finite gradient.
const MAX_SKIPPED_IN_A_ROW: usize = 10;

pub struct Trainer<'a, B: AutodiffBackend, M> {
    run: &'a Run,
    networks: Networks<M>,
    objective: Objective<B>,
    optimizer: Optimizer<B>,
    state: State,
    device: &'a B::Device,
}

/// A line of `metrics.jsonl`.
#[derive(Serialize)]
struct Metrics {
    epoch: usize,
    step: usize,
    seconds: f64,
    learning_rate: f64,
    lambda: f64,
    skipped_steps: usize,
    train: Tally,
    val: Scores,
}

/// The note in the latest checkpoint.
#[derive(Serialize, Deserialize)]
struct Saved {
    run: State,
    updates: BTreeMap<String, usize>,
}

impl<'a, B: AutodiffBackend, M> Trainer<'a, B, M>
where
    M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
{
    pub fn new(
        run: &'a Run,
        networks: Networks<M>,
        names: HashMap<ParamId, String>,
        objective: Objective<B>,
        device: &'a B::Device,
    ) -> Self {
        let optimizer = Optimizer::new(&run.settings().optimizer, names);
        Self { run, networks, objective, optimizer, state: State::default(), device }
    }

    pub fn fit(mut self, train: &Questions, val: &Questions) -> Result<()> {
        let settings = self.run.settings();
        let is_unfinished =
            |state: &State| state.epoch < settings.train.epochs && !state.has_stalled(settings);
        if self.run.latest().exists() {
            self.restore()?;
            eprintln!("resuming after epoch {}", self.state.epoch);
        }
        if is_unfinished(&self.state) {
            // If memory is going to run out, let it be now and not after hours.
            let longest = train.grouping.worst_case(settings.train.batch);
            eprintln!(
                "trying the largest micro-batch, {} questions; if memory runs out, lower `train.micro_tokens`",
                longest.len()
            );
            let (gradients, _) = self.gradients(train, &longest, settings.align.lambda)?;
            Optimizer::norm(&self.networks.0, &gradients);
        }
        while is_unfinished(&self.state) {
            let metrics = self.epoch(train, val)?;
            self.run.record_epoch(metrics.epoch, &metrics)?;
            self.save()?;
            report(&metrics, settings.train.epochs);
        }
        if self.state.epoch < settings.train.epochs {
            eprintln!(
                "stopped early: no better validation score since epoch {}",
                self.state.best_epoch
            );
        }
        Ok(())
    }

    fn epoch(&mut self, train: &Questions, val: &Questions) -> Result<Metrics> {
        let (settings, started) = (self.run.settings(), Instant::now());
        let mut order: Vec<_> = (0..train.examples.split().records().len()).collect();
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(derived_seed(
            settings.train.seed,
            "order",
            self.state.epoch,
        )));
        let steps = order.len().div_ceil(settings.train.batch);
        let progress = Progress::new(
            format!("epoch {}/{}", self.state.epoch + 1, settings.train.epochs),
            order.len(),
            "questions",
        );

        let (mut sums, mut counted) = (Tensor::zeros([Tally::TERMS], self.device), 0);
        let (mut learning_rate, mut lambda, mut skipped_steps) = (0.0, 0.0, 0);
        for questions in order.chunks(settings.train.batch) {
            (learning_rate, lambda) =
                (self.state.learning_rate(settings, steps), self.state.lambda(settings, steps));
            let (gradients, terms) = self.gradients(train, questions, lambda)?;
            let norm = Optimizer::norm(&self.networks.0, &gradients);
            if norm.is_finite() {
                self.networks.0 = self.optimizer.step(
                    std::mem::take(&mut self.networks.0),
                    gradients,
                    norm,
                    learning_rate,
                );
                (sums, counted) =
                    (sums + terms * questions.len() as f64, counted + questions.len());
                self.state.skipped_in_a_row = 0;
            } else {
                skipped_steps += 1;
                self.state.skipped_in_a_row += 1;
                ensure!(
                    self.state.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW && skipped_steps < steps,
                    "the gradient was not finite for {} steps in a row, so training has stopped; any checkpoint is intact. Try a lower `optimizer.learning_rate`",
                    self.state.skipped_in_a_row
                );
            }
            self.state.step += 1;
            progress.advance(questions.len());
        }
        drop(progress);

        let val = val.evaluate(&self.networks.valid(), self.device)?;
        self.state.end_epoch(&val, &settings.schedule);
        let (State { epoch, step, .. }, train) =
            (self.state.clone(), Tally::new(sums / counted as f64));
        Ok(Metrics {
            epoch,
            step,
            seconds: started.elapsed().as_secs_f64(),
            learning_rate,
            lambda,
            skipped_steps,
            train,
            val,
        })
    }

    /// The gradient of the mean loss of `questions`, accumulated over micro-batches, and the
    /// terms of their [`Tally`].
    fn gradients(
        &self,
        train: &Questions,
        questions: &[usize],
        lambda: f64,
    ) -> Result<(GradientsParams, Tensor<B::InnerBackend, 1>)> {
        let step_seed = derived_seed(self.run.settings().train.seed, "dropout", self.state.step);
        let mut accumulator = GradientsAccumulator::new();
        let mut tally = Tensor::zeros([Tally::TERMS], self.device);
        for (index, micro_batch) in train.grouping.micro_batches(questions).iter().enumerate() {
            B::seed(self.device, derived_seed(step_seed, "micro-batch", index));
            let batch = train.examples.batch::<B>(micro_batch, self.device)?;
            let (loss, terms) =
                self.objective.forward(self.networks.forward(&batch), &batch, lambda)?;
            let share = micro_batch.len() as f64 / questions.len() as f64;
            accumulator.accumulate(
                &self.networks.0,
                GradientsParams::from_grads((loss * share).backward(), &self.networks.0),
            );
            tally = tally + terms.inner() * share;
        }
        Ok((accumulator.grads(), tally))
    }

    /// One file holds all that resuming needs, so a kill can never leave it inconsistent.
    fn save(&self) -> Result<()> {
        let mut tensors = self.networks.weights()?;
        let saved = Saved { updates: self.optimizer.store(&mut tensors), run: self.state.clone() };
        Checkpoint { tensors, state: serde_json::to_value(saved)? }.write(&self.run.latest())?;
        self.save_if_best()
    }

    fn save_if_best(&self) -> Result<()> {
        if self.state.best_epoch == self.state.epoch {
            Checkpoint { tensors: self.networks.weights()?, state: Default::default() }
                .write(&self.run.best())?;
        }
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        Checkpoint::read(&self.run.latest(), |Checkpoint { mut tensors, state }| {
            let saved: Saved =
                serde_json::from_value(state).context("it holds no state to resume from")?;
            self.state = saved.run;
            self.optimizer.restore(&mut tensors, saved.updates, self.device)?;
            self.networks.load(tensors)
        })?;
        // The last process may have been killed between the two files.
        self.save_if_best()
    }
}

fn report(Metrics { epoch, seconds, skipped_steps, train, val, .. }: &Metrics, epochs: usize) {
    let [q_a, qa_r, q_ar] = [val.q_a, val.qa_r, val.q_ar].map(|share| 100.0 * share);
    let skipped = match skipped_steps {
        0 => String::new(),
        steps => format!(", {steps} steps skipped for a gradient that was not finite"),
    };
    eprintln!(
        "epoch {epoch}/{epochs}: loss {:.3}, val Q→A {q_a:.1}, QA→R {qa_r:.1}, Q→AR {q_ar:.1}, {seconds:.1} s{skipped}",
        train.loss
    );
}
