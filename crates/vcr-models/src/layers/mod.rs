//! Layers that backbones and encoders share. Tokens pass through them packed, `[tokens, width]`,
//! so padding costs nothing and Burn's `Linear` never sees three axes, where its backward would
//! build one weight gradient per sequence.

mod batch_norm;
mod bert;
mod convolution;
mod dense;
mod encoder;
mod frozen;
mod grounding;
mod initializers;
pub(crate) mod lora;
mod lstm;
mod objects;
mod packing;
mod precision;
mod pretrained;
mod rows;
mod sentences;
mod transformer;

use burn::prelude::*;
use burn::tensor::activation::softmax;

pub(crate) use batch_norm::BatchNorm;
pub(crate) use bert::{BertConfig, TextEmbeddings, TextTokens};
pub(crate) use convolution::{Convolution, max_pool};
pub(crate) use dense::{
    LayerNorm, draw_mask, dropout, exact_linear, is_active, joined_linear, linear, linear_gelu,
    partial_linear,
};
pub(crate) use encoder::{Encoder, present};
pub use encoder::{Loss, MAX_POSITIONS, Maps};
pub(crate) use frozen::{FrozenLinear, to_host};
pub(crate) use grounding::{Grounding, dropout_by_sentence};
pub(crate) use initializers::{identity, orthogonal, xavier};
pub(crate) use lstm::BiLstm;
pub(crate) use objects::ObjectRows;
pub(crate) use packing::{MASKED, Packing, key_bias, padded_rows};
pub use precision::Precision;
pub(crate) use precision::{
    exact_product, narrow, product, product_type, unrounded_product, widen,
};
pub(crate) use pretrained::with_first_rows;
pub(crate) use rows::{max_over_rows, select_rows, sum_rows};
pub(crate) use sentences::{Sentences, Text};
pub(crate) use transformer::{TransformerLayer, self_attention};

/// A softmax over the last axis that is exactly 0 where `mask`, which may broadcast, is false.
pub fn masked_softmax<B: Backend, const D: usize>(
    scores: Tensor<B, D>,
    mask: Tensor<B, D, Bool>,
) -> Tensor<B, D> {
    let hidden = mask.bool_not().expand(scores.shape());
    softmax(scores.mask_fill(hidden, f32::NEG_INFINITY), D - 1)
}

/// Where each of several consecutive runs begins.
pub(crate) fn starts(lengths: &[usize]) -> Vec<usize> {
    lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect()
}
