//! The softmax loss. Each step runs over many lists before the next, so that the processor can
//! overlap them, and the logarithms have one list in each lane.

use fused_ops::lanes::Lanes;
use pulp::Simd;

use super::list::Column;
use super::rows::{read, update};

/// So many lists of a usual length stay in the first-level cache between the steps.
const LISTS: usize = 16;

#[inline(always)]
pub fn softmax<S: Simd>(
    simd: S,
    [scores, labels, mask]: [&[f32]; 3],
    [values, counts, gradient]: [&mut [f32]; 3],
) {
    let (items, zero) = (scores.len() / values.len(), Lanes::splat(simd, 0.0));
    let [mut bests, mut totals, mut weights, mut losses] =
        std::array::from_fn(|_| Column::new(simd, LISTS));
    for first in (0..values.len()).step_by(LISTS) {
        let lists = LISTS.min(values.len() - first);
        let row = |list: usize| (first + list) * items..(first + list + 1) * items;
        for list in 0..lists {
            let mut best = zero + f32::MIN;
            read(
                simd,
                [&scores[row(list)], &mask[row(list)]],
                #[inline(always)]
                |[score, mask]| {
                    best = best.max(mask.gt(0.0).pick(score, f32::MIN));
                },
            );
            bests.items_mut()[list] = best.largest();
        }
        for list in 0..lists {
            let (best, [mut total, mut weight, mut shortfall]) = (bests.items()[list], [zero; 3]);
            let given = [&scores[row(list)], &labels[row(list)], &mask[row(list)]];
            update(
                simd,
                given,
                [&mut gradient[row(list)]],
                #[inline(always)]
                |[score, label, mask], [power]| {
                    let real = mask.gt(0.0);
                    let (gap, label) = (real.pick(score - best, f32::MIN), real.pick(label, 0.0));
                    *power = gap.exp();
                    (total, weight) = (total + *power, weight + label);
                    shortfall = gap.mul_sub_from(label, shortfall);
                },
            );
            totals.items_mut()[list] = total.sum();
            weights.items_mut()[list] = weight.sum();
            losses.items_mut()[list] = shortfall.sum();
        }
        for block in 0..lists.div_ceil(S::F32_LANES) {
            // Only an empty list's total is below 1. The fault is NaN unless every input is finite.
            let (total, fault) = (totals.at(block).max(1.0), losses.at(block) * 0.0);
            losses.set(block, total.ln().mul_add(weights.at(block), losses.at(block) + fault));
            weights.set(block, weights.at(block) / total + fault);
        }
        for list in 0..lists {
            let (given, share) = ([&labels[row(list)], &mask[row(list)]], weights.items()[list]);
            update(
                simd,
                given,
                [&mut gradient[row(list)]],
                #[inline(always)]
                |[label, mask], [power]| {
                    *power = mask.gt(0.0).pick(power.mul_add(share, -label), 0.0);
                },
            );
            values[first + list] = losses.items()[list];
            counts[first + list] = f32::from(totals.items()[list] > 0.0);
        }
    }
}
