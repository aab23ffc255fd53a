//! Greedy decoding, with a cache of each layer's keys and values.

use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::Smolvlm;
use crate::kernels::Layer;
use crate::layers::{MASKED, exact_product};

impl<B: Backend> Smolvlm<B> {
    /// The likeliest tokens after the embedded `prompt`, until the reply ends or has `most`.
    pub(super) fn decode_greedily(&self, prompt: Tensor<B, 2>, most: usize) -> Vec<u32> {
        let (llama, device) = (&self.frozen.llama, prompt.device());
        let (heads, head_width) = (llama.config.num_attention_heads, llama.config.head_width());
        let lm_head = llama.lm_head.tensor::<B>(&device).unsqueeze::<3>();
        let mut cache: Vec<Option<Tensor<B, 3>>> = vec![None; llama.layers.len()];
        let (mut states, mut seen, mut ids) = (prompt, 0, Vec::new());
        while ids.len() < most {
            let positions = Vec::from_iter(seen..seen + states.dims()[0]);
            let (rotary, new) = (llama.config.rotary(&positions), positions.len());
            seen += new;
            let bias = (positions.iter()).flat_map(|&query| {
                (0..seen).map(move |key| if key <= query { 0.0 } else { MASKED })
            });
            let bias = Tensor::from_data(TensorData::new(bias.collect(), [1, new, seen]), &device);

            for (layer, cached) in self.layers(&[]).zip(&mut cache) {
                let rotated = layer.rotated(states.clone(), &rotary);
                let rotated = rotated.reshape([new, 3 * heads, head_width]).swap_dims(0, 1);
                let own = rotated.clone().narrow(0, heads, 2 * heads);
                let all = Tensor::cat(cached.take().into_iter().chain([own]).collect(), 1);
                let [keys, values] = [0, heads].map(|first| all.clone().narrow(0, first, heads));
                *cached = Some(all);

                let scores = exact_product(rotated.narrow(0, 0, heads), keys.transpose());
                let weights = softmax(scores / (head_width as f64).sqrt() + bias.clone(), 2);
                let context = exact_product(weights, values).swap_dims(0, 1).flatten(1, 2);
                states = layer.mlp(layer.project(super::llama::O_PROJ, context) + states);
            }

            let last = llama.norm.clone().apply(vec![states.narrow(0, new - 1, 1)]);
            let logits = exact_product(last.unsqueeze(), lm_head.clone().transpose());
            let id = logits.argmax(2).into_scalar().elem::<u32>();
            // A failing device can return any number.
            if id == self.frozen.chat.end || id as usize >= llama.config.vocab_size {
                break;
            }
            ids.push(id);
            states = llama.embed_tokens.rows(&[id as usize], &device);
        }
        ids
    }
}
