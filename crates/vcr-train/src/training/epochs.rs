//! The training loop.

use std::time::Instant;

use anyhow::{Error, Result};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde::Serialize;
use vcr_models::Backbone;

use super::ledger::Ledger;
use super::objective::Tally;
use super::state::State;
use super::{Learner, Pace, derived_seed};
use crate::ahead::ahead;
use crate::backend::faults;
use crate::inference::Questions;
use crate::interrupt::{self, Deferral, Interrupted};
use crate::progress::Progress;
use crate::{Run, Scores};

pub struct Trainer<'a, B: AutodiffBackend, M> {
    pub(super) run: &'a Run,
    pub(super) learner: Learner<B, M>,
    pub(super) state: State,
    ledger: Ledger<B::InnerBackend>,
    /// When the state's clock was last brought up to date.
    clocked: Instant,
}

/// A line of `metrics.jsonl`.
#[derive(Default, Serialize)]
struct Metrics {
    epoch: usize,
    step: usize,
    seconds: f64,
    learning_rate: f64,
    lambda: f64,
    skipped_steps: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    train: Option<Tally>,
    val: Scores,
}

impl<'a, B: AutodiffBackend, M> Trainer<'a, B, M>
where
    M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
{
    pub fn new(run: &'a Run, learner: Learner<B, M>) -> Self {
        let (state, ledger) = Default::default();
        Self { run, learner, state, ledger, clocked: Instant::now() }
    }

    /// Scores the initial weights and keeps them as the best, unless some have been trained.
    pub fn keep_untrained(self, val: &Questions) -> Result<()> {
        if !self.run.latest().exists() {
            self.run
                .record_epoch(0, &Metrics { val: self.validate(val)?, ..Metrics::default() })?;
            self.save_if_best()?;
        }
        Ok(())
    }

    pub fn fit(mut self, train: &Questions, val: &Questions) -> Result<()> {
        let settings = self.run.settings();
        if self.run.latest().exists() {
            faults::checked::<B, _>(&self.learner.device().clone(), || self.restore())?;
            match (self.state.epoch, self.state.current.steps) {
                (epoch, 0) => eprintln!("resuming after epoch {epoch}"),
                (epoch, steps) => eprintln!("resuming after step {steps} of epoch {}", epoch + 1),
            }
        }
        if !self.state.is_finished(settings) {
            self.learner.fit_micro_batches(train, settings)?;
            self.learner.try_largest_micro_batch(train, settings)?;
            crate::backend::save_cache();
        }
        let deferral = Deferral::begin();
        self.clocked = Instant::now();
        while !self.state.is_finished(settings) {
            interrupt::check()?;
            let scores = self.take_steps(train).and_then(|()| self.validate(val));
            if scores.as_ref().is_err_and(Error::is::<Interrupted>) {
                self.checkpoint()?;
            }
            self.end_epoch(scores?)?;
        }
        drop(deferral);
        if self.state.has_stalled(settings) && self.state.epoch < settings.train.epochs {
            eprintln!(
                "stopped early: no better validation score since epoch {}",
                self.state.best_epoch
            );
        }
        Ok(interrupt::check()?)
    }

    /// Takes the steps that the current epoch has left.
    fn take_steps(&mut self, train: &Questions) -> Result<()> {
        while let Some((micro_batches, error)) = self.take_steps_that_fit(train)? {
            self.learner.shrink(train, &micro_batches, error)?;
        }
        self.ledger.close(&mut self.state)
    }

    /// Stops at an update that runs out of memory, and returns its micro-batches with the error.
    fn take_steps_that_fit(
        &mut self,
        train: &Questions,
    ) -> Result<Option<(Vec<Vec<usize>>, Error)>> {
        let settings = self.run.settings();
        let seed = |purpose, index| derived_seed(settings.train.seed, purpose, index);
        let mut order: Vec<_> = (0..train.examples.split().records().len()).collect();
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed("order", self.state.epoch)));
        let per_epoch = order.len().div_ceil(settings.train.batch);
        let updates: Vec<_> = (order.chunks(settings.train.batch).skip(self.state.current.steps))
            .take(self.state.steps_left(settings))
            .map(|questions| train.grouping.micro_batches(questions, self.learner.devices().len()))
            .collect();
        let size = |groups: &Vec<Vec<usize>>| groups.iter().map(Vec::len).sum();
        let label = format!("epoch {}/{}", self.state.epoch + 1, settings.train.epochs);
        let progress = Progress::new(label, updates.iter().map(size).sum(), "questions");

        let load = |groups: &Vec<_>| train.host_batches(groups);
        ahead::<B, _, _, _>(&updates, load, |batches| {
            for (batches, groups) in batches.zip(&updates) {
                let pace = Pace {
                    learning_rate: self.state.learning_rate(settings, per_epoch),
                    lambda: self.state.lambda(settings, per_epoch),
                    dropout_seed: seed("dropout", self.state.step),
                };
                let terms = match self.learner.compute(batches?, pace) {
                    Err(error) if faults::is_out_of_memory(&error) => {
                        return Ok(Some((groups.clone(), error)));
                    }
                    pending => self.learner.apply(pending?, pace)?,
                };
                self.state.count_step(pace);
                self.ledger.enter(terms, size(groups), &mut self.state)?;
                progress.advance(size(groups));
                interrupt::check()?;
                if self.is_checkpoint_due() {
                    self.checkpoint()?;
                }
            }
            Ok(None)
        })
    }

    fn is_checkpoint_due(&self) -> bool {
        let train = &self.run.settings().train;
        let minutes = self.clocked.elapsed().as_secs_f64() / 60.0;
        (train.checkpoint_steps > 0 && self.state.step.is_multiple_of(train.checkpoint_steps))
            || (train.checkpoint_minutes > 0.0 && minutes >= train.checkpoint_minutes)
    }

    /// Saves within an epoch.
    fn checkpoint(&mut self) -> Result<()> {
        self.ledger.read(&mut self.state)?;
        self.state.current.seconds += self.clocked.elapsed().as_secs_f64();
        self.save()?;
        self.clocked = Instant::now();
        Ok(())
    }

    fn validate(&self, val: &Questions) -> Result<Scores> {
        Ok(val.evaluate(&self.learner.networks.valid(), self.learner.device())?.scores)
    }

    fn end_epoch(&mut self, val: Scores) -> Result<()> {
        let settings = self.run.settings();
        let ended = self.state.end_epoch(&val, &settings.schedule);
        let train = Tally::new(ended.sums.map(|sum| sum / ended.questions as f64));
        let metrics = Metrics {
            epoch: self.state.epoch,
            step: self.state.step,
            seconds: ended.seconds + self.clocked.elapsed().as_secs_f64(),
            learning_rate: ended.learning_rate,
            lambda: ended.lambda,
            skipped_steps: ended.skipped,
            train: Some(train),
            val,
        };
        self.run.record_epoch(metrics.epoch, &metrics)?;
        self.save()?;
        self.clocked = Instant::now();
        report(&metrics, train.loss, settings.train.epochs);
        Ok(())
    }
}

fn report(Metrics { epoch, seconds, skipped_steps, val, .. }: &Metrics, loss: f64, epochs: usize) {
    let [q_a, qa_r, q_ar] = [val.q_a, val.qa_r, val.q_ar].map(|share| 100.0 * share);
    let skipped = match skipped_steps {
        0 => String::new(),
        steps => format!(", {steps} steps skipped for a gradient that was not finite"),
    };
    eprintln!(
        "epoch {epoch}/{epochs}: loss {loss:.3}, val Q→A {q_a:.1}, QA→R {qa_r:.1}, Q→AR {q_ar:.1}, {seconds:.1} s{skipped}"
    );
}
