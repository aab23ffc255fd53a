//! What a Llama layer does between its products.

use burn::prelude::*;
use burn::tensor::activation::silu;
use fused_ops::{Layout, Operation};

use super::{Constant, Layer, unpack};

/// `gain · x / √(mean(x²) + ε)`, on a whole row or on each of its first heads.
#[derive(Clone)]
pub struct RmsNorm {
    /// `[heads, head width]`. Any heads after those stay as they are.
    pub gain: Constant,
    pub epsilon: f32,
}

impl Layer<2> for RmsNorm {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [rows] = unpack(inputs);
        let ([heads, width], [height, columns]) = (self.gain.dims(), rows.dims());
        let gain = self.gain.tensor(&rows.device()).unsqueeze();
        let x = rows.clone().narrow(1, 0, heads * width).reshape([height, heads, width]);
        let normed =
            (x.clone() / (x.square().mean_dim(2) + self.epsilon).sqrt() * gain).flatten(1, 2);
        if heads * width == columns {
            return normed;
        }
        Tensor::cat(vec![normed, rows.slice_dim(1, heads * width..)], 1)
    }
}

impl Operation for RmsNorm {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs.to_vec()
    }

    kernels!(llama::rms_norm);
}

/// Rotary positions. A row holds queries, keys and values, and comes out with a copy of each key
/// and value for every head that shares it, as [`Attention`](super::Attention) reads them.
#[derive(Clone)]
pub struct Rotary {
    /// `[tokens, head width]`: the cosines of a token's angles, and then their sines.
    pub angles: Constant,
    pub heads: usize,
    /// The heads that share a key and a value.
    pub group: usize,
}

impl Rotary {
    pub(super) fn input_heads(&self) -> usize {
        self.heads + 2 * self.heads / self.group
    }

    /// The head of the input that a head of the output comes from.
    pub(super) fn source(&self, head: usize) -> usize {
        if head < self.heads { head } else { self.heads + (head - self.heads) / self.group }
    }
}

impl Layer<2> for Rotary {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [rows] = unpack(inputs);
        let (half, angles) = (self.angles.dims()[1] / 2, self.angles.tensor(&rows.device()));
        let [cos, sin] = [0, half].map(|first| angles.clone().narrow(1, first, half));
        let halves = (0..3 * self.heads).flat_map(|head| {
            let first = self.source(head) * 2 * half;
            let [x, y] = [first, first + half].map(|first| rows.clone().narrow(1, first, half));
            if head >= 2 * self.heads {
                return [x, y];
            }
            [x.clone() * cos.clone() - y.clone() * sin.clone(), y * cos.clone() + x * sin.clone()]
        });
        Tensor::cat(halves.collect(), 1)
    }
}

impl Operation for Rotary {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], 3 * self.heads * self.angles.dims()[1]].into(), inputs[0].1)]
    }

    kernels!(llama::rotary);
}

/// `silu(gate) · up`, which are a row's two halves.
#[derive(Clone)]
pub struct SwiGlu;

impl Layer<2> for SwiGlu {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [rows] = unpack(inputs);
        let [gate, up] = unpack(rows.chunk(2, 1));
        silu(gate) * up
    }
}

impl Operation for SwiGlu {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], inputs[0].0[1] / 2].into(), inputs[0].1)]
    }

    kernels!(llama::swiglu);
}
