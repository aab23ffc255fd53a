//! A frozen Llama-style decoder with LoRA adapters. Scoring, training and writing all go through
//! [`Decoder::forward`], and differ only in how they [attend](Attend).

mod cache;
mod checkpoint;
mod config;
mod head;

use burn::prelude::*;

pub use cache::KeyValueCache;
pub use config::{DecoderConfig, Position};

use crate::kernels::{
    Adapted, Attention, Block, Constant, Eager, Pass, Residual, RmsNorm, Rotary, SwiGlu,
};
use crate::layers::lora::{Adapter, Projection, Rounding};

/// Its parts are named as in the checkpoint.
pub struct Decoder {
    pub config: DecoderConfig,
    pub embed_tokens: Constant,
    layers: Vec<DecoderLayer>,
    norm: RmsNorm,
    lm_head: Constant,
}

struct DecoderLayer {
    input_layernorm: RmsNorm,
    qkv_proj: Projection,
    /// `q_norm` and `k_norm`, if the family has them.
    qk_norm: Option<RmsNorm>,
    o_proj: Projection,
    post_attention_layernorm: RmsNorm,
    gate_up_proj: Projection,
    down_proj: Projection,
}

/// From a layer's rotated queries, keys and values to its contexts.
pub trait Attend<B: Backend> {
    fn attend(&mut self, layer: usize, rotated: Tensor<B, 2>) -> Tensor<B, 2>;

    /// The operation that stands for `attend` in this layer, if nothing else is done there. The
    /// layer's attention block is then one operation, whose gradient can be checkpointed.
    fn as_operation(&self, _layer: usize) -> Option<Attention> {
        None
    }
}

impl<B: Backend, F: FnMut(usize, Tensor<B, 2>) -> Tensor<B, 2>> Attend<B> for F {
    fn attend(&mut self, layer: usize, rotated: Tensor<B, 2>) -> Tensor<B, 2> {
        self(layer, rotated)
    }
}

impl Decoder {
    /// For each layer, adapters on all its projections, which change nothing yet.
    pub fn adapters<B: Backend>(
        &self,
        rank: usize,
        scale: f32,
        device: &B::Device,
    ) -> Vec<Vec<Adapter<B>>> {
        let of_layer = |layer: &DecoderLayer| {
            [&layer.qkv_proj, &layer.o_proj, &layer.gate_up_proj, &layer.down_proj]
                .map(|frozen| Adapter::new(frozen, rank, scale, device))
                .into()
        };
        self.layers.iter().map(of_layer).collect()
    }

    /// From embeddings to the last layer's states, `[tokens, width]`. Embeddings may be several times
    /// as wide: their further parts are added to the states after the first layers, one each.
    pub fn forward<B: Backend>(
        &self,
        embeddings: Tensor<B, 2>,
        rotary: &Rotary,
        adapters: &[Vec<Adapter<B>>],
        rounding: Rounding,
        attend: &mut impl Attend<B>,
    ) -> Tensor<B, 2> {
        let parts = embeddings.dims()[1] / self.config.hidden_size;
        let mut parts = if parts > 1 { embeddings.chunk(parts, 1) } else { vec![embeddings] };
        let mut states = parts.remove(0);
        for (index, (layer, adapters)) in self.layers.iter().zip(adapters).enumerate() {
            let (qkv_proj, qkv_adapter) = layer.qkv_proj.adapted(adapters, rounding);
            let (o_proj, o_adapter) = layer.o_proj.adapted(adapters, rounding);
            let (input_layernorm, qk_norm) = (layer.input_layernorm.clone(), layer.qk_norm.clone());
            let self_attn = SelfAttention {
                input_layernorm,
                qkv_proj,
                qk_norm,
                rotary: rotary.clone(),
                o_proj,
            };
            let parameters = [qkv_adapter, o_adapter].concat();
            states = match attend.as_operation(index) {
                Some(attention) => Residual::around((self_attn, attention), states, parameters),
                None => {
                    let attend = |_: &mut _, rotated| attend.attend(index, rotated);
                    self_attn.forward(&mut Eager::new(parameters), states.clone(), attend) + states
                }
            };

            let (gate_up_proj, gate_up_adapter) = layer.gate_up_proj.adapted(adapters, rounding);
            let (down_proj, down_adapter) = layer.down_proj.adapted(adapters, rounding);
            let post_attention_layernorm = layer.post_attention_layernorm.clone();
            let mlp = Mlp { post_attention_layernorm, gate_up_proj, down_proj };
            states = Residual::around(mlp, states, [gate_up_adapter, down_adapter].concat());

            if let Some(injected) = parts.get(index) {
                states = states + injected.clone();
            }
        }
        states
    }
}

pub struct SelfAttention {
    pub input_layernorm: RmsNorm,
    pub qkv_proj: Adapted,
    pub qk_norm: Option<RmsNorm>,
    pub rotary: Rotary,
    pub o_proj: Adapted,
}

impl SelfAttention {
    fn forward<P: Pass>(
        &self,
        pass: &mut P,
        states: P::Rows,
        attend: impl FnOnce(&mut P, P::Rows) -> P::Rows,
    ) -> P::Rows {
        let normed = pass.apply(&self.input_layernorm, states);
        let mut projected = pass.linear(&self.qkv_proj, normed);
        if let Some(qk_norm) = &self.qk_norm {
            projected = pass.apply(qk_norm, projected);
        }
        let rotated = pass.apply(&self.rotary, projected);
        let context = attend(pass, rotated);
        pass.linear(&self.o_proj, context)
    }
}

impl Block for (SelfAttention, Attention) {
    fn forward<P: Pass>(&self, pass: &mut P, states: P::Rows) -> P::Rows {
        let (self_attn, attention) = self;
        self_attn.forward(pass, states, |pass, rotated| pass.apply(attention, rotated))
    }
}

struct Mlp {
    post_attention_layernorm: RmsNorm,
    gate_up_proj: Adapted,
    down_proj: Adapted,
}

impl Block for Mlp {
    fn forward<P: Pass>(&self, pass: &mut P, states: P::Rows) -> P::Rows {
        let normed = pass.apply(&self.post_attention_layernorm, states);
        let projected = pass.linear(&self.gate_up_proj, normed);
        let gated = pass.apply(&SwiGlu, projected);
        pass.linear(&self.down_proj, gated)
    }
}
