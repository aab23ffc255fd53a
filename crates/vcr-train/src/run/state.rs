//! Where a run stands, and the learning rate and λ that follow from it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Identity, LossScale, MeanLosses, Metrics};
use crate::settings::{ScheduleKind, ScheduleSettings};
use crate::{Scores, Settings};

/// A run stops after this many steps in a row without a finite gradient.
const MAX_SKIPPED_IN_A_ROW: usize = 10;

/// The note in the latest checkpoint. That one file holds all that resuming needs, so a kill can
/// never leave it inconsistent.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub run: State,
    /// How often each parameter has been updated.
    pub updates: BTreeMap<String, usize>,
    #[serde(default)]
    pub identity: Option<Identity>,
    /// Only in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<LossScale>,
}

/// What changes from step to step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hyperparameters {
    pub learning_rate: f64,
    pub lambda: f64,
    pub dropout_seed: u64,
}

/// What a step has found.
#[derive(Clone, Copy)]
pub struct StepOutcome {
    /// The terms of [`MeanLosses`], over its questions.
    pub terms: [f64; MeanLosses::TERMS],
    /// If it is not finite, the step has changed nothing.
    pub gradient_norm: f64,
    /// Only in f16.
    pub loss_scale: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// Finished epochs.
    pub epoch: usize,
    /// Steps taken, skipped ones included.
    pub step: usize,
    pub best_epoch: usize,
    /// The best weights' selection metric. Version 1 has neither their step nor their scores.
    best: Option<(f64, f64)>,
    #[serde(default)]
    best_step: Option<usize>,
    #[serde(default)]
    pub best_scores: Option<Scores>,
    /// Steps skipped since the last finite gradient.
    skipped_in_a_row: usize,
    plateau: Plateau,
    #[serde(default)]
    pub current: Epoch,
}

/// The epoch under way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Epoch {
    /// Steps taken in it, skipped ones included.
    pub steps: usize,
    skipped: usize,
    /// The questions of the other steps, and their sums of each term while it is finite.
    questions: usize,
    sums: [Option<f64>; MeanLosses::TERMS],
    pub seconds: f64,
    /// Of its last step.
    learning_rate: f64,
    lambda: f64,
    /// Whether it has been validated where it stands, because `train.steps` ended it early.
    #[serde(default)]
    is_validated: bool,
}

impl Default for Epoch {
    fn default() -> Self {
        Self {
            steps: 0,
            skipped: 0,
            questions: 0,
            sums: [Some(0.0); MeanLosses::TERMS],
            seconds: 0.0,
            learning_rate: 0.0,
            lambda: 0.0,
            is_validated: false,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Plateau {
    cuts: i32,
    stalled: usize,
    cooling: usize,
}

impl State {
    /// As far as the metrics tell it.
    pub fn replay(lines: Vec<Metrics>, settings: &Settings) -> Self {
        let mut state = Self::default();
        for line in lines {
            (state.epoch, state.step) = (line.epoch.saturating_sub(1), line.step);
            state.validated(line.val, line.partial, &settings.schedule);
            // Weights that were only scored have the line of epoch 0.
            state.epoch = state.epoch.min(line.epoch);
        }
        state
    }

    pub fn count_step(
        &mut self,
        used: Hyperparameters,
        outcome: StepOutcome,
        questions: usize,
    ) -> Result<()> {
        let epoch = &mut self.current;
        (self.step, epoch.steps, epoch.is_validated) = (self.step + 1, epoch.steps + 1, false);
        (epoch.learning_rate, epoch.lambda) = (used.learning_rate, used.lambda);
        if !outcome.gradient_norm.is_finite() {
            epoch.skipped += 1;
            self.skipped_in_a_row += 1;
            return self.check_is_healthy(self.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW);
        }
        for (sum, term) in epoch.sums.iter_mut().zip(outcome.terms) {
            *sum = sum.map(|sum| sum + term * questions as f64).filter(|sum| sum.is_finite());
        }
        (epoch.questions, self.skipped_in_a_row) = (epoch.questions + questions, 0);
        Ok(())
    }

    /// Fails if all of the epoch's steps were skipped.
    pub fn check_has_learnt(&self) -> Result<()> {
        self.check_is_healthy(self.current.questions > 0)
    }

    fn check_is_healthy(&self, is_healthy: bool) -> Result<()> {
        ensure!(
            is_healthy,
            "the gradient was not finite for {} steps in a row, so training has stopped; any checkpoint is intact. Try a lower `optimizer.learning_rate`",
            self.skipped_in_a_row
        );
        Ok(())
    }

    /// Takes the validation scores, and closes the epoch unless it is `partial`.
    pub fn validated(
        &mut self,
        val: Scores,
        partial: bool,
        schedule: &ScheduleSettings,
    ) -> Metrics {
        let (metric, epoch) = (Some(val.selection_metric()), self.epoch + 1);
        if metric > self.best {
            (self.best, self.best_scores) = (metric, Some(val.clone()));
            (self.best_epoch, self.best_step) = (epoch, Some(self.step));
        }
        let Epoch { skipped, questions, sums, seconds, learning_rate, lambda, .. } = self.current;
        if partial {
            self.current.is_validated = true;
        } else {
            self.end_epoch(schedule);
        }
        Metrics {
            epoch,
            step: self.step,
            partial,
            seconds,
            learning_rate,
            lambda,
            skipped_steps: skipped,
            train: Some(MeanLosses::new(sums.map(|sum| Some(sum? / questions as f64)))),
            val,
        }
    }

    fn end_epoch(&mut self, schedule: &ScheduleSettings) {
        (self.epoch, self.current) = (self.epoch + 1, Epoch::default());
        let plateau = &mut self.plateau;
        plateau.stalled = if self.best_epoch == self.epoch { 0 } else { plateau.stalled + 1 };
        if plateau.cooling > 0 {
            (plateau.cooling, plateau.stalled) = (plateau.cooling - 1, 0);
        }
        if plateau.stalled > schedule.patience {
            *plateau = Plateau { cuts: plateau.cuts + 1, stalled: 0, cooling: schedule.cooldown };
        }
    }

    pub fn has_best(&self) -> bool {
        self.best.is_some()
    }

    /// Whether the current weights are the best so far.
    pub fn is_at_best(&self) -> bool {
        match self.best_step {
            Some(step) => step == self.step,
            None => self.best_epoch == self.epoch && self.current.steps == 0,
        }
    }

    /// Refuses settings that would have ended training before this point.
    pub fn check_is_within(&self, Settings { train, .. }: &Settings) -> Result<()> {
        let epochs = self.epoch + usize::from(self.current.steps > 0);
        ensure!(
            epochs <= train.epochs,
            "it has reached epoch {epochs}, and `train.epochs` is {}",
            train.epochs
        );
        ensure!(
            train.steps == 0 || self.step <= train.steps,
            "it has reached step {}, and `train.steps` is {}",
            self.step,
            train.steps
        );
        Ok(())
    }

    pub fn steps_left(&self, settings: &Settings) -> usize {
        match settings.train.steps {
            0 => usize::MAX,
            most => most.saturating_sub(self.step),
        }
    }

    /// Whether no step has been taken since the last validation.
    pub fn is_validated(&self) -> bool {
        self.current.steps == 0 || self.current.is_validated
    }

    /// An epoch that has begun is always validated.
    pub fn is_finished(&self, settings: &Settings) -> bool {
        self.is_validated()
            && (self.epoch >= settings.train.epochs
                || self.steps_left(settings) == 0
                || self.has_stalled(settings))
    }

    pub fn has_stalled(&self, settings: &Settings) -> bool {
        settings.train.patience > 0
            && self.epoch.saturating_sub(self.best_epoch) >= settings.train.patience
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self, settings: &Settings, steps_per_epoch: usize) -> f64 {
        let Settings { schedule, optimizer, train, .. } = settings;
        let (step, per_epoch) = (self.step as f64, steps_per_epoch as f64);
        let warmup = schedule.warmup_epochs * per_epoch + schedule.warmup_steps as f64;
        let total = (train.epochs as f64 * per_epoch).min(step + self.steps_left(settings) as f64);
        let passed = schedule.milestones.iter().filter(|&&epoch| epoch <= self.epoch).count();
        let decay = match schedule.kind {
            ScheduleKind::Constant => 1.0,
            ScheduleKind::Plateau => schedule.factor.powi(self.plateau.cuts),
            ScheduleKind::Linear if step < warmup => 1.0,
            ScheduleKind::Linear => ((total - step) / (total - warmup).max(1.0)).clamp(0.0, 1.0),
            ScheduleKind::Milestones => schedule.factor.powi(passed as i32),
        };
        optimizer.learning_rate * ((step + 1.0) / warmup).min(1.0) * decay
    }

    /// The λ of the next step.
    pub fn lambda(&self, settings: &Settings, steps_per_epoch: usize) -> f64 {
        let (align, per_epoch) = (&settings.align, steps_per_epoch as f64);
        let aligned_steps = self.step as f64 - align.delay_epochs * per_epoch;
        if aligned_steps < 0.0 {
            return 0.0;
        }
        let warmup = align.warmup_epochs * per_epoch;
        align.lambda * if warmup > 0.0 { (aligned_steps / warmup).min(1.0) } else { 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(changes: &[(&str, &str)]) -> Settings {
        let base =
            Settings::preset("vanilla").unwrap().with("optimizer.learning_rate", "1").unwrap();
        changes.iter().fold(base, |settings, (key, value)| settings.with(key, value).unwrap())
    }

    #[test]
    fn the_rate_and_lambda_warm_up_and_a_linear_rate_then_falls() {
        let settings = settings(&[
            ("schedule.kind", "linear"),
            ("schedule.warmup_epochs", "1"),
            ("align.warmup_epochs", "2"),
            ("train.epochs", "3"),
        ]);
        let states = (0..6).map(|step| State { step, ..Default::default() });
        let (rates, lambdas): (Vec<_>, Vec<_>) = states
            .map(|state| (state.learning_rate(&settings, 2), state.lambda(&settings, 2)))
            .unzip();
        assert_eq!(rates, [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]);
        assert_eq!(lambdas, [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]);
    }

    #[test]
    fn lambda_waits_for_its_delay_and_then_warms_up() {
        let lambdas = |warmup| {
            let settings =
                settings(&[("align.delay_epochs", "1.5"), ("align.warmup_epochs", warmup)]);
            [0, 2, 3, 4, 5].map(|step| State { step, ..Default::default() }.lambda(&settings, 2))
        };
        assert_eq!(lambdas("0"), [0.0, 0.0, 1.0, 1.0, 1.0]);
        assert_eq!(lambdas("1"), [0.0, 0.0, 0.0, 0.5, 1.0]);
    }

    #[test]
    fn a_schedule_can_count_in_steps_and_milestones() {
        let by_steps = settings(&[
            ("schedule.kind", "linear"),
            ("schedule.warmup_steps", "2"),
            ("train.steps", "4"),
        ]);
        let rates = [0, 1, 2, 3]
            .map(|step| State { step, ..Default::default() }.learning_rate(&by_steps, 9));
        assert_eq!(rates, [0.5, 1.0, 1.0, 0.5]);
        assert!(State { step: 4, ..Default::default() }.is_finished(&by_steps));

        let cut = settings(&[("schedule.kind", "milestones"), ("schedule.milestones", "[1, 3.0]")]);
        let rates =
            [0, 1, 2, 3].map(|epoch| State { epoch, ..Default::default() }.learning_rate(&cut, 9));
        assert_eq!(rates, [1.0, 0.5, 0.5, 0.25]);
    }

    #[test]
    fn a_plateau_halves_the_rate_cools_down_and_ends_the_run() {
        let (settings, mut state) = (settings(&[]), State::default());
        let (rates, stalled): (Vec<_>, Vec<_>) = [0.1, 0.2, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1]
            .map(|q_ar| {
                state.validated(Scores { q_ar, ..Default::default() }, false, &settings.schedule);
                (state.learning_rate(&settings, 10), state.has_stalled(&settings))
            })
            .into_iter()
            .unzip();
        assert_eq!(rates, [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.25]);
        assert_eq!((state.best_epoch, stalled.iter().position(|&stalled| stalled)), (2, Some(4)));
    }
}
