//! The smoothed NDCG of short lists, with one list in each lane. A pair is then computed once for
//! both passes, and nothing is summed across lanes.

use std::f32::consts::LN_2;

use fused_ops::lanes::Lanes;
use pulp::Simd;

use super::list::Column;
use super::ranks::MAX_SPREAD;
use crate::ranking::{Gain, Ndcg};

/// Up to here, the pairs' slopes stay in the first-level cache.
const MAX_ITEMS: usize = 32;

/// In each column, a block is an item and a lane is a list.
pub struct ShortLists<S: Simd> {
    simd: S,
    items: usize,
    alpha: f32,
    gain: Gain,
    /// `1 / ln(1 + place)`
    discounts: Vec<f32>,
    /// The scores, and then `exp(α s)`, which is 0 on padding.
    keys: Column<S>,
    /// The labels, and then the gains.
    gains: Column<S>,
    mask: Column<S>,
    /// The gains in order, and then `ln(1 + rank)`.
    sorted: Column<S>,
    /// The smoothed ranks, and then their gradient.
    ranks: Column<S>,
    /// `σ′` of each pair.
    slopes: Column<S>,
    gradient: Column<S>,
    values: Column<S>,
}

impl<S: Simd> ShortLists<S> {
    /// `None` for lists that are too long, or that `ndcg` cuts off.
    #[inline(always)]
    pub fn new(simd: S, items: usize, alpha: f32, ndcg: Ndcg) -> Option<Self> {
        if items > MAX_ITEMS.min(ndcg.top) {
            return None;
        }
        let column = Column::new(simd, items * S::F32_LANES);
        Some(Self {
            simd,
            items,
            alpha,
            gain: ndcg.gain,
            discounts: (1..=items).map(|place| (place as f32).ln_1p().recip()).collect(),
            keys: column.clone(),
            gains: column.clone(),
            mask: column.clone(),
            sorted: column.clone(),
            ranks: column.clone(),
            slopes: Column::new(simd, items * items / 2 * S::F32_LANES),
            gradient: column,
            values: Column::new(simd, 1),
        })
    }

    /// Computes the first lists of these rows, as many as there are lanes.
    #[inline(always)]
    pub fn compute(&mut self, scores: &[f32], labels: &[f32], mask: &[f32]) {
        transpose(scores, self.items, &mut self.keys);
        transpose(labels, self.items, &mut self.gains);
        transpose(mask, self.items, &mut self.mask);
        let unfit = self.prepare();
        let ideal = self.ideal_dcg();
        self.rank();
        let scale = ideal.gt(0.0).pick(ideal.recip(), 0.0);
        let mut total = unfit;
        for item in 0..self.items {
            let after = self.mask.at(item).gt(0.0).pick(self.ranks.at(item) + 1.0, 2.0);
            self.ranks.set(item, after);
            self.sorted.set(item, after.ln());
        }
        for item in 0..self.items {
            // How fast a term's logarithm falls as its rank grows.
            let after = self.ranks.at(item);
            let decay = (self.sorted.at(item) * after).recip();
            let term = self.gains.at(item) * scale * after * decay;
            total = total - term;
            self.ranks.set(item, term * self.alpha * decay);
        }
        self.values.set(0, total);
        self.backward();
    }

    /// The value of one of those lists, whose gradient is written to `row`. It is `None` if the list
    /// is empty, is not finite, or has scores too far apart.
    #[inline(always)]
    pub fn result(&self, lane: usize, row: &mut [f32]) -> Option<f32> {
        let value = Some(self.values.items()[lane]).filter(|value| !value.is_nan())?;
        for (slope, lanes) in row.iter_mut().zip(self.gradient.items().chunks_exact(S::F32_LANES)) {
            *slope = lanes[lane];
        }
        Some(value)
    }

    /// Sets the keys and the gains. Returns 0, or NaN for a list that has no result.
    #[inline(always)]
    fn prepare(&mut self) -> Lanes<S> {
        let least = Lanes::splat(self.simd, f32::MIN);
        let (mut high, mut low, mut best) = (least, -least, least);
        let mut faults = Lanes::splat(self.simd, 0.0);
        for item in 0..self.items {
            let (real, score, label) =
                (self.mask.at(item).gt(0.0), self.keys.at(item), self.gains.at(item));
            (high, low) = (real.pick(high.max(score), high), real.pick(low.min(score), low));
            best = real.pick(best.max(label), best);
            faults = faults + real.pick(score.mul_add(0.0, label * 0.0), 0.0);
        }
        let (middle, one) = (high * 0.5 + low * 0.5, (best.max(0.0) * -LN_2).exp());
        for item in 0..self.items {
            let (real, label) = (self.mask.at(item).gt(0.0), self.gains.at(item));
            self.keys.set(item, real.pick(((self.keys.at(item) - middle) * self.alpha).exp(), 0.0));
            let gain = match self.gain {
                Gain::Pow2 => label.gt(0.0).pick(((label - best) * LN_2).exp() - one, 0.0),
                Gain::Exp => (label - best).exp(),
            };
            self.gains.set(item, real.pick(gain, 0.0));
        }
        let is_narrow = Lanes::splat(self.simd, MAX_SPREAD).ge((high - low) * self.alpha);
        high.ge(low).and(is_narrow).pick(faults, f32::NAN)
    }

    /// An insertion sort without branches orders every lane's gains at once.
    #[inline(always)]
    fn ideal_dcg(&mut self) -> Lanes<S> {
        for item in 0..self.items {
            let mut carried = self.gains.at(item);
            for earlier in &mut self.sorted.blocks_mut()[..item] {
                let held = Lanes(self.simd, *earlier);
                (*earlier, carried) = (held.max(carried).1, held.min(carried));
            }
            self.sorted.set(item, carried);
        }
        let mut ideal = Lanes::splat(self.simd, 0.0);
        for (place, &discount) in self.discounts.iter().enumerate() {
            ideal = self.sorted.at(place).mul_add(discount, ideal);
        }
        ideal
    }

    /// Two padded items give NaN, which reaches only those two.
    #[inline(always)]
    fn rank(&mut self) {
        let simd = self.simd;
        for item in 0..self.items {
            let (own, mut rank) = (self.keys.at(item), Lanes::splat(simd, 1.0));
            let keys = &self.keys.blocks()[..item];
            let ranks = &mut self.ranks.blocks_mut()[..item];
            let slopes = &mut self.slopes.blocks_mut()[pairs_before(item)..][..item];
            for other in 0..item {
                let key = Lanes(simd, keys[other]);
                let share = (own + key).recip();
                let (behind, ahead) = (key * share, own * share);
                rank = rank + behind;
                ranks[other] = (Lanes(simd, ranks[other]) + ahead).1;
                slopes[other] = (behind * ahead).1;
            }
            self.ranks.set(item, rank);
        }
    }

    #[inline(always)]
    fn backward(&mut self) {
        let simd = self.simd;
        for item in 0..self.items {
            let (own, mut sum) = (self.ranks.at(item), Lanes::splat(simd, 0.0));
            let upstream = &self.ranks.blocks()[..item];
            let gradient = &mut self.gradient.blocks_mut()[..item];
            let slopes = &self.slopes.blocks()[pairs_before(item)..][..item];
            for other in 0..item {
                let pull = (Lanes(simd, upstream[other]) - own) * Lanes(simd, slopes[other]);
                sum = sum + pull;
                gradient[other] = (Lanes(simd, gradient[other]) - pull).1;
            }
            self.gradient.set(item, sum);
        }
        for item in 0..self.items {
            self.gradient.set(item, self.mask.at(item).gt(0.0).pick(self.gradient.at(item), 0.0));
        }
    }
}

#[inline(always)]
fn pairs_before(item: usize) -> usize {
    item * item.saturating_sub(1) / 2
}

/// Lanes past the last row keep what they held, and nobody asks for their result.
#[inline(always)]
fn transpose<S: Simd>(rows: &[f32], items: usize, column: &mut Column<S>) {
    for (lane, row) in (0..S::F32_LANES).zip(rows.chunks_exact(items)) {
        for (lanes, &value) in column.items_mut().chunks_exact_mut(S::F32_LANES).zip(row) {
            lanes[lane] = value;
        }
    }
}
