//! The value and both gradients of the alignment loss. Its criterion has one question in each lane.

use fused_ops::lanes::Lanes;
use pulp::Simd;

use super::comparison::{Comparer, Comparison};
use super::list::Column;
use super::rows::read;
use crate::alignment::Alignment;

/// One task of some questions. `maps` and `gradient` are `[questions, choices, maps, objects]`.
pub struct Task<'a> {
    pub maps: &'a [f32],
    pub labels: &'a [f32],
    pub gradient: &'a mut [f32],
    pub choices: usize,
}

impl Task<'_> {
    fn check(&self, question: usize) {
        let (label, choices) = (self.labels[question], self.choices);
        assert!(
            (0.0..choices as f32).contains(&label),
            "label {label} is not one of {choices} choices"
        );
    }

    /// One map of each of a question's choices, set against that of `other`'s correct choice.
    #[inline(always)]
    fn against<'a>(
        &'a mut self,
        other: &'a mut Task,
        [question, map, maps]: [usize; 3],
        mask: &'a [f32],
    ) -> Comparison<'a> {
        let start = |choice: usize| (choice * maps + map) * mask.len();
        let own = start(question * self.choices);
        let target = start(question * other.choices + other.labels[question] as usize);
        Comparison {
            maps: &self.maps[own..],
            of_maps: &mut self.gradient[own..],
            choices: self.choices,
            stride: maps * mask.len(),
            target: &other.maps[target..],
            of_target: &mut other.gradient[target..],
            mask,
        }
    }
}

#[inline(always)]
pub fn align<S: Simd>(
    simd: S,
    Alignment { similarity, temperature, margin, maps }: Alignment,
    [mut task, mut other]: [Task; 2],
    mask: &[f32],
    [values, counts]: [&mut [f32]; 2],
) {
    let (objects, lanes) = (mask.len() / values.len(), S::F32_LANES);
    let (sharpness, share) = ((temperature as f32).recip(), 0.5 / maps as f32);
    let mask_of = |question: usize| &mask[question * objects..][..objects];
    let most = task.choices.max(other.choices);
    let mut comparer = Comparer::new(simd, similarity, most, objects);
    let mut logits = Column::new(simd, most * lanes);
    let (mut labels, mut losses) = (Column::new(simd, 1), Column::new(simd, 1));
    // Each question that has an object, with how many it has.
    let mut present = Vec::with_capacity(lanes);

    for first in (0..values.len()).step_by(lanes) {
        present.clear();
        for (question, count) in (first..first + lanes).zip(&mut counts[first..]) {
            let mut size = Lanes::splat(simd, 0.0);
            read(
                simd,
                [mask_of(question)],
                #[inline(always)]
                |[real]| size = size + real,
            );
            if size.sum() > 0.0 {
                task.check(question);
                other.check(question);
                present.push((question, size.sum()));
                *count = 1.0;
            }
        }
        for _ in 0..2 {
            for map in 0..maps {
                for (lane, &(question, size)) in present.iter().enumerate() {
                    let comparison =
                        task.against(&mut other, [question, map, maps], mask_of(question));
                    comparer.forward(comparison, size, lane, &mut logits);
                    labels.items_mut()[lane] = task.labels[question];
                }
                let scales = [sharpness, share * sharpness];
                losses.set(0, criterion(&mut logits, task.choices, labels.at(0), scales, margin));
                for (lane, &(question, _)) in present.iter().enumerate() {
                    let comparison =
                        task.against(&mut other, [question, map, maps], mask_of(question));
                    comparer.backward(comparison, lane, &logits);
                    values[question] += losses.items()[lane] * share;
                }
            }
            std::mem::swap(&mut task, &mut other);
        }
    }
}

/// Returns the loss of the similarities in `logits` times `sharpness`, and replaces each by the
/// loss's gradient by its logit, times `scale`. All are NaN unless every similarity is finite.
#[inline(always)]
fn criterion<S: Simd>(
    logits: &mut Column<S>,
    choices: usize,
    labels: Lanes<S>,
    [sharpness, scale]: [f32; 2],
    margin: Option<f64>,
) -> Lanes<S> {
    let zero = Lanes::splat(labels.0, 0.0);
    let (mut right, mut best, mut fault) = (zero, zero + f32::MIN, zero);
    for choice in 0..choices {
        let logit = logits.at(choice) * sharpness;
        (right, best) = (labels.eq(choice as f32).pick(logit, right), best.max(logit));
        fault = logit.mul_add(0.0, fault);
        logits.set(choice, logit);
    }
    // `wrong` sums the wrong choices' gradients, before their division by `total`.
    let (mut loss, mut wrong, mut total) = (zero, zero, zero);
    for choice in 0..choices {
        let (logit, is_right) = (logits.at(choice), labels.eq(choice as f32));
        let slope = if let Some(margin) = margin {
            let excess = is_right.pick(0.0, (logit - right + margin as f32).max(0.0));
            loss = loss + excess;
            excess.gt(0.0).pick(1.0, 0.0)
        } else {
            (logit - best).exp()
        };
        (wrong, total) = (wrong + is_right.pick(0.0, slope), total + slope);
        logits.set(choice, slope);
    }
    if margin.is_some() {
        total = zero + (choices - 1) as f32;
        loss = loss / total;
    } else {
        loss = best - right + total.ln();
    }
    // Either loss ignores a shift of all logits, so their gradients sum to 0.
    let scale = total.recip().mul_add(scale, fault);
    for choice in 0..choices {
        logits.set(choice, labels.eq(choice as f32).pick(-wrong, logits.at(choice)) * scale);
    }
    loss + fault
}
