//! Mixed precision. Burn has no autocast, but its casts have gradients.

use std::cell::RefCell;

use burn::prelude::*;
use burn::tensor::{DType, Element, FloatDType};
use fused_ops::Target;

use crate::kernels::{self, Layer, Product};

/// The numbers that the built-in backbones multiply matrices in. Weights, their gradients and the
/// arithmetic of norms and softmaxes stay f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// 32 bits. CUDA's tensor cores, from Ampere on, round a product's factors to TF32.
    #[default]
    F32,
    /// bfloat16 for each large product and, on a GPU, for the states between them.
    Bf16,
    /// The same in float16, for cards without bfloat16. Small gradients vanish in it, unless the
    /// loss is scaled up.
    F16,
}

thread_local! {
    static CURRENT: RefCell<DType> = const { RefCell::new(DType::F32) };
}

impl Precision {
    /// The type of a large product's factors.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    /// Runs a forward pass in this precision. Its backward pass follows it.
    pub fn during<T>(self, forward: impl FnOnce() -> T) -> T {
        fused_ops::with_switch(&CURRENT, self.dtype(), forward)
    }
}

/// That of the current precision.
pub fn product_type() -> DType {
    CURRENT.with_borrow(|value| *value)
}

/// Casts states to the products' type, where the kernels can keep them in it. Burn's own
/// operations do not mix types, so [`widen`] them before any of those sees them beside f32.
pub fn narrow<B: Backend>(states: Tensor<B, 2>) -> Tensor<B, 2> {
    if kernels::target::<B>() == Some(Target::Gpu) { cast(states, product_type()) } else { states }
}

pub fn widen<B: Backend>(states: Tensor<B, 2>) -> Tensor<B, 2> {
    cast(states, B::FloatElem::dtype())
}

/// Adds no step to the autodiff graph if there is nothing to do.
fn cast<B: Backend>(states: Tensor<B, 2>, dtype: DType) -> Tensor<B, 2> {
    if states.dtype() == dtype { states } else { states.cast(FloatDType::from(dtype)) }
}

/// A batch of matrix products in the current precision. The result is f32.
pub fn product<B: Backend>(left: Tensor<B, 3>, right: Tensor<B, 3>) -> Tensor<B, 3> {
    Product::new(product_type()).apply(vec![left, right])
}

/// The same in f32, whatever the precision.
pub fn exact_product<B: Backend>(left: Tensor<B, 3>, right: Tensor<B, 3>) -> Tensor<B, 3> {
    Product::new(DType::F32).apply(vec![left, right])
}

/// The same without TF32's rounding, for a small product whose values are then magnified.
pub fn unrounded_product<B: Backend>(left: Tensor<B, 3>, right: Tensor<B, 3>) -> Tensor<B, 3> {
    Product { factors: DType::F32, may_round: false }.apply(vec![left, right])
}
