//! The similarities of one question's choices to a target map, and their gradients.

use std::array::from_fn;

use fused_ops::lanes::Lanes;
use pulp::Simd;

use super::list::{Column, List};
use super::pointwise::{Factors, Pointwise};
use super::ranking::Ranking;
use super::rows::{read, update};
use crate::alignment::{BuiltIn, Cosine, Dot, NegativeKl, NegativeMse, Rank};

/// So many choices share one pass over the target. A last group that is short repeats a choice.
const GROUP: usize = 4;

/// Each choice's map begins `stride` after the one before. Every row is as long as `mask`, and
/// `of_` marks a gradient.
pub struct Comparison<'a> {
    pub maps: &'a [f32],
    pub of_maps: &'a mut [f32],
    pub choices: usize,
    pub stride: usize,
    pub target: &'a [f32],
    pub of_target: &'a mut [f32],
    pub mask: &'a [f32],
}

/// Holds as many comparisons as there are lanes, between their two passes. In `logits`, a block is
/// a choice and a lane is a comparison.
pub struct Comparer<S: Simd> {
    similarity: BuiltIn,
    factors: Vec<Factors>,
    /// What [`Pointwise::add`] has returned, by group, lane and block.
    kept: Vec<[Lanes<S>; GROUP]>,
    /// Takes the gradients of repeated choices.
    spare: Vec<f32>,
    list: List<S>,
    /// For Align-Rank: its scores hold a map, and its labels the target.
    pair: Ranking<S>,
}

impl<S: Simd> Comparer<S> {
    #[inline(always)]
    pub fn new(simd: S, similarity: BuiltIn, choices: usize, objects: usize) -> Self {
        let ranked = if matches!(similarity, BuiltIn::Rank(_)) { objects } else { 0 };
        let blocks =
            if matches!(similarity, BuiltIn::Kl) { objects.div_ceil(S::F32_LANES) } else { 0 };
        Self {
            similarity,
            kept: vec![
                [Lanes::splat(simd, 0.0); GROUP];
                choices.div_ceil(GROUP) * S::F32_LANES * blocks
            ],
            factors: vec![[0.0; 3]; choices * S::F32_LANES],
            spare: vec![0.0; GROUP * objects],
            list: List::new(simd),
            pair: Ranking::new(simd, ranked),
        }
    }

    /// Sets the similarities over so many real `objects`. They are not finite unless the maps are.
    #[inline(always)]
    pub fn forward(&mut self, of: Comparison, objects: f32, lane: usize, logits: &mut Column<S>) {
        let logits = logits.items_mut();
        match self.similarity {
            BuiltIn::Dot => self.sum::<Dot>(of, objects, lane, logits),
            BuiltIn::Mse => self.sum::<NegativeMse>(of, objects, lane, logits),
            BuiltIn::Kl => self.sum::<NegativeKl>(of, objects, lane, logits),
            BuiltIn::Cosine => self.sum::<Cosine>(of, objects, lane, logits),
            BuiltIn::Rank(rank) => self.rank(of, rank, lane, logits),
        }
    }

    /// Adds to the maps' gradients, given those of the similarities.
    #[inline(always)]
    pub fn backward(&mut self, of: Comparison, lane: usize, logits: &Column<S>) {
        let logits = logits.items();
        match self.similarity {
            BuiltIn::Dot => self.pull::<Dot>(of, lane, logits),
            BuiltIn::Mse => self.pull::<NegativeMse>(of, lane, logits),
            BuiltIn::Kl => self.pull::<NegativeKl>(of, lane, logits),
            BuiltIn::Cosine => self.pull::<Cosine>(of, lane, logits),
            BuiltIn::Rank(_) => {
                for choice in 0..of.choices {
                    let factor = logits[choice * S::F32_LANES + lane];
                    let row = &mut of.of_maps[choice * of.stride..];
                    update(
                        self.list.simd,
                        [of.mask],
                        [row],
                        #[inline(always)]
                        |[mask], [slope]| {
                            *slope = mask.gt(0.0).pick(*slope * factor, 0.0);
                        },
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn sum<P: Pointwise>(&mut self, of: Comparison, objects: f32, lane: usize, logits: &mut [f32]) {
        let simd = self.list.simd;
        for first in (0..of.choices).step_by(GROUP) {
            let mut sums = [[Lanes::splat(simd, 0.0); 3]; GROUP];
            let mut block = of.first_kept::<S>(first, lane);
            read(
                simd,
                of.rows(first),
                #[inline(always)]
                |[mask, target, maps @ ..]| {
                    let real = mask.gt(0.0);
                    for at in 0..GROUP {
                        let kept =
                            P::add(&mut sums[at], real.pick(maps[at], 0.0), real.pick(target, 0.0));
                        if P::KEEPS {
                            self.kept[block][at] = kept;
                        }
                    }
                    block += 1;
                },
            );
            for (at, [a, b, c]) in sums.into_iter().enumerate() {
                let place = (first + at).min(of.choices - 1) * S::F32_LANES + lane;
                (logits[place], self.factors[place]) =
                    P::finish([a.sum(), b.sum(), c.sum()], objects);
            }
        }
    }

    #[inline(always)]
    fn pull<P: Pointwise>(&mut self, of: Comparison, lane: usize, logits: &[f32]) {
        for first in (0..of.choices).step_by(GROUP) {
            let (rows, mut factors) = (of.rows(first), [[0.0; 3]; GROUP]);
            let mut block = of.first_kept::<S>(first, lane);
            let mut outputs: [&mut [f32]; 1 + GROUP] = Default::default();
            let (mut own, mut spare) = (&mut of.of_maps[first * of.stride..], &mut self.spare[..]);
            for at in 0..GROUP {
                outputs[1 + at] = if first + at < of.choices {
                    let place = (first + at) * S::F32_LANES + lane;
                    factors[at] = from_fn(|part| self.factors[place][part] * logits[place]);
                    own.split_off_mut(..of.stride.min(own.len()))
                } else {
                    spare.split_off_mut(..of.mask.len())
                }
                .expect("the row is there");
            }
            outputs[0] = of.of_target;
            update(
                self.list.simd,
                rows,
                outputs,
                #[inline(always)]
                |[mask, target, maps @ ..], [of_target, of_maps @ ..]| {
                    let (real, mut pull) = (mask.gt(0.0), *of_target);
                    let kept = if P::KEEPS { self.kept[block] } else { maps };
                    block += 1;
                    for at in 0..GROUP {
                        let [by_map, by_target] =
                            P::slopes([maps[at], target, kept[at]], factors[at]);
                        (of_maps[at], pull) =
                            (of_maps[at] + real.pick(by_map, 0.0), pull + by_target);
                    }
                    *of_target = real.pick(pull, 0.0);
                },
            );
        }
    }

    /// The target gets no gradient, so a map's row can hold its slopes until they are scaled.
    #[inline(always)]
    fn rank(&mut self, of: Comparison, rank: Rank, lane: usize, logits: &mut [f32]) {
        let Self { list, pair, .. } = self;
        list.select(of.mask);
        let alpha = rank.alpha as f32 * if rank.scale_alpha { list.len as f32 } else { 1.0 };
        let of_target = list.load(of.target, &mut pair.labels);
        for choice in 0..of.choices {
            let fault =
                (list.load(&of.maps[choice * of.stride..], &mut pair.scores) + of_target).sum();
            logits[choice * S::F32_LANES + lane] = fault - pair.approx_ndcg(list, alpha, rank.ndcg);
            list.add_to(&mut of.of_maps[choice * of.stride..], &pair.gradient, -1.0);
        }
    }
}

impl<'a> Comparison<'a> {
    #[inline(always)]
    fn first_kept<S: Simd>(&self, first: usize, lane: usize) -> usize {
        (first / GROUP * S::F32_LANES + lane) * self.mask.len().div_ceil(S::F32_LANES)
    }

    /// The mask, the target, and a group's maps.
    #[inline(always)]
    fn rows(&self, first: usize) -> [&'a [f32]; 2 + GROUP] {
        let map = |at: usize| &self.maps[(first + at).min(self.choices - 1) * self.stride..];
        [self.mask, self.target, map(0), map(1), map(2), map(3)]
    }
}
