//! Signs that alignment is not doing what it is for.

use crate::settings::{AlignSettings, Criterion};
use crate::{Scores, Settings};

/// A loss above this share of its value at chance has learnt nothing to speak of.
const NEAR_CHANCE: f64 = 0.97;
/// Maps that keep this share of their agreement under another question ignore the question.
const UNMOVED: f64 = 0.8;

/// Gives each warning once.
#[derive(Default)]
pub struct Diagnosis {
    given: [bool; 2],
}

impl Diagnosis {
    /// The new warnings on an epoch, from its alignment loss and val scores. `choices` counts a
    /// question's answers and rationales.
    pub fn warnings(
        &mut self,
        align: &AlignSettings,
        choices: [usize; 2],
        loss: Option<f64>,
        val: &Scores,
    ) -> Vec<String> {
        if !is_aligned(align, choices) || align.shuffle_partner {
            return Vec::new();
        }
        let found = [loss.and_then(|loss| at_chance(align, choices, loss)), locked(val)];
        let mut new = Vec::new();
        for (warning, given) in found.into_iter().zip(&mut self.given) {
            if warning.is_some() && !*given {
                *given = true;
                new.extend(warning);
            }
        }
        new
    }
}

/// Every model is at chance early on, so only the later half of the aligned epochs is judged.
pub fn is_due(settings: &Settings, epoch: usize, is_last: bool) -> bool {
    let delay = settings.align.delay_epochs;
    let [done, all] = [epoch, settings.train.epochs].map(|epochs| epochs as f64 - delay);
    (delay == 0.0 || done > 0.0) && (is_last || 2.0 * done > all)
}

/// A warning if the run's best checkpoint is from within the delay.
pub fn kept_unaligned(
    align: &AlignSettings,
    choices: [usize; 2],
    best_epoch: usize,
) -> Option<String> {
    let delay = align.delay_epochs;
    (is_aligned(align, choices) && delay > 0.0 && best_epoch as f64 <= delay).then(|| {
        format!(
            "the best checkpoint is from epoch {best_epoch}, before alignment began, so it is an unaligned model; lower `align.delay_epochs`, which is {delay}, or train for longer"
        )
    })
}

fn is_aligned(align: &AlignSettings, choices: [usize; 2]) -> bool {
    align.similarity.is_similarity() && align.lambda > 0.0 && choices[1] > 0
}

fn at_chance(align: &AlignSettings, choices: [usize; 2], loss: f64) -> Option<String> {
    let chance = match align.criterion {
        Criterion::CrossEntropy => ((choices[0] * choices[1]) as f64).ln() / 2.0,
        Criterion::Margin => align.margin,
    };
    (chance > 0.0 && loss > NEAR_CHANCE * chance).then(|| {
        format!(
            "the alignment loss is {loss:.3}, and chance is {chance:.3}: the maps do not tell the correct choice from the others, so alignment has had little effect so far; try a larger `align.lambda` or a smaller `align.temperature`"
        )
    })
}

fn locked(val: &Scores) -> Option<String> {
    let [agreement, other, wrong] = [val.agreement, val.agreement_other, val.wrong_object]
        .map(|share| 100.0 * share.unwrap_or(0.0));
    let sign = if agreement > 50.0 && other > UNMOVED * agreement {
        format!(
            "whatever is asked: {agreement:.0} % on the same question, and {other:.0} % with another about the same image"
        )
    } else if wrong > 50.0 {
        format!("on something other than the evidence in {wrong:.0} % of the questions")
    } else {
        return None;
    };
    Some(format!(
        "the two tasks' maps agree {sign}; train again with --set align.delay_epochs=N, where N is how many epochs the model needs to learn the tasks without alignment"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Align;

    #[test]
    fn only_the_later_half_of_the_aligned_epochs_is_judged() {
        let judged = |delay_epochs, last| {
            let mut settings = Settings::preset("scenes-uniter").unwrap();
            (settings.train.epochs, settings.align.delay_epochs) = (8, delay_epochs);
            Vec::from_iter((1..=last).filter(|&epoch| is_due(&settings, epoch, epoch == last)))
        };
        assert_eq!(judged(0.0, 8), [5, 6, 7, 8]);
        assert_eq!(judged(4.0, 8), [7, 8]);
        assert_eq!(judged(4.0, 5), [5]);
        assert!(judged(4.0, 4).is_empty());
    }

    #[test]
    fn a_best_checkpoint_from_within_the_delay_is_pointed_out() {
        let warns = |delay_epochs, best_epoch| {
            let align = AlignSettings { delay_epochs, ..Default::default() };
            kept_unaligned(&align, [4, 4], best_epoch).is_some()
        };
        assert_eq!([warns(2.0, 2), warns(2.0, 3), warns(0.0, 0)], [true, false, false]);
    }

    #[test]
    fn each_fault_is_named_once_and_only_in_an_aligned_run() {
        let scores = |other, wrong| Scores {
            agreement: Some(0.8),
            agreement_other: Some(other),
            wrong_object: Some(wrong),
            ..Scores::default()
        };
        let (align, mut diagnosis) = (AlignSettings::default(), Diagnosis::default());
        let mut warn = |loss, val| diagnosis.warnings(&align, [4, 4], Some(loss), &val).join("\n");
        assert_eq!(warn(0.5, scores(0.2, 0.1)), "");
        assert!(warn(1.38, scores(0.2, 0.1)).contains("chance is 1.386"));
        let warning = warn(1.38, scores(0.75, 0.1));
        assert!(warning.contains("whatever is asked") && !warning.contains("chance"));
        assert_eq!(warn(1.38, scores(0.75, 0.9)), "");

        let first = |align, val| Diagnosis::default().warnings(&align, [4, 4], Some(0.5), &val);
        assert!(first(align.clone(), scores(0.2, 0.9))[0].contains("90 %"));
        assert!(
            first(AlignSettings { similarity: Align::None, ..align }, scores(0.8, 0.9)).is_empty()
        );
    }
}
