//! The value and the gradient of each ranking loss, for one list.

use std::f32::consts::LN_2;

use pulp::Simd;

use super::list::{Column, List};
use super::pairs::{Pair, sum_pairs};
use super::ranks::{Places, Ranks};
use crate::ranking::{Formula, Gain, Ndcg, Penalty};
use fused_ops::lanes::Lanes;

/// The caller loads `scores` and `labels`, and each loss sets `gradient`.
pub struct Ranking<S: Simd> {
    pub scores: Column<S>,
    pub labels: Column<S>,
    pub gradient: Column<S>,
    ranks: Ranks<S>,
    places: Places<S>,
    shares: Column<S>,
    scratch: [Column<S>; 3],
}

impl<S: Simd> Ranking<S> {
    #[inline(always)]
    pub fn new(simd: S, items: usize) -> Self {
        let column = Column::new(simd, items);
        Self {
            scores: column.clone(),
            labels: column.clone(),
            gradient: column.clone(),
            ranks: Ranks::new(simd, items),
            places: Places::new(simd, items),
            scratch: std::array::from_fn(|_| column.clone()),
            shares: column,
        }
    }

    /// The value, and how many terms it adds to a mean.
    #[inline(always)]
    pub fn compute(&mut self, list: &List<S>, formula: Formula) -> (f32, f32) {
        match formula {
            Formula::ApproxNdcg { alpha, ndcg } => {
                (self.approx_ndcg(list, alpha as f32, ndcg), 1.0)
            }
            Formula::ApproxMrr { alpha } => (self.approx_mrr(list, alpha as f32), 1.0),
            Formula::ListMle => (self.list_mle(list), 1.0),
            Formula::Softmax => unreachable!("it has a kernel of its own"),
            Formula::Pairwise { penalty, weights } => self.pairwise(list, penalty, weights),
        }
    }

    /// Sets `shares` to each gain divided by the ideal DCG, with discounts of `1 / ln(1 + r)`.
    #[inline(always)]
    fn share_gains(&mut self, list: &List<S>, Ndcg { gain, top }: Ndcg) {
        let best = list.largest(&self.labels);
        self.places.find(list, &self.labels);
        let mut ideal = list.splat(0.0);
        for block in list.blocks() {
            let labels = self.labels.at(block);
            let gains = match gain {
                Gain::Pow2 => {
                    let one = list.splat(best.max(0.0) * -LN_2).exp();
                    labels.gt(0.0).pick(((labels - best) * LN_2).exp() - one, 0.0)
                }
                Gain::Exp => list.real(block).pick((labels - best).exp(), 0.0),
            };
            ideal = gains.mul_add(discounts(self.places.values.at(block), top), ideal);
            self.shares.set(block, gains);
        }
        let ideal = ideal.sum();
        let scale = if ideal > 0.0 { ideal.recip() } else { 0.0 };
        for block in list.blocks() {
            self.shares.set(block, self.shares.at(block) * scale);
        }
    }

    #[inline(always)]
    pub fn approx_ndcg(&mut self, list: &List<S>, alpha: f32, ndcg: Ndcg) -> f32 {
        self.ranks.prepare(list, &self.scores, alpha);
        self.share_gains(list, ndcg);
        self.ranks.forward(list);
        let edge = if ndcg.top < list.len { Some(self.edge(list, ndcg.top)) } else { None };

        let (mut total, upstream) = (list.splat(0.0), &mut self.scratch[0]);
        for block in list.blocks() {
            let ranks = list.real(block).pick(self.ranks.values.at(block), 1.0);
            let discounts = (ranks + 1.0).ln().recip();
            let mut terms = self.shares.at(block) * discounts;
            // How fast a term's logarithm falls as its rank grows.
            let mut decay = discounts / (ranks + 1.0);
            if let Some(edge) = edge {
                let (outside, inside) = ((ranks - edge) * alpha).sigmoids();
                (terms, decay) = (terms * inside, outside.mul_add(alpha, decay));
            }
            total = total + terms;
            upstream.set(block, terms * decay);
        }
        self.ranks.backward(list, upstream, &mut self.gradient);
        -total.sum()
    }

    /// Halfway between the smoothed ranks of the last item in the top and the next.
    #[inline(always)]
    fn edge(&mut self, list: &List<S>, top: usize) -> f32 {
        self.places.find(list, &self.scores);
        let mut sum = list.splat(0.0);
        for block in list.blocks() {
            let places = self.places.values.at(block);
            let is_at_edge = places.eq(top as f32).or(places.eq(top as f32 + 1.0));
            sum = sum + is_at_edge.and(list.real(block)).pick(self.ranks.values.at(block), 0.0);
        }
        sum.sum() / 2.0
    }

    /// Needs only the rank of the leaders: the relevant items with the best score.
    #[inline(always)]
    fn approx_mrr(&mut self, list: &List<S>, alpha: f32) -> f32 {
        let zero = list.splat(0.0);
        let mut best = list.splat(f32::MIN);
        for block in list.blocks() {
            best = self.labels.at(block).ge(1.0).pick(best.max(self.scores.at(block)), best);
        }
        let best = best.largest();

        let (mut leaders, mut ahead, mut slopes, is_leader) =
            (zero, zero, zero, &mut self.scratch[0]);
        for block in list.blocks() {
            let (scores, real) = (self.scores.at(block), list.real(block));
            let leads = scores.eq(best).and(self.labels.at(block).ge(1.0));
            let (above, below) = ((scores - best) * alpha).sigmoids();
            let slope = leads.pick(0.0, real.pick(above * below, 0.0));
            is_leader.set(block, leads.pick(1.0, 0.0));
            self.gradient.set(block, slope);
            (leaders, ahead, slopes) =
                (leaders + is_leader.at(block), ahead + real.pick(above, 0.0), slopes + slope);
        }
        let (leaders, rank) = (leaders.sum(), ahead.sum() + 0.5);
        let reciprocal = if leaders > 0.0 { rank.recip() } else { 0.0 };
        let own = -slopes.sum() / leaders.max(1.0);
        for block in list.blocks() {
            let slopes = is_leader.at(block).mul_add(own, self.gradient.at(block));
            self.gradient.set(block, slopes * (alpha * reciprocal * reciprocal));
        }
        -reciprocal
    }

    /// In label order, with `M_k` the largest score from k on, two running sums of
    /// `exp(s − M_k)` give value and gradient, and neither can overflow or vanish.
    #[inline(always)]
    fn list_mle(&mut self, list: &List<S>) -> f32 {
        self.places.find(list, &self.labels);
        let places = &self.places.values.items()[..list.len];
        let [gaps, steps, sums] = &mut self.scratch;
        for (&place, &score) in places.iter().zip(self.scores.items()) {
            gaps.items_mut()[place as i32 as usize - 1] = score;
        }
        let mut best = gaps.items()[list.len - 1];
        for (gap, step) in gaps.items_mut()[..list.len].iter_mut().zip(steps.items_mut()).rev() {
            let later = best;
            best = if *gap > best { *gap } else { best };
            (*gap, *step) = (*gap - best, later - best);
        }
        let (mut total, powers) = (list.splat(0.0), &mut self.shares);
        for block in list.blocks() {
            let gaps = list.real(block).pick(gaps.at(block), 0.0);
            total = total - gaps;
            powers.set(block, gaps.exp());
            steps.set(block, list.real(block).pick(steps.at(block), 0.0).exp());
        }

        let (powers, steps) = (&powers.items()[..list.len], &steps.items()[..list.len]);
        let mut running = 0.0;
        for ((sum, power), step) in sums.items_mut().iter_mut().zip(powers).zip(steps).rev() {
            running = running * step + power;
            *sum = running;
        }
        for block in list.blocks() {
            let lanes = list.real(block).pick(sums.at(block), 1.0);
            total = total + lanes.ln();
            sums.set(block, lanes.recip());
        }
        running = 0.0;
        for ((slope, power), step) in sums.items_mut().iter_mut().zip(powers).zip(steps) {
            running += *slope;
            *slope = power * running - 1.0;
            running *= step;
        }
        for (slope, &place) in self.gradient.items_mut().iter_mut().zip(places) {
            *slope = sums.items()[place as i32 as usize - 1];
        }
        total.sum()
    }

    #[inline(always)]
    fn pairwise(&mut self, list: &List<S>, penalty: Penalty, weights: Option<Ndcg>) -> (f32, f32) {
        if let Some(ndcg) = weights {
            self.share_gains(list, ndcg);
            self.places.find(list, &self.scores);
            for block in list.blocks() {
                self.scratch[0].set(block, discounts(self.places.values.at(block), ndcg.top));
            }
        }
        let ([discounts, losses, counts], scores, labels) =
            (&mut self.scratch, &self.scores, &self.labels);
        let sums = [&mut self.gradient, &mut *losses, &mut *counts];
        match weights {
            None => sum_pairs(list, penalty, [scores, labels], sums),
            Some(_) => sum_pairs(list, penalty, [scores, labels, &self.shares, discounts], sums),
        }
        let (mut loss, mut count) = (list.splat(0.0), list.splat(0.0));
        for block in list.blocks() {
            loss = loss + list.real(block).pick(losses.at(block), 0.0);
            count = count + list.real(block).pick(counts.at(block), 0.0);
        }
        // Both items of a pair have counted it.
        (loss.sum() / 2.0, count.sum() / 2.0)
    }
}

#[inline(always)]
fn discounts<S: Simd>(places: Lanes<S>, top: usize) -> Lanes<S> {
    places.gt(top as f32).pick(0.0, (places + 1.0).ln().recip())
}

/// An item is its score and label and, for LambdaRank, its share and discount. The sums are the
/// gradient, the loss and the pairs.
impl<S: Simd, const IN: usize> Pair<S, IN, 3> for Penalty {
    #[inline(always)]
    fn add(
        self,
        i: [Lanes<S>; IN],
        j: [Lanes<S>; IN],
        to_i: &mut [Lanes<S>; 3],
        to_j: &mut [Lanes<S>; 3],
    ) {
        let sign = i[1].gt(j[1]).pick(1.0, j[1].gt(i[1]).pick(-1.0, 0.0));
        let (lead, count) = ((i[0] - j[0]) * sign, sign.abs());
        let (loss, push) = match self {
            Self::Logistic => {
                let tail = (-lead.abs()).exp();
                ((-lead).max(0.0) + tail.ln_1p(), lead.gt(0.0).pick(tail, 1.0) / (tail + 1.0))
            }
            Self::Hinge => ((-lead + 1.0).max(0.0), lead.ge(1.0).pick(0.0, 1.0)),
        };
        let (push, weight) = match (&i[2..], &j[2..]) {
            (&[share_i, discount_i], &[share_j, discount_j]) => {
                let swap = ((share_i - share_j) * (discount_i - discount_j)).abs();
                (push * swap, swap)
            }
            _ => (push, count),
        };
        *to_i = [push.mul_sub_from(sign, to_i[0]), loss.mul_add(weight, to_i[1]), to_i[2] + count];
        *to_j = [push.mul_add(sign, to_j[0]), loss.mul_add(weight, to_j[1]), to_j[2] + count];
    }
}
