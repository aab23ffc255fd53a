//! Attention with one query for each sequence and head, on packed tokens.

use burn::tensor::DType;
use fused_ops::{Layout, Matrix, Operation, Outputs};

/// From `[heads × sequences, width]` probes and `[tokens, width]` tokens to
/// `[heads × sequences, width + longest]`: each probe's mix of its sequence's tokens, and then its
/// scores before the softmax, which are 0 past the sequence's end. Only the CPU has a kernel.
pub struct Pool {
    pub lengths: Vec<usize>,
    pub longest: usize,
}

impl Operation for Pool {
    fn runs_on(&self, target: fused_ops::Target) -> bool {
        target == fused_ops::Target::Cpu && super::runs_on(target)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], inputs[0].0[1] + self.longest].into(), DType::F32)]
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        super::cpu::pool::pool(self, inputs)
    }
}
