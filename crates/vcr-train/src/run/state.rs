//! Where a run stands, and which of its checkpoints is the best.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Identity, LossScale, Metrics, Terms};
use crate::settings::{Align, AlignSettings, ScheduleSettings};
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
    /// The means over its questions.
    pub terms: Terms<f64>,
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
    /// The best weights' selection metric.
    pub(super) best: Option<(f64, f64)>,
    pub(super) best_step: Option<usize>,
    pub best_scores: Option<Scores>,
    /// Steps skipped since the last finite gradient.
    pub(super) skipped_in_a_row: usize,
    pub(super) plateau: Plateau,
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
    sums: [Option<f64>; 6],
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
            sums: [Some(0.0); _],
            seconds: 0.0,
            learning_rate: 0.0,
            lambda: 0.0,
            is_validated: false,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Plateau {
    pub cuts: i32,
    stalled: usize,
    cooling: usize,
}

impl State {
    /// As far as the metrics tell it.
    pub fn replay(lines: Vec<Metrics>, settings: &Settings) -> Self {
        let mut state = Self::default();
        for line in lines {
            (state.epoch, state.step) = (line.epoch.saturating_sub(1), line.step);
            if line.restarts_best {
                state.best = None;
            }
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
        for (sum, term) in epoch.sums.iter_mut().zip(outcome.terms.into_array()) {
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

    /// Forgets a best checkpoint from within the delay of alignment, if the epoch under way is aligned.
    /// Returns whether it has.
    pub fn forget_unaligned_best(&mut self, align: &AlignSettings) -> bool {
        let is_unaligned = self.has_best() && self.best_epoch as f64 <= align.delay_epochs;
        let is_due = is_unaligned && self.current.lambda > 0.0 && self.best_epoch <= self.epoch;
        if is_due {
            self.best = None;
        }
        is_due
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
            restarts_best: false,
            seconds,
            learning_rate,
            lambda,
            skipped_steps: skipped,
            train: Some(Terms::from_array(sums.map(|sum| Some(sum? / questions as f64)))),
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
        self.best_step == Some(self.step)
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

    /// Not before alignment has begun.
    pub fn has_stalled(&self, settings: &Settings) -> bool {
        let align = &settings.align;
        settings.train.patience > 0
            && (align.similarity == Align::None || self.epoch as f64 > align.delay_epochs)
            && self.epoch.saturating_sub(self.best_epoch) >= settings.train.patience
    }
}
