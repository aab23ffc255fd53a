//! BERT's post-norm transformer layer, on packed tokens. Burn's own applies dropout before the
//! softmax and does not return raw scores.

use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use fused_ops::Kernel;

use super::{
    BertConfig, LayerNorm, Packing, draw_mask, is_active, joined_linear, linear, linear_gelu,
    product, product_type, widen,
};
use crate::kernels::{self, Layer};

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
        self.norm.after_linear(&self.dense, &self.dropout, update, input)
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
    pub fn forward(&self, tokens: Tensor<B, 2>, packing: &Packing) -> Tensor<B, 2> {
        let Attention { query, key, value, dropout, .. } = &self.attention;
        let attention = kernels::Attention {
            ends: None,
            lengths: packing.lengths.clone(),
            heads: packing.heads,
            mask: draw_mask::<B>(dropout, &tokens.device()),
            factors: product_type(),
        };
        let projected = joined_linear(&[query, key, value], tokens.clone());
        self.finish(attention.apply(vec![projected]), tokens)
    }

    /// The new state of each sequence's first token, `[sequences, width]`, with its
    /// [`first_scores`](Self::first_scores).
    pub fn forward_first(
        &self,
        tokens: Tensor<B, 2>,
        packing: &Packing,
    ) -> (Tensor<B, 2>, Tensor<B, 3>) {
        let Attention { value, dropout, .. } = &self.attention;
        let first = widen(packing.first(tokens.clone()));
        let [sequences, width] = first.dims();
        let probes = self.probes(first.clone(), packing.heads);
        // With one query, mixing the tokens first leaves one vector per head to project.
        let (mixed, scores, total_weight) = pool(probes, tokens, packing, dropout);
        let mut context = product(mixed, by_head(value, packing.heads)).swap_dims(0, 1);
        if let Some(bias) = &value.bias {
            let bias = bias.val().reshape([1, packing.heads, width / packing.heads]);
            context = context + total_weight.map_or(bias.clone(), |weight| weight * bias);
        }
        (self.finish(context.reshape([sequences, width]), first), scores)
    }

    /// Each first token's attention before the softmax, `[sequences, heads, longest]`, up to a
    /// constant per head.
    pub fn first_scores(&self, tokens: Tensor<B, 2>, packing: &Packing) -> Tensor<B, 3> {
        let probes = self.probes(widen(packing.first(tokens.clone())), packing.heads);
        product(probes.swap_dims(0, 1), packing.pad(tokens).transpose())
    }

    /// `[heads, sequences, width]`: the one query, projected back through the keys' weights in
    /// place of every token forward.
    fn probes(&self, first: Tensor<B, 2>, heads: usize) -> Tensor<B, 3> {
        let [sequences, width] = first.dims();
        let queries = linear(&self.attention.query, first) / ((width / heads) as f64).sqrt();
        let queries = queries.reshape([sequences, heads, width / heads]).swap_dims(0, 1);
        product(queries, by_head(&self.attention.key, heads).transpose())
    }

    fn finish(&self, context: Tensor<B, 2>, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let attended = self.attention.output.forward(context, input);
        self.output.forward(linear_gelu(&self.intermediate, attended.clone()), attended)
    }
}

/// Each probe's mix of its sequence's tokens, in the probes' shape; its scores,
/// `[sequences, heads, longest]`; and the sum of its weights, unless that is known to be 1.
fn pool<B: Backend>(
    probes: Tensor<B, 3>,
    tokens: Tensor<B, 2>,
    packing: &Packing,
    dropout: &Dropout,
) -> (Tensor<B, 3>, Tensor<B, 3>, Option<Tensor<B, 3>>) {
    let ([heads, sequences, width], device) = (probes.dims(), probes.device());
    let pool = kernels::Pool { lengths: packing.lengths.clone(), longest: packing.longest };
    let is_plain = kernels::target::<B>().is_none() || is_active::<B>(dropout, &device);
    if let Some(kernel) = Kernel::find(&pool).filter(|_| !is_plain) {
        let pooled = kernel.run(pool, vec![probes.flatten(0, 1), tokens]).remove(0);
        let part = |first, count| {
            pooled.clone().narrow(1, first, count).reshape([heads, sequences, count])
        };
        return (part(0, width), part(width, packing.longest).swap_dims(0, 1), None);
    }
    let padded = packing.pad(tokens);
    let scores = product(probes.swap_dims(0, 1), padded.clone().transpose());
    let weights = dropout.forward(softmax(scores.clone() + packing.key_bias(&device), 2));
    (product(weights.clone(), padded).swap_dims(0, 1), scores, Some(weights.sum_dim(2)))
}

/// Without dropout, from `[tokens, 3 × width]` queries, keys and values to `[tokens, width]`.
pub fn self_attention<B: Backend>(
    projected: Tensor<B, 2>,
    lengths: Vec<usize>,
    heads: usize,
) -> Tensor<B, 2> {
    kernels::Attention { lengths, heads, ends: None, mask: None, factors: product_type() }
        .apply(vec![projected])
}

/// `[heads, width, width / heads]`
fn by_head<B: Backend>(projection: &Linear<B>, heads: usize) -> Tensor<B, 3> {
    let [inputs, outputs] = projection.weight.dims();
    projection.weight.val().reshape([inputs, heads, outputs / heads]).swap_dims(0, 1)
}

#[cfg(test)]
mod tests {
    use vcr_data::batch::Padding;

    use super::*;
    use crate::kernels::tests::{Cpu, assert_close, numbers, outcome};

    const LENGTHS: [usize; 5] = [1, 43, 8, 17, 3];
    const TOKENS: usize = 72;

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
        let packing = Packing::new(&LENGTHS, 0, 3, Padding::Exact);
        let alone = outcome(&[[TOKENS, 12]], |mut x| layer.forward_first(x.remove(0), &packing).0);
        let whole =
            outcome(&[[TOKENS, 12]], |mut x| packing.first(layer.forward(x.remove(0), &packing)));
        assert_close(&alone, &whole, 2e-5, "the first token");

        let scores = |tokens| {
            let scores = layer.forward_first(tokens, &packing).1;
            softmax(scores + packing.key_bias(&device), 2).flatten(0, 1)
        };
        let pooled = outcome(&[[TOKENS, 12]], |mut x| scores(x.remove(0)));
        let plain = outcome(&[[TOKENS, 12]], |mut x| fused_ops::plain(|| scores(x.remove(0))));
        assert_close(&pooled, &plain, 2e-5, "its scores");
    }
}
