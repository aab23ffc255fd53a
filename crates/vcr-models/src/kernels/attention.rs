//! Multi-head self-attention on packed sequences.

use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use fused_ops::{Layout, Operation};

use super::product::plain_product;
use super::{Layer, Mask, SumRows, unpack};
use crate::layers::{MASKED, key_bias, padded_rows, starts};

/// From `[tokens, 3 × width]` queries, keys and values to `[tokens, width]` contexts. Rows past
/// the last sequence give 0. The kernels store no matrix of weights.
#[derive(Clone)]
pub struct Attention {
    pub lengths: Vec<usize>,
    pub heads: usize,
    /// Makes it causal: token `t` is seen by the tokens `t..ends[t]`. So several continuations of
    /// one prefix can share a sequence. All of a sequence must see its first token.
    pub ends: Option<Arc<[u32]>>,
    /// Dropout on the weights.
    pub mask: Option<Mask>,
    /// The type of the plain form's factors.
    pub factors: DType,
}

impl Layer<2> for Attention {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let ([input], Self { lengths, heads, ends, mask, factors }) = (unpack(inputs), self);
        let (tokens, width) = (input.dims()[0], input.dims()[1] / 3);
        let (sequences, longest) = (lengths.len(), lengths.iter().copied().fold(0, usize::max));
        let bias = match ends {
            Some(ends) => causal_bias(&lengths, &ends, longest, &input.device()),
            None => key_bias(&lengths, longest, &input.device()),
        };
        let bias = bias.unsqueeze_dim::<4>(1);
        let padded = SumRows::select(padded_rows(&lengths, longest).flatten()).plain(vec![input]);
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let part = padded.clone().narrow(1, part * width, width);
            part.reshape([sequences, longest, heads, width / heads]).swap_dims(1, 2)
        });

        let scale = ((width / heads) as f64).sqrt().recip();
        let mut weights =
            softmax(plain_product(queries * scale, keys.transpose(), factors) + bias, 3);
        if let Some(mask) = mask {
            let factors = dropout_factors(mask, &lengths, heads, longest);
            weights = Tensor::from_data(factors, (&weights.device(), weights.dtype())) * weights;
        }
        let contexts = plain_product(weights, values, factors).swap_dims(1, 2);
        let places = starts(&lengths).into_iter().zip(&lengths).enumerate().flat_map(
            |(sequence, (start, &length))| (start..start + length).zip(sequence * longest..),
        );
        SumRows::new(tokens, places).plain(vec![contexts.reshape([sequences * longest, width])])
    }
}

/// `[sequences, heads, queries, keys]`. The kernels number a head's weights key by key, with each
/// key's queries padded to a multiple of 8.
fn dropout_factors(mask: Mask, lengths: &[usize], heads: usize, longest: usize) -> TensorData {
    let mut all = Vec::new();
    for (start, length) in starts(lengths).into_iter().zip(lengths) {
        let padded = length.next_multiple_of(8);
        for head in 0..heads {
            let own = mask.part(start * heads + head).factors(longest * (padded + 1));
            for query in 0..longest {
                all.extend((0..longest).map(|key| own[key * padded + query]));
            }
        }
    }
    TensorData::new(all, [lengths.len(), heads, longest, longest])
}

/// `[sequences, queries, keys]`
fn causal_bias<B: Backend>(
    lengths: &[usize],
    ends: &[u32],
    longest: usize,
    device: &B::Device,
) -> Tensor<B, 3> {
    let mut bias = vec![MASKED; lengths.len() * longest * longest];
    for ((start, length), bias) in
        starts(lengths).into_iter().zip(lengths).zip(bias.chunks_mut(longest * longest))
    {
        for (key, &end) in ends[start..start + length].iter().enumerate() {
            (key..end as usize - start).for_each(|query| bias[query * longest + key] = 0.0);
        }
    }
    Tensor::from_data(TensorData::new(bias, [lengths.len(), longest, longest]), device)
}

impl Operation for Attention {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], inputs[0].0[1] / 3].into(), inputs[0].1)]
    }

    kernels!(attention::attention);
}
