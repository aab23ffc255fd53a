//! BERT's post-norm transformer layer, on packed tokens. Burn's own applies dropout before the
//! softmax and does not return raw scores.

use burn::nn::{Dropout, LayerNorm, Linear};
use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::{BertConfig, MASKED, indices, starts};

/// How packed tokens map to padded, per-head sequences and back.
pub struct Packing<B: Backend> {
    /// `[sequences, heads, longest]`
    dims: [usize; 3],
    to_padded: Tensor<B, 1, Int>,
    to_packed: Tensor<B, 1, Int>,
    first_tokens: Tensor<B, 1, Int>,
    /// `[sequences, heads, 1, longest]`: added to the scores, it hides the padding.
    key_bias: Tensor<B, 4>,
}

impl<B: Backend> Packing<B> {
    pub fn new(lengths: &[usize], heads: usize, device: &B::Device) -> Self {
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let starts = starts(lengths);
        let (mut to_padded, mut key_bias) = (Vec::new(), Vec::new());
        let mut to_packed = vec![0; lengths.iter().sum::<usize>() * heads];
        for (&start, &length) in starts.iter().zip(lengths) {
            for head in 0..heads {
                for place in 0..longest {
                    // Padding repeats the sequence's own last token, never another's.
                    let row = (start + place.min(length - 1)) * heads + head;
                    if place < length {
                        to_packed[row] = to_padded.len();
                    }
                    to_padded.push(row);
                    key_bias.push(if place < length { 0.0 } else { MASKED });
                }
            }
        }
        Self {
            dims: [lengths.len(), heads, longest],
            to_padded: indices(to_padded, device),
            to_packed: indices(to_packed, device),
            first_tokens: indices(starts, device),
            key_bias: Tensor::from_data(
                TensorData::new(key_bias, [lengths.len(), heads, 1, longest]),
                device,
            ),
        }
    }

    fn pad(&self, tokens: Tensor<B, 2>) -> Tensor<B, 4> {
        let ([sequences, heads, longest], [count, width]) = (self.dims, tokens.dims());
        let rows = tokens.reshape([count * heads, width / heads]).select(0, self.to_padded.clone());
        rows.reshape([sequences, heads, longest, width / heads])
    }

    fn pack(&self, padded: Tensor<B, 4>) -> Tensor<B, 2> {
        let [_, heads, _, head_width] = padded.dims();
        let rows = padded.flatten::<2>(0, 2).select(0, self.to_packed.clone());
        rows.reshape([-1, (heads * head_width) as i64])
    }
}

#[derive(Module, Debug)]
pub struct TransformerLayer<B: Backend> {
    attention: Attention<B>,
    intermediate: Linear<B>,
    output: Residual<B>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    query: Linear<B>,
    key: Linear<B>,
    value: Linear<B>,
    dropout: Dropout,
    output: Residual<B>,
}

#[derive(Module, Debug)]
struct Residual<B: Backend> {
    dense: Linear<B>,
    dropout: Dropout,
    norm: LayerNorm<B>,
}

impl<B: Backend> Residual<B> {
    fn forward(&self, update: Tensor<B, 2>, input: Tensor<B, 2>) -> Tensor<B, 2> {
        self.norm.forward(self.dropout.forward(self.dense.forward(update)) + input)
    }
}

impl<B: Backend> TransformerLayer<B> {
    pub fn new(config: &BertConfig, device: &B::Device) -> Self {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let residual = |input| Residual {
            dense: config.linear(input, width, device),
            dropout: config.dropout(),
            norm: config.layer_norm(width, device),
        };
        Self {
            attention: Attention {
                query: config.linear(width, width, device),
                key: config.linear(width, width, device),
                value: config.linear(width, width, device),
                dropout: config.dropout(),
                output: residual(width),
            },
            intermediate: config.linear(width, inner, device),
            output: residual(inner),
        }
    }

    /// Returns every token's new state, and the raw attention scores of each first token.
    ///
    /// # Shapes
    ///
    /// - tokens: `[tokens, width]`
    /// - output: `[tokens, width]` and `[sequences, heads, 1, longest]`
    pub fn forward(
        &self,
        tokens: Tensor<B, 2>,
        packing: &Packing<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 4>) {
        let queries = packing.pad(self.attention.query.forward(tokens.clone()));
        let (context, scores) = self.attend(queries, tokens.clone(), packing);
        (self.finish(packing.pack(context), tokens), scores.narrow(2, 0, 1))
    }

    /// As [`forward`](Self::forward), but only for each first token: `[sequences, width]`.
    pub fn forward_first(
        &self,
        tokens: Tensor<B, 2>,
        packing: &Packing<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 4>) {
        let first = tokens.clone().select(0, packing.first_tokens.clone());
        let ([sequences, width], heads) = (first.dims(), packing.dims[1]);
        let queries = self.attention.query.forward(first.clone()).reshape([
            sequences,
            heads,
            1,
            width / heads,
        ]);
        let (context, scores) = self.attend(queries, tokens, packing);
        (self.finish(context.reshape([sequences, width]), first), scores)
    }

    fn attend(
        &self,
        queries: Tensor<B, 4>,
        tokens: Tensor<B, 2>,
        packing: &Packing<B>,
    ) -> (Tensor<B, 4>, Tensor<B, 4>) {
        let keys = packing.pad(self.attention.key.forward(tokens.clone()));
        let values = packing.pad(self.attention.value.forward(tokens));
        let scale = (keys.dims()[3] as f64).sqrt().recip();
        let scores = (queries * scale).matmul(keys.transpose());
        let weights = softmax(scores.clone() + packing.key_bias.clone(), 3);
        (self.attention.dropout.forward(weights).matmul(values), scores)
    }

    fn finish(&self, context: Tensor<B, 2>, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let attended = self.attention.output.forward(context, input);
        self.output.forward(gelu(self.intermediate.forward(attended.clone())), attended)
    }
}

/// On a GPU, Burn's GELU takes its gradient from the tanh approximation, which is off by 1e-3.
/// Without gradients its own is right, and quicker.
fn gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    if !B::ad_enabled(&x.device()) {
        return burn::tensor::activation::gelu(x);
    }
    ((x.clone() * std::f64::consts::FRAC_1_SQRT_2).erf() * 0.5 + 0.5) * x
}
