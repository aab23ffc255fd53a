//! The recurrence of a bidirectional LSTM, over all its time steps.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::sigmoid;
use fused_ops::{Layout, Operation};

use super::product::plain_product;
use super::{Layer, Prepared, SumRows, unpack};
use crate::layers::starts;

/// The inputs are each direction's `[tokens, 4 × hidden]` gates before the recurrence, and then
/// each one's `[hidden, 4 × hidden]` weights. The output is `[tokens, 2 × hidden]`, and 0 past the
/// last sequence.
pub struct Lstm {
    pub lengths: Vec<usize>,
    /// The type of the products' factors.
    pub factors: DType,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub prepared: Prepared,
}

impl Lstm {
    /// Each sequence's first token and length. With the longest first, those still running at any
    /// step are a prefix.
    pub(super) fn sequences(&self) -> Vec<(usize, usize)> {
        let mut sequences: Vec<_> =
            starts(&self.lengths).into_iter().zip(self.lengths.iter().copied()).collect();
        sequences.sort_by_key(|&(_, length)| std::cmp::Reverse(length));
        sequences
    }

    /// The tokens of each time step.
    pub(super) fn steps(&self, is_reverse: bool) -> Vec<Vec<usize>> {
        let sequences = self.sequences();
        let step = |time: usize| {
            let running = sequences.iter().take_while(|&&(_, length)| length > time);
            running
                .map(|(start, length)| start + if is_reverse { length - 1 - time } else { time })
                .collect()
        };
        (0..sequences[0].1).map(step).collect()
    }

    fn plain_direction<B: Backend>(
        &self,
        inputs: Tensor<B, 2>,
        recurrent: Tensor<B, 2>,
        is_reverse: bool,
    ) -> Tensor<B, 2> {
        let (steps, tokens) = (self.steps(is_reverse), inputs.dims()[0]);
        // Burn's `Fusion` has a kernel for one row that misreads a transposed weight.
        let running: Vec<_> = steps.iter().map(|step| step.len().max(2)).collect();
        let places = steps.iter().zip(starts(&running));
        let places = places.flat_map(|(step, first)| (first..).zip(step.iter().copied()));
        let by_time = SumRows::new(running.iter().sum(), places);
        let by_token = by_time.transposed(tokens);

        let mut states: Vec<Tensor<B, 2>> = Vec::with_capacity(running.len());
        let mut cell: Option<Tensor<B, 2>> = None;
        for mut gates in split_rows(by_time.plain(vec![inputs]), &running) {
            let [rows, width] = gates.dims();
            let still_running =
                |t: Tensor<B, 2>| if t.dims()[0] == rows { t } else { t.narrow(0, 0, rows) };
            if let Some(state) = states.last() {
                let state = still_running(state.clone());
                gates = gates + plain_product(state, recurrent.clone(), self.factors);
            }
            let [input, forget, update, output] =
                [0, 1, 2, 3].map(|gate| gates.clone().narrow(1, gate * width / 4, width / 4));
            let mut next = sigmoid(input) * update.tanh();
            if let Some(cell) = cell {
                next = next + sigmoid(forget) * still_running(cell);
            }
            states.push(sigmoid(output) * next.clone().tanh());
            cell = Some(next);
        }
        by_token.plain(vec![Tensor::cat(states, 0)])
    }
}

impl Layer<2> for Lstm {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [forward, reverse, forward_weight, reverse_weight] = unpack(inputs);
        let states = vec![
            self.plain_direction(forward, forward_weight, false),
            self.plain_direction(reverse, reverse_weight, true),
        ];
        Tensor::cat(states, 1)
    }
}

impl Operation for Lstm {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], inputs[0].0[1] / 2].into(), inputs[0].1)]
    }

    kernels!(lstm::lstm);
}

/// Splits by halves, because the backward of each slice fills a tensor as large as its source.
fn split_rows<B: Backend>(rows: Tensor<B, 2>, counts: &[usize]) -> Vec<Tensor<B, 2>> {
    if counts.len() == 1 {
        return vec![rows];
    }
    let (early, late) = counts.split_at(counts.len() / 2);
    let middle: usize = early.iter().sum();
    let mut parts = split_rows(rows.clone().slice_dim(0, ..middle), early);
    parts.extend(split_rows(rows.slice_dim(0, middle..), late));
    parts
}
