//! Products with a frozen model's weights: its linear layers with their adapters, and its head.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::log_softmax;
use fused_ops::{Layout, Operation};

use super::product::plain_product;
use super::{Constant, Layer, Prepared, unpack};
use crate::layers::product_type;

/// Frozen linear layers side by side, each with a low-rank update: `x Wᵀ + b + scale · x Aᵀ B`.
///
/// The inputs are the rows, every part's `A` as `[parts × rank, inputs]`, and every part's `B` as
/// `[rank, outputs]`.
#[derive(Clone)]
pub struct Adapted {
    /// `[outputs, inputs]`
    pub weight: Constant,
    /// One row.
    pub bias: Option<Constant>,
    /// The outputs of each part. With none there is no update, and the rows are the only input.
    pub parts: Vec<Range<usize>>,
    pub scale: f32,
    pub factors: DType,
    /// Lets the CPU find the output in [fixed point](super::FixedPoint), as it does the gradient.
    pub may_round: bool,
    /// Rows whose output it still finds in f32.
    pub exact_rows: Vec<usize>,
    /// Only the backward pass is wanted, so a kernel returns its input in place of the output.
    pub is_replayed: bool,
    pub prepared: Prepared,
}

impl Adapted {
    /// Without an update.
    pub fn frozen(weight: Constant, bias: Option<Constant>, may_round: bool) -> Self {
        Self {
            weight,
            bias,
            parts: Vec::new(),
            scale: 0.0,
            factors: product_type(),
            may_round,
            exact_rows: Vec::new(),
            is_replayed: false,
            prepared: Prepared::default(),
        }
    }

    /// Its inputs beside the rows.
    pub fn parameters(&self) -> usize {
        if self.parts.is_empty() { 0 } else { 2 }
    }
}

impl Layer<2> for Adapted {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let (rows, device) = (inputs[0].clone(), inputs[0].device());
        let mut output = plain_product(rows, self.weight.tensor(&device).transpose(), self.factors);
        if let Some(bias) = &self.bias {
            output = output + bias.tensor(&device);
        }
        let Ok([rows, down, up]) = <[_; 3]>::try_from(inputs) else { return output };
        let (rank, low) = (up.dims()[0], plain_product(rows, down.transpose(), self.factors));
        let updates = self.parts.into_iter().enumerate().map(|(part, outputs)| {
            let low = low.clone().narrow(1, part * rank, rank);
            plain_product(low, up.clone().slice_dim(1, outputs), self.factors)
        });
        output + Tensor::cat(updates.collect(), 1) * self.scale
    }
}

impl Operation for Adapted {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], self.weight.dims()[0]].into(), inputs[0].1)]
    }

    kernels!(adapted::adapted);
}

/// From rows in f32 to the log-probability of each one's target, `[rows, 1]`. The kernels find the
/// gradient at once, and keep that in place of the logits.
pub struct LogLikelihood {
    /// `[tokens, width]`
    pub weight: Constant,
    pub targets: Vec<u32>,
    pub factors: DType,
    pub is_training: bool,
}

impl Layer<2> for LogLikelihood {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [rows] = unpack(inputs);
        let (device, shape) = (rows.device(), [self.targets.len(), 1]);
        let logits = plain_product(rows, self.weight.tensor(&device).transpose(), self.factors);
        let targets = Tensor::from_data(TensorData::new(self.targets, shape), &device);
        log_softmax(logits, 1).gather(1, targets)
    }
}

impl Operation for LogLikelihood {
    fn has_gradient(&self) -> bool {
        self.is_training
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], 1].into(), DType::F32)]
    }

    kernels!(adapted::log_likelihood);
}
