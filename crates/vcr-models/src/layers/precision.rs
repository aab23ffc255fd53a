//! Mixed precision. Burn has no autocast, but its casts have gradients.

use std::cell::Cell;

use burn::prelude::*;
use burn::tensor::FloatDType;

/// The numbers that the built-in backbones multiply matrices in. Weights, their gradients, norms
/// and softmaxes stay f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits throughout.
    #[default]
    F32,
    /// bfloat16 for the factors and the result of each large product.
    Bf16,
}

thread_local! {
    static CURRENT: Cell<Precision> = const { Cell::new(Precision::F32) };
}

impl Precision {
    /// Runs a forward pass in this precision. Its backward pass follows it.
    pub fn during<T>(self, forward: impl FnOnce() -> T) -> T {
        struct Restore(Precision);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        forward()
    }
}

pub fn is_reduced() -> bool {
    CURRENT.get() != Precision::F32
}

/// A matrix product in the current precision.
pub fn product<B: Backend, const D: usize>(
    left: Tensor<B, D>,
    right: Tensor<B, D>,
) -> Tensor<B, D> {
    match CURRENT.get() {
        Precision::F32 => left.matmul(right),
        Precision::Bf16 => {
            left.cast(FloatDType::BF16).matmul(right.cast(FloatDType::BF16)).cast(FloatDType::F32)
        }
    }
}
