//! BERT's post-norm transformer layer, on packed tokens. Burn's own applies dropout before the
//! softmax and does not return raw scores.

use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::fused::{self, Mask};
use super::{BertConfig, LayerNorm, Packing, dropout, gelu, is_active, linear, product};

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
        self.norm.forward(dropout(&self.dropout, linear(&self.dense, update)) + input)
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

    /// Every token's new state, `[tokens, width]`.
    pub fn forward(&self, tokens: Tensor<B, 2>, packing: &Packing<B>) -> Tensor<B, 2> {
        let Attention { query, key, value, dropout, .. } = &self.attention;
        let inputs = [query, key, value].map(|projection| linear(projection, tokens.clone()));
        self.finish(attend(inputs, packing, dropout), tokens)
    }

    /// The new state of each sequence's first token, `[sequences, width]`, with its
    /// [`first_scores`](Self::first_scores).
    pub fn forward_first(
        &self,
        tokens: Tensor<B, 2>,
        packing: &Packing<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 3>) {
        let Attention { value, dropout, .. } = &self.attention;
        let (first, padded) = (packing.first(tokens.clone()), packing.pad(tokens));
        let [sequences, width] = first.dims();
        let scores = self.scores_of(first.clone(), padded.clone(), packing.heads);
        let weights = dropout.forward(softmax(scores.clone() + packing.key_bias.clone(), 2));
        // With one query, mixing the tokens first leaves one vector per head to project.
        let mixed = product(weights.clone(), padded).swap_dims(0, 1);
        let mut context = product(mixed, by_head(value, packing.heads)).swap_dims(0, 1);
        if let Some(bias) = &value.bias {
            let bias = bias.val().reshape([1, packing.heads, width / packing.heads]);
            context = context + weights.sum_dim(2) * bias;
        }
        (self.finish(context.reshape([sequences, width]), first), scores)
    }

    /// Each first token's attention before the softmax, `[sequences, heads, longest]`, up to a
    /// constant per head.
    pub fn first_scores(&self, tokens: Tensor<B, 2>, packing: &Packing<B>) -> Tensor<B, 3> {
        self.scores_of(packing.first(tokens.clone()), packing.pad(tokens), packing.heads)
    }

    /// Projects the one query back through the keys' weights, in place of every token forward.
    fn scores_of(&self, first: Tensor<B, 2>, padded: Tensor<B, 3>, heads: usize) -> Tensor<B, 3> {
        let [sequences, width] = first.dims();
        let queries = linear(&self.attention.query, first) / ((width / heads) as f64).sqrt();
        let queries = queries.reshape([sequences, heads, width / heads]).swap_dims(0, 1);
        let probes = product(queries, by_head(&self.attention.key, heads).transpose());
        product(probes.swap_dims(0, 1), padded.transpose())
    }

    fn finish(&self, context: Tensor<B, 2>, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let attended = self.attention.output.forward(context, input);
        self.output.forward(gelu(linear(&self.intermediate, attended.clone())), attended)
    }
}

/// `[heads, width, width / heads]`
fn by_head<B: Backend>(projection: &Linear<B>, heads: usize) -> Tensor<B, 3> {
    let [inputs, outputs] = projection.weight.dims();
    projection.weight.val().reshape([inputs, heads, outputs / heads]).swap_dims(0, 1)
}

/// From packed queries, keys and values to packed contexts.
fn attend<B: Backend>(
    inputs: [Tensor<B, 2>; 3],
    packing: &Packing<B>,
    dropout: &Dropout,
) -> Tensor<B, 2> {
    if !fused::is_available::<B>() {
        return plain_attend(inputs, packing, dropout);
    }
    let mask = is_active::<B>(dropout, &inputs[0].device()).then(|| Mask::draw(dropout.prob));
    fused::run(inputs, |inputs| {
        fused::attention(inputs, packing.lengths.clone(), packing.heads, mask)
    })
}

fn plain_attend<B: Backend>(
    inputs: [Tensor<B, 2>; 3],
    packing: &Packing<B>,
    dropout: &Dropout,
) -> Tensor<B, 2> {
    let [queries, keys, values] = inputs.map(|input| packing.pad_heads(input));
    let scale = (keys.dims()[3] as f64).sqrt().recip();
    let scores = product(queries * scale, keys.transpose());
    let weights = softmax(scores + packing.key_bias.clone().unsqueeze_dim(1), 3);
    packing.pack_heads(product(dropout.forward(weights), values))
}

#[cfg(test)]
mod tests {
    use burn::nn::DropoutConfig;
    use vcr_data::batch::Padding;

    use super::fused::testing::{Cpu, assert_same, numbers};
    use super::*;

    const LENGTHS: [usize; 5] = [1, 43, 8, 17, 3];
    const TOKENS: usize = 72;

    #[test]
    fn the_attention_kernel_equals_the_plain_form() {
        let none = DropoutConfig::new(0.0).init();
        for (heads, width) in [(3, 12), (2, 70)] {
            let packing = Packing::new(&LENGTHS, 0, heads, Padding::Exact, &Default::default());
            assert_same(
                [[TOKENS, width]; 3],
                |inputs| attend(inputs, &packing, &none),
                |inputs| plain_attend(inputs, &packing, &none),
            );
        }
    }

    #[test]
    fn the_first_token_alone_equals_its_row_of_the_whole_layer() {
        let sizes = serde_json::json!({
            "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1,
            "num_attention_heads": 3, "vocab_size": 1, "max_position_embeddings": 1,
            "type_vocab_size": 1, "layer_norm_eps": 1e-12, "initializer_range": 0.3,
        });
        let device = Default::default();
        let mut layer =
            TransformerLayer::<Cpu>::new(&serde_json::from_value(sizes).unwrap(), &device);
        let Attention { query, key, value, .. } = &mut layer.attention;
        for (salt, projection) in [query, key, value].into_iter().enumerate() {
            let bias = numbers([1, 12], salt).squeeze_dim(0).detach();
            projection.bias = Some(burn::module::Param::from_tensor(bias));
        }
        let packing = Packing::new(&LENGTHS, 0, 3, Padding::Exact, &device);
        assert_same(
            [[TOKENS, 12]],
            |[tokens]| layer.forward_first(tokens, &packing).0,
            |[tokens]| packing.first(layer.forward(tokens, &packing)),
        );
    }
}
