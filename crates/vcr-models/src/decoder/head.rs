//! From the last layer's states to the probabilities of tokens.

use burn::prelude::*;
use fused_ops::Target;
use itertools::Itertools;
use rayon::prelude::*;

use super::Decoder;
use crate::kernels::{self, Adapted, Layer, LogLikelihood};
use crate::layers::{product_type, select_rows, widen};

impl Decoder {
    /// `[targets, 1]`, for pairs of a row of `states` and the token that follows it. Only those rows
    /// get logits, a few at a time.
    pub fn log_likelihoods<B: Backend>(
        &self,
        states: Tensor<B, 2>,
        targets: impl Iterator<Item = (usize, u32)>,
    ) -> Tensor<B, 2> {
        let rows_at_once = match kernels::target::<B>() {
            Some(Target::Gpu) => {
                (1 << 27) / self.config.vocab_size.max(1 << 16).next_power_of_two()
            }
            _ => 384,
        };
        let (states, targets) = (self.norm.clone().apply(vec![states]), Vec::from_iter(targets));
        let parts = targets.chunks(rows_at_once).map(|targets| {
            let head = LogLikelihood {
                weight: self.lm_head.clone(),
                targets: targets.iter().map(|&(_, id)| id).collect(),
                factors: product_type(),
                is_training: B::ad_enabled(&states.device()),
            };
            head.apply(vec![widen(select_rows(
                states.clone(),
                targets.iter().map(|&(row, _)| row),
            ))])
        });
        Tensor::cat(parts.collect(), 0)
    }

    /// `[rows, tokens]`, from the last layer's `states`.
    pub fn logits<B: Backend>(&self, states: Tensor<B, 2>, may_round: bool) -> Tensor<B, 2> {
        let normed = self.norm.clone().apply(vec![states]);
        Adapted::frozen(self.lm_head.clone(), None, may_round).apply(vec![normed])
    }

    /// For each of the last layer's `states`, the tokens that a search with so many `beams` can go on
    /// with, and their log-probabilities. A single beam compares none, so it gets 0.
    pub fn likeliest<B: Backend>(
        &self,
        states: Tensor<B, 2>,
        beams: usize,
    ) -> Vec<Vec<(u32, f32)>> {
        let (logits, tokens) = (self.logits(states, true), self.config.vocab_size);
        if beams == 1 {
            // A failing device can return any number.
            let only = |id: u32| vec![(id.min(tokens as u32 - 1), 0.0)];
            return logits.argmax(1).into_data().iter().map(only).collect();
        }
        let logits = logits.into_data().convert::<f32>();
        // One of them may end the reply.
        let rows = logits.as_slice().expect("it is converted").par_chunks(tokens);
        rows.map(|row| top_log_probabilities(row, beams + 1)).collect()
    }
}

fn top_log_probabilities(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let numbered = (0..).zip(logits.iter().copied());
    let top = Vec::from_iter(numbered.k_smallest_by(count, |a, b| b.1.total_cmp(&a.1)));
    let largest = top[0].1;
    let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
    top.into_iter().map(|(id, logit)| (id, logit - largest - log_total as f32)).collect()
}
