//! The learning rate and λ of each step.

use super::State;
use crate::Settings;
use crate::settings::ScheduleKind;

impl State {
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
    use crate::Scores;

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
