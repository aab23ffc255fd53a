//! Where a run stands, and the learning rate and λ that follow from it.

use serde::{Deserialize, Serialize};

use super::Pace;
use super::objective::Tally;
use crate::settings::{ScheduleKind, ScheduleSettings};
use crate::{Scores, Settings};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// Finished epochs.
    pub epoch: usize,
    /// Steps taken, skipped ones included.
    pub step: usize,
    pub best_epoch: usize,
    best: Option<(f64, f64)>,
    /// Steps skipped since the last finite gradient.
    pub skipped_in_a_row: usize,
    plateau: Plateau,
    #[serde(default)]
    pub current: Epoch,
}

/// The epoch under way.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Epoch {
    /// Steps taken in it, skipped ones included.
    pub steps: usize,
    pub skipped: usize,
    /// The questions of the other steps, and their sums of a [`Tally`]'s terms.
    pub questions: usize,
    pub sums: [f64; Tally::TERMS],
    pub seconds: f64,
    /// Of its last step.
    pub learning_rate: f64,
    pub lambda: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Plateau {
    cuts: i32,
    stalled: usize,
    cooling: usize,
}

impl State {
    pub fn count_step(&mut self, Pace { learning_rate, lambda, .. }: Pace) {
        self.step += 1;
        self.current =
            Epoch { steps: self.current.steps + 1, learning_rate, lambda, ..self.current };
    }

    /// Closes the current epoch with its validation scores, and returns it.
    pub fn end_epoch(&mut self, scores: &Scores, schedule: &ScheduleSettings) -> Epoch {
        self.epoch += 1;
        let score = Some(scores.merit());
        let plateau = &mut self.plateau;
        plateau.stalled += 1;
        if score > self.best {
            (self.best, self.best_epoch, plateau.stalled) = (score, self.epoch, 0);
        }
        if plateau.cooling > 0 {
            (plateau.cooling, plateau.stalled) = (plateau.cooling - 1, 0);
        }
        if plateau.stalled > schedule.patience {
            *plateau = Plateau { cuts: plateau.cuts + 1, stalled: 0, cooling: schedule.cooldown };
        }
        std::mem::take(&mut self.current)
    }

    pub fn steps_left(&self, settings: &Settings) -> usize {
        match settings.train.steps {
            0 => usize::MAX,
            most => most.saturating_sub(self.step),
        }
    }

    /// An epoch that has begun is always validated.
    pub fn is_finished(&self, settings: &Settings) -> bool {
        self.current.steps == 0
            && (self.epoch >= settings.train.epochs
                || self.steps_left(settings) == 0
                || self.has_stalled(settings))
    }

    pub fn has_stalled(&self, settings: &Settings) -> bool {
        settings.train.patience > 0 && self.epoch - self.best_epoch >= settings.train.patience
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
        let warmup = settings.align.warmup_epochs * steps_per_epoch as f64;
        settings.align.lambda
            * if warmup > 0.0 { (self.step as f64 / warmup).min(1.0) } else { 1.0 }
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
                state.end_epoch(&Scores { q_ar, ..Default::default() }, &settings.schedule);
                (state.learning_rate(&settings, 10), state.has_stalled(&settings))
            })
            .into_iter()
            .unzip();
        assert_eq!(rates, [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.25]);
        assert_eq!((state.best_epoch, stalled.iter().position(|&stalled| stalled)), (2, Some(4)));
    }
}
