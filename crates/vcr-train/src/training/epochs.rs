//! The training loop.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use vcr_models::Backbone;

use super::ledger::Ledger;
use super::objective::Tally;
use super::state::State;
use super::{Learner, Pace, derived_seed};
use crate::ahead::ahead;
use crate::inference::Questions;
use crate::progress::Progress;
use crate::run::Checkpoint;
use crate::{Run, Scores};

pub struct Trainer<'a, B: AutodiffBackend, M> {
    run: &'a Run,
    learner: Learner<B, M>,
    state: State,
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
    pub fn new(run: &'a Run, learner: Learner<B, M>) -> Self {
        Self { run, learner, state: State::default() }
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
            let pace = Pace { lambda: settings.align.lambda, ..Pace::default() };
            self.learner.rehearse(train.host_batch(&longest)?, pace)?;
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
        let updates: Vec<_> = (order.chunks(settings.train.batch))
            .map(|questions| train.grouping.micro_batches(questions, self.learner.replicas()))
            .collect();
        let label = format!("epoch {}/{}", self.state.epoch + 1, settings.train.epochs);
        let progress = Progress::new(label, order.len(), "questions");

        let mut ledger = Ledger::new(updates.len(), self.state.skipped_in_a_row);
        let mut pace = Pace::default();
        ahead::<B, _, _, _>(
            &updates,
            |groups| train.host_batches(groups),
            |batches| {
                for (batches, questions) in batches.zip(order.chunks(settings.train.batch)) {
                    pace = Pace {
                        learning_rate: self.state.learning_rate(settings, updates.len()),
                        lambda: self.state.lambda(settings, updates.len()),
                        dropout_seed: derived_seed(settings.train.seed, "dropout", self.state.step),
                    };
                    ledger.enter(self.learner.step(batches?, pace)?, questions.len())?;
                    self.state.step += 1;
                    progress.advance(questions.len());
                }
                anyhow::Ok(())
            },
        )?;
        let train = ledger.tally()?;
        drop(progress);

        let val = val.evaluate(&self.learner.networks.valid(), self.learner.device())?.scores;
        self.state.skipped_in_a_row = ledger.skipped_in_a_row;
        self.state.end_epoch(&val, &settings.schedule);
        Ok(Metrics {
            epoch: self.state.epoch,
            step: self.state.step,
            seconds: started.elapsed().as_secs_f64(),
            learning_rate: pace.learning_rate,
            lambda: pace.lambda,
            skipped_steps: ledger.skipped,
            train,
            val,
        })
    }

    /// One file holds all that resuming needs, so a kill can never leave it inconsistent.
    fn save(&self) -> Result<()> {
        let mut tensors = self.learner.networks.weights()?;
        let saved =
            Saved { updates: self.learner.optimizer.store(&mut tensors), run: self.state.clone() };
        Checkpoint { tensors, state: serde_json::to_value(saved)? }.write(&self.run.latest())?;
        self.save_if_best()
    }

    fn save_if_best(&self) -> Result<()> {
        if self.state.best_epoch == self.state.epoch {
            Checkpoint { tensors: self.learner.networks.weights()?, state: Default::default() }
                .write(&self.run.best())?;
        }
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        Checkpoint::read(&self.run.latest(), |Checkpoint { mut tensors, state }| {
            let saved: Saved =
                serde_json::from_value(state).context("it holds no state to resume from")?;
            self.state = saved.run;
            let device = self.learner.device().clone();
            self.learner.optimizer.restore(&mut tensors, saved.updates, &device)?;
            self.learner.networks.load(tensors)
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
