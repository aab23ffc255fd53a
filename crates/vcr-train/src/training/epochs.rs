//! The training loop, and its checkpoints.

use std::time::Instant;

use anyhow::{Context, Error, Result};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde_json::json;
use vcr_models::Backbone;

use super::diagnosis::{Diagnosis, is_due, kept_unaligned};
use super::update::Trainer;
use super::{derived_seed, memory};
use crate::backend::faults;
use crate::evaluation::inference::Inference;
use crate::inputs::{DataLoader, prefetch};
use crate::process::signals::{self, Deferral};
use crate::process::{Progress, emit};
use crate::run::{Checkpoint, Hyperparameters, Identity, Metrics, Saved, State, TensorBoardWriter};
use crate::settings::Align;
use crate::settings::ScheduleKind;
use crate::{Event, Interrupted, Run, Scores, Settings};

const QUESTIONS_FOR_CALIBRATION: usize = 2048;
const UNSAVED: &str =
    "cannot save a checkpoint; any earlier one is intact, and --resume goes on from it";

pub struct Epochs<'a, B: AutodiffBackend, M> {
    run: &'a Run,
    trainer: Trainer<B, M>,
    state: State,
    identity: Identity,
    curves: TensorBoardWriter,
    /// When the state's clock was last brought up to date.
    clocked: Instant,
}

/// Why a series of steps has ended.
enum Stop {
    Done,
    OutOfMemory { micro_batches: Vec<Vec<usize>>, error: Error },
}

/// Loads the latest checkpoint of `run`, which is to go on with `settings`. Nothing is written.
pub fn restore<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    trainer: &mut Trainer<B, M>,
    run: &Run,
    settings: &Settings,
) -> Result<State> {
    let (state, identity) =
        Checkpoint::read(&run.latest(), |Checkpoint { mut tensors, state }| {
            let saved: Saved =
                serde_json::from_value(state).context("it holds no state to resume from")?;
            let device = trainer.device().clone();
            trainer.optimizer.restore(&mut tensors, saved.updates, &device)?;
            trainer.networks.load(tensors)?;
            trainer.loss_scale = trainer.loss_scale.map(|first| saved.loss_scale.unwrap_or(first));
            Ok((saved.run, saved.identity))
        })?;
    if let Some(identity) = identity {
        identity.check_resumed(run, trainer.networks.frozen_fingerprint()?)?;
    }
    state
        .check_is_within(settings)
        .with_context(|| format!("cannot resume {}", run.folder().display()))?;
    if state.has_best() && !state.is_at_best() {
        run.check_has_best()?;
    }
    let length = |settings: &Settings| (settings.train.epochs, settings.train.steps);
    if settings.schedule.kind == ScheduleKind::Linear && length(run.settings()) != length(settings)
    {
        warning!("the learning rate now falls to 0 at another step, so it jumps here");
    }
    match (state.epoch, state.current.steps) {
        (epoch, 0) => note!("resuming after epoch {epoch}"),
        (epoch, steps) => note!("resuming after step {steps} of epoch {}", epoch + 1),
    }
    Ok(state)
}

impl<'a, B: AutodiffBackend, M> Epochs<'a, B, M>
where
    M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
{
    pub fn new(run: &'a Run, trainer: Trainer<B, M>, state: State) -> Result<Self> {
        let identity = Identity::of(run, trainer.networks.frozen_fingerprint()?)?;
        let curves = TensorBoardWriter::new(run.folder(), &state);
        Ok(Self { run, trainer, state, identity, curves, clocked: Instant::now() })
    }

    /// Scores the initial weights, and keeps them as the best.
    pub fn keep_untrained(mut self, val: &DataLoader) -> Result<()> {
        let metrics = Metrics { val: self.validate(val)?, ..Metrics::default() };
        self.run.record(&metrics)?;
        self.curves.add_validation(0, &metrics.val);
        self.save_best(Some(&metrics.val))
    }

    pub fn train(mut self, train: &DataLoader, val: &DataLoader) -> Result<()> {
        let settings = self.run.settings();
        // The last process may have been killed between the two checkpoints.
        self.save_if_best()?;
        if (self.state.epoch, self.state.current.steps) == (0, 0) {
            self.calibrate(train)?;
        }
        if !self.state.is_finished(settings) {
            memory::fit_micro_batches(&mut self.trainer, train, settings)?;
            memory::try_largest_micro_batch(&mut self.trainer, train, settings)?;
        }
        let _deferral = Deferral::begin();
        let (records, mut diagnosis) = (train.examples.split().records(), Diagnosis::default());
        let with_rationales = records.iter().find(|record| !record.rationale_choices.is_empty());
        let choices = with_rationales.unwrap_or(&records[0]).choice_counts();
        self.clocked = Instant::now();
        while !self.state.is_finished(settings) {
            signals::check()?;
            let scores = self.finish_steps(train).and_then(|()| self.validate(val));
            if scores.as_ref().is_err_and(Error::is::<Interrupted>) {
                self.checkpoint()?;
            }
            let is_partial = self.state.current.steps < steps_per_epoch(train, settings);
            let metrics = self.record(scores?, is_partial)?;
            if is_due(settings, metrics.epoch, self.state.is_finished(settings)) {
                let loss = metrics.train.and_then(|train| train.align_loss);
                for warning in diagnosis.warnings(&settings.align, choices, loss, &metrics.val) {
                    warning!("{warning}");
                }
            }
        }
        if let Some(warning) = kept_unaligned(&settings.align, choices, self.state.best_epoch) {
            warning!("{warning}");
        }
        if self.state.has_stalled(settings) && self.state.epoch < settings.train.epochs {
            note!(
                "stopped early: no better validation score since epoch {}",
                self.state.best_epoch
            );
        }
        Ok(signals::check()?)
    }

    /// Shows the networks questions from all over the split. None is read unless they ask for it.
    fn calibrate(&mut self, train: &DataLoader) -> Result<()> {
        let (device, batch) = (self.trainer.device().clone(), self.run.settings().train.batch);
        let sample = train.planner.sample(QUESTIONS_FOR_CALIBRATION);
        for network in std::mem::take(&mut self.trainer.networks.list) {
            let groups = sample.chunks(batch).flat_map(|own| train.planner.micro_batches(own, 1));
            let batches = groups.map(|questions| train.host_batch(&questions));
            let calibrated = batches.process_results(|batches| {
                network.calibrate(&mut batches.map(|batch| batch.into_backend(&device).answers))
            })?;
            self.trainer.networks.list.push(calibrated);
        }
        Ok(())
    }

    /// Takes the steps that the current epoch has left, in smaller parts if memory runs out.
    fn finish_steps(&mut self, train: &DataLoader) -> Result<()> {
        while let Stop::OutOfMemory { micro_batches, error } = self.take_steps(train)? {
            memory::shrink(&self.trainer, train, &micro_batches, error)?;
        }
        self.state.check_has_learnt()
    }

    fn take_steps(&mut self, train: &DataLoader) -> Result<Stop> {
        let (run, settings) = (self.run.folder(), self.run.settings());
        let seed = |purpose, index| derived_seed(settings.train.seed, purpose, index);
        let mut order = train.planner.questions.clone();
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed("order", self.state.epoch)));
        let updates: Vec<_> = (order.chunks(settings.train.batch).skip(self.state.current.steps))
            .take(self.state.steps_left(settings))
            .map(|questions| {
                train.planner.micro_batches(questions, self.trainer.replicas.devices.len())
            })
            .collect();
        let size = |groups: &Vec<Vec<usize>>| groups.iter().map(Vec::len).sum();
        let task = format!("epoch {}/{}", self.state.epoch + 1, settings.train.epochs);
        let progress = Progress::new(task, updates.iter().map(size).sum(), "questions");

        let load = |groups: &Vec<_>| train.host_batches(groups);
        prefetch::<B, _, _, _>(&updates, load, |batches| {
            for (batches, groups) in batches.zip(&updates) {
                let learning_rate =
                    self.state.learning_rate(settings, steps_per_epoch(train, settings));
                let lambda = self.state.lambda(settings, steps_per_epoch(train, settings));
                let used = Hyperparameters {
                    learning_rate,
                    lambda,
                    dropout_seed: seed("dropout", self.state.step),
                };
                let outcome = match self.trainer.update(batches?, used) {
                    Err(error) if faults::is_out_of_memory(&error) => {
                        return Ok(Stop::OutOfMemory { micro_batches: groups.clone(), error });
                    }
                    outcome => outcome?,
                };
                if outcome.loss_scale.is_some() && !outcome.terms.loss.is_finite() {
                    warning!(
                        "step {} is skipped, since its states do not fit f16; if that recurs, resume with --precision bf16 or f32",
                        self.state.step + 1
                    );
                }
                self.state.count_step(used, outcome, size(groups))?;
                let (step, loss, gradient_norm) =
                    (self.state.step, outcome.terms.loss, outcome.gradient_norm);
                self.curves.add_step(step, used, outcome);
                emit(Event::Step { run, step, loss, gradient_norm, learning_rate, lambda });
                progress.advance(size(groups));
                signals::check()?;
                if self.is_checkpoint_due() {
                    self.checkpoint()?;
                }
            }
            Ok(Stop::Done)
        })
    }

    fn validate(&self, loader: &DataLoader) -> Result<Scores> {
        let (networks, device) = (&self.trainer.networks.valid(), self.trainer.device());
        let evaluation = Inference::<B::InnerBackend, _> { networks, loader, device }.evaluate()?;
        if self.state.epoch == 0 {
            evaluation.warn_of_ties(loader.examples.split());
        }
        Ok(evaluation.scores)
    }

    /// An epoch that `train.steps` has cut is `partial`, and a later run with more steps finishes it.
    fn record(&mut self, val: Scores, partial: bool) -> Result<Metrics> {
        let Settings { align, schedule, train, .. } = self.run.settings();
        let aligns = align.similarity != Align::None && !self.run.inputs.answers_only;
        let restarts_best = aligns && self.state.forget_unaligned_best(align);
        let mut metrics = Metrics { restarts_best, ..self.state.validated(val, partial, schedule) };
        metrics.seconds += self.clocked.elapsed().as_secs_f64();
        self.run.record(&metrics)?;
        self.curves.add_validation(metrics.step, &metrics.val);
        self.save()?;
        emit(Event::Epoch {
            run: self.run.folder(),
            epoch: metrics.epoch,
            epochs: train.epochs,
            loss: metrics.train.and_then(|train| train.loss).unwrap_or(f64::NAN),
            skipped_steps: metrics.skipped_steps,
            seconds: metrics.seconds,
            val: &metrics.val,
        });
        Ok(metrics)
    }

    fn is_checkpoint_due(&self) -> bool {
        let train = &self.run.settings().train;
        let minutes = self.clocked.elapsed().as_secs_f64() / 60.0;
        (train.checkpoint_steps > 0 && self.state.step.is_multiple_of(train.checkpoint_steps))
            || (train.checkpoint_minutes > 0.0 && minutes >= train.checkpoint_minutes)
    }

    /// Saves within an epoch.
    fn checkpoint(&mut self) -> Result<()> {
        self.state.current.seconds += self.clocked.elapsed().as_secs_f64();
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        let mut tensors = self.trainer.networks.weights()?;
        let updates = self.trainer.optimizer.store(&mut tensors);
        let state = json!(Saved {
            updates,
            run: self.state.clone(),
            identity: Some(self.identity.clone()),
            loss_scale: self.trainer.loss_scale,
        });
        Checkpoint { tensors, state }.write(&self.run.latest()).context(UNSAVED)?;
        crate::backend::save_cache();
        self.save_if_best()?;
        self.clocked = Instant::now();
        Ok(())
    }

    fn save_if_best(&self) -> Result<()> {
        if self.state.has_best() && self.state.is_at_best() {
            self.save_best(self.state.best_scores.as_ref())?;
        }
        Ok(())
    }

    fn save_best(&self, val: Option<&Scores>) -> Result<()> {
        let mut state = json!(self.identity);
        state["val"] = json!(val);
        let tensors = self.trainer.networks.weights()?;
        Checkpoint { tensors, state }.write(&self.run.best()).context(UNSAVED)
    }
}

fn steps_per_epoch(train: &DataLoader, settings: &Settings) -> usize {
    train.planner.questions.len().div_ceil(settings.train.batch)
}
