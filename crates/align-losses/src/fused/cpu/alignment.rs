//! The value and both gradients of the alignment loss, for one question.

use pulp::Simd;

use super::list::{Column, List};
use super::ranking::Ranking;
use crate::alignment::{Alignment, BuiltIn};

/// One task of a question. `maps` and `gradient` are `[choices, maps, objects]`.
pub struct Task<'a> {
    pub maps: &'a [f32],
    pub correct: usize,
    pub gradient: &'a mut [f32],
}

pub struct Aligner<S: Simd> {
    settings: Alignment,
    objects: usize,
    /// Its scores hold the map `p`, and its labels the target `t`.
    pair: Ranking<S>,
    /// For each choice, its similarity's gradients by `p` and by `t`.
    slopes: Vec<[Column<S>; 2]>,
    logits: Vec<f32>,
}

impl<S: Simd> Aligner<S> {
    #[inline(always)]
    pub fn new(simd: S, settings: Alignment, choices: usize, objects: usize) -> Self {
        let slopes = vec![[Column::new(simd, objects), Column::new(simd, objects)]; choices];
        Self { settings, objects, pair: Ranking::new(simd, objects), slopes, logits: Vec::new() }
    }

    /// Sets `task`'s choices against `other`'s correct one, and adds to both gradients.
    #[inline(always)]
    pub fn one_way(&mut self, list: &List<S>, task: &mut Task, other: &mut Task) -> f32 {
        let Alignment { temperature, margin, maps, .. } = self.settings;
        let (choices, share) = (task.maps.len() / (maps * self.objects), 0.5 / maps as f32);
        assert!(task.correct < choices, "label {} is not one of {choices} choices", task.correct);
        let mut total = 0.0;
        for map in 0..maps {
            let objects = self.objects;
            let start = |choice: usize| (choice * maps + map) * objects;
            let mut faults = list.load(&other.maps[start(other.correct)..], &mut self.pair.labels);
            self.logits.clear();
            for choice in 0..choices {
                faults = faults + list.load(&task.maps[start(choice)..], &mut self.pair.scores);
                let similarity = self.similarity(list, choice);
                self.logits.push(similarity / temperature as f32);
            }
            // 0, or NaN if an input is not finite.
            let fault = faults.sum();
            total += fault + criterion(&mut self.logits, task.correct, margin);
            for (choice, (slope, [by_map, by_target])) in
                self.logits.iter().zip(&self.slopes).enumerate()
            {
                let factor = slope * share / temperature as f32 + fault;
                list.add_to(&mut task.gradient[start(choice)..], by_map, factor);
                list.add_to(&mut other.gradient[start(other.correct)..], by_target, factor);
            }
        }
        total * share
    }

    #[inline(always)]
    fn similarity(&mut self, list: &List<S>, choice: usize) -> f32 {
        let [by_map, by_target] = &mut self.slopes[choice];
        let (maps, targets) = (&self.pair.scores, &self.pair.labels);
        let mut total = list.splat(0.0);
        match self.settings.similarity {
            BuiltIn::Dot => {
                for block in list.blocks() {
                    total = maps.at(block).mul_add(targets.at(block), total);
                    by_map.set(block, targets.at(block));
                    by_target.set(block, maps.at(block));
                }
            }
            BuiltIn::Mse => {
                let scale = (list.len as f32).recip();
                for block in list.blocks() {
                    let gap = maps.at(block) - targets.at(block);
                    total = gap.mul_sub_from(gap * scale, total);
                    by_map.set(block, gap * (-2.0 * scale));
                    by_target.set(block, gap * (2.0 * scale));
                }
            }
            BuiltIn::Kl => {
                for block in list.blocks() {
                    let p = maps.at(block);
                    let (own, target) =
                        (p + BuiltIn::KL_EPSILON, targets.at(block) + BuiltIn::KL_EPSILON);
                    let ratio = target / own;
                    let log_ratio = own.min(target).gt(0.0).pick(ratio.ln(), f32::NAN);
                    total = p.mul_add(log_ratio, total);
                    by_map.set(block, log_ratio - p / own);
                    by_target.set(block, p / target);
                }
            }
            BuiltIn::Cosine => {
                let (mut pp, mut tt) = (total, total);
                for block in list.blocks() {
                    let (p, t) = (maps.at(block), targets.at(block));
                    (total, pp, tt) = (p.mul_add(t, total), p.mul_add(p, pp), t.mul_add(t, tt));
                }
                let (dot, pp, tt) = (total.sum(), pp.sum(), tt.sum());
                let scale = (pp * tt).max(BuiltIn::MIN_SQUARED_NORMS).sqrt().recip();
                let is_clamped = pp * tt < BuiltIn::MIN_SQUARED_NORMS;
                let (along_p, along_t) = if is_clamped { (0.0, 0.0) } else { (dot / pp, dot / tt) };
                for block in list.blocks() {
                    let (p, t) = (maps.at(block), targets.at(block));
                    by_map.set(block, p.mul_add(-along_p, t) * scale);
                    by_target.set(block, t.mul_add(-along_t, p) * scale);
                }
                return dot * scale;
            }
            BuiltIn::Rank(rank) => {
                let alpha =
                    rank.alpha as f32 * if rank.scale_alpha { list.len as f32 } else { 1.0 };
                let loss = self.pair.approx_ndcg(list, alpha, rank.ndcg);
                for block in list.blocks() {
                    by_map.set(block, -self.pair.gradient.at(block));
                }
                return -loss;
            }
        }
        total.sum()
    }
}

/// Returns the loss, and replaces each logit by the loss's gradient.
fn criterion(logits: &mut [f32], correct: usize, margin: Option<f64>) -> f32 {
    let right = logits[correct];
    let loss = if let Some(margin) = margin {
        let (share, mut loss) = (((logits.len() - 1) as f32).recip(), 0.0);
        for (choice, logit) in logits.iter_mut().enumerate() {
            let excess = *logit - right + margin as f32;
            *logit = if excess > 0.0 && choice != correct { share } else { 0.0 };
            loss += excess * *logit;
        }
        loss
    } else {
        let best = logits.iter().copied().fold(right, f32::max);
        logits.iter_mut().for_each(|logit| *logit = (*logit - best).exp());
        let total: f32 = logits.iter().sum();
        logits.iter_mut().for_each(|power| *power /= total);
        best - right + total.ln()
    };
    // Either loss ignores a shift of all logits, so their gradients sum to 0.
    logits[correct] = 0.0;
    logits[correct] = -logits.iter().sum::<f32>();
    loss
}
