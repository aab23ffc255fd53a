//! The decoder's layers with their adapters.

use burn::prelude::*;
use fused_ops::Target;
use itertools::Itertools;
use rayon::prelude::*;

use super::adapters::Adapter;
use super::llama::{DOWN_PROJ, GATE_UP_PROJ, Llama, LlamaLayer, O_PROJ, QKV_PROJ};
use super::sequences;
use crate::kernels::{
    self, Adapted, Attention, Layer, LogLikelihood, Residual, RmsNorm, Rotary, Step, SwiGlu,
};
use crate::layers::{product_type, select_rows, widen};

pub struct DecoderLayer<'a, B: Backend> {
    pub frozen: &'a LlamaLayer,
    pub adapters: &'a [Adapter<B>],
    /// Each sequence's first token. Its state grows to thousands of times any other's (arXiv
    /// 2402.17762), and rounding on the way there would change the gradients by percents.
    pub first_rows: &'a [usize],
    /// Lets the CPU multiply the other rows in 16-bit integers.
    pub may_round: bool,
}

impl<B: Backend> DecoderLayer<'_, B> {
    pub fn attend(
        &self,
        states: Tensor<B, 2>,
        rotary: &Rotary,
        attention: &Attention,
    ) -> Tensor<B, 2> {
        let middle = [Step::Rotate(rotary.clone()), Step::Attend(attention.clone())];
        let [input_layernorm, _] = &self.frozen.norms;
        self.block(states, input_layernorm, QKV_PROJ, middle, O_PROJ)
    }

    pub fn mlp(&self, states: Tensor<B, 2>) -> Tensor<B, 2> {
        let [_, post_attention_layernorm] = &self.frozen.norms;
        self.block(states, post_attention_layernorm, GATE_UP_PROJ, [Step::Gate(SwiGlu)], DOWN_PROJ)
    }

    /// The queries, keys and values that [`attend`](Self::attend) makes of `states`.
    pub fn rotated(&self, states: Tensor<B, 2>, rotary: &Rotary) -> Tensor<B, 2> {
        let normed = self.frozen.norms[0].clone().apply(vec![states]);
        rotary.clone().apply(vec![self.project(QKV_PROJ, normed)])
    }

    pub fn project(&self, projection: usize, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let parameters = self.adapters[projection].parameters();
        self.operation(projection).apply([rows].into_iter().chain(parameters).collect())
    }

    fn operation(&self, projection: usize) -> Adapted {
        self.adapters[projection].operation(
            &self.frozen.projections[projection],
            self.may_round,
            self.first_rows,
        )
    }

    /// A norm, a projection, the `middle` steps and another projection, added to `states`.
    fn block(
        &self,
        states: Tensor<B, 2>,
        norm: &RmsNorm,
        first: usize,
        middle: impl IntoIterator<Item = Step>,
        last: usize,
    ) -> Tensor<B, 2> {
        let mut steps = vec![Step::Norm(norm.clone()), Step::Linear(self.operation(first))];
        steps.extend(middle.into_iter().chain([Step::Linear(self.operation(last))]));
        let parameters = [first, last].into_iter().flat_map(|at| self.adapters[at].parameters());
        Residual::new(steps).apply([states].into_iter().chain(parameters).collect())
    }
}

/// For each of the last layer's `states`, the tokens that a search with so many `beams` can go on
/// with, and their log-probabilities. A single beam compares none, so it gets 0.
pub fn likeliest<B: Backend>(
    llama: &Llama,
    states: Tensor<B, 2>,
    beams: usize,
) -> Vec<Vec<(u32, f32)>> {
    let ([tokens, width], device) = (llama.lm_head.dims(), states.device());
    // With an adapter of zeros, the head can use the kernels of the other frozen layers.
    let head = Adapted {
        weight: llama.lm_head.clone(),
        parts: std::iter::once(0..tokens).collect(),
        scale: 0.0,
        factors: product_type(),
        may_round: true,
        exact_rows: Vec::new(),
        is_replayed: false,
        prepared: Default::default(),
    };
    let adapter = [[1, width], [1, tokens]].map(|shape| Tensor::zeros(shape, &device));
    let normed = llama.norm.clone().apply(vec![states]);
    let logits = head.apply([normed].into_iter().chain(adapter).collect());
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

fn top_log_probabilities(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let numbered = (0..).zip(logits.iter().copied());
    let top = Vec::from_iter(numbered.k_smallest_by(count, |a, b| b.1.total_cmp(&a.1)));
    let largest = top[0].1;
    let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
    top.into_iter().map(|(id, logit)| (id, logit - largest - log_total as f32)).collect()
}

/// `[targets, 1]`. Only their rows of the last layer's `states` get logits, a few at a time.
pub fn log_likelihoods<B: Backend>(
    llama: &Llama,
    states: Tensor<B, 2>,
    targets: &[sequences::Target],
) -> Tensor<B, 2> {
    let rows_at_once = if kernels::target::<B>() == Some(Target::Gpu) { 2048 } else { 384 };
    let states = llama.norm.clone().apply(vec![states]);
    let parts = targets.chunks(rows_at_once).map(|targets| {
        let head = LogLikelihood {
            weight: llama.lm_head.clone(),
            targets: targets.iter().map(|target| target.id).collect(),
            factors: product_type(),
            is_training: B::ad_enabled(&states.device()),
        };
        head.apply(vec![widen(select_rows(
            states.clone(),
            targets.iter().map(|target| target.row),
        ))])
    });
    Tensor::cat(parts.collect(), 0)
}
