//! Batches of matrix products.

use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use fused_ops::{Layout, Operation, Target};

use super::{Layer, unpack};

/// `[batch, m, k] · [batch, k, n]`, with both factors cast to `factors`. The result is f32.
pub struct Product {
    pub factors: DType,
    /// Whether tensor cores may take the forward pass, which round f32 factors to TF32.
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub may_round: bool,
}

impl Product {
    pub fn new(factors: DType) -> Self {
        Self { factors, may_round: true }
    }
}

impl Layer<3> for Product {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 3>>) -> Tensor<B, 3> {
        let [left, right] = unpack(inputs);
        plain_product(left, right, self.factors)
    }
}

impl Operation for Product {
    const TAKES_STRIDES: bool = true;

    /// Burn's own product is the CPU's kernel.
    fn runs_on(&self, target: Target) -> bool {
        target == Target::Gpu && super::runs_on(target)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], inputs[0].0[1], inputs[1].0[2]].into(), DType::F32)]
    }

    kernels!(gpu product::batched);
}

pub fn plain_product<B: Backend, const D: usize>(
    left: Tensor<B, D>,
    right: Tensor<B, D>,
    factors: DType,
) -> Tensor<B, D> {
    if factors == DType::F32 {
        return left.matmul(right);
    }
    let factors = FloatDType::from(factors);
    left.cast(factors).matmul(right.cast(factors)).cast(FloatDType::F32)
}
