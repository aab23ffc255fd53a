//! The layers that all the towers share.

use std::path::Path;

use burn::module::Param;
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;

use super::config::TowerConfig;
use crate::Result;
use crate::layers::{
    LayerNorm, joined_linear, linear, linear_gelu, linear_tanh_gelu, select_rows, self_attention,
};

#[derive(Module, Debug)]
pub struct Mlp<B: Backend> {
    fc1: Linear<B>,
    fc2: Linear<B>,
    has_tanh_gelu: bool,
}

impl<B: Backend> Mlp<B> {
    pub fn new(config: &TowerConfig, device: &B::Device) -> Self {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Self {
            fc1: LinearConfig::new(width, inner).init(device),
            fc2: LinearConfig::new(inner, width).init(device),
            has_tanh_gelu: config.has_tanh_gelu(),
        }
    }

    pub fn forward(&self, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let hidden = if self.has_tanh_gelu {
            linear_tanh_gelu(&self.fc1, rows)
        } else {
            linear_gelu(&self.fc1, rows)
        };
        linear(&self.fc2, hidden)
    }
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    norm1: LayerNorm<B>,
    query: Linear<B>,
    key: Linear<B>,
    value: Linear<B>,
    attended: Linear<B>,
    norm2: LayerNorm<B>,
    mlp: Mlp<B>,
    /// DINOv2's gains on the two updates.
    scale1: Option<Param<Tensor<B, 1>>>,
    scale2: Option<Param<Tensor<B, 1>>>,
}

impl<B: Backend> Layer<B> {
    fn new(config: &TowerConfig, device: &B::Device) -> Self {
        let width = config.hidden_size;
        let norm = || LayerNorm::new(width, config.epsilon(), device);
        let square = |has_bias| LinearConfig::new(width, width).with_bias(has_bias).init(device);
        let scale = || (config.family == "dinov2").then(|| Initializer::Ones.init([width], device));
        Self {
            norm1: norm(),
            query: square(config.qkv_bias),
            key: square(config.qkv_bias),
            value: square(config.qkv_bias),
            attended: square(true),
            norm2: norm(),
            mlp: Mlp::new(config, device),
            scale1: scale(),
            scale2: scale(),
        }
    }

    /// The new states of all tokens, or only of `kept`.
    fn forward(
        &self,
        mut states: Tensor<B, 2>,
        lengths: &[usize],
        heads: usize,
        kept: Option<&[usize]>,
    ) -> Tensor<B, 2> {
        let add = |states, update: Tensor<B, 2>, scale: &Option<Param<Tensor<B, 1>>>| match scale {
            Some(scale) => update * scale.val().unsqueeze() + states,
            None => update + states,
        };
        let projected = joined_linear(
            &[&self.query, &self.key, &self.value],
            self.norm1.forward(states.clone()),
        );
        let mut context = self_attention(projected, lengths.to_vec(), heads);
        if let Some(kept) = kept {
            [states, context] =
                [states, context].map(|rows| select_rows(rows, kept.iter().copied()));
        }
        let states = add(states, linear(&self.attended, context), &self.scale1);
        add(states.clone(), self.mlp.forward(self.norm2.forward(states)), &self.scale2)
    }
}

#[derive(Debug)]
pub struct Tower<B: Backend> {
    layers: Vec<Layer<B>>,
    norm: LayerNorm<B>,
    heads: usize,
}

impl<B: Backend> Tower<B> {
    pub fn load(folder: &Path, config: &TowerConfig, device: &B::Device) -> Result<Self> {
        // Mapped anew for each layer, the file is never resident beside its copy.
        let layer = |index| {
            let layer = config
                .weights(folder)?
                .load(&format!("layers.{index}."), Layer::new(config, device))?;
            Ok(layer.no_grad())
        };
        let norm = LayerNorm::new(config.hidden_size, config.epsilon(), device);
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: config.weights(folder)?.load("norm.", norm)?.no_grad(),
            heads: config.num_attention_heads,
        })
    }

    /// `states` holds sequences of `length` tokens. Returns the last states of all, or of `kept`.
    pub fn forward(
        &self,
        mut states: Tensor<B, 2>,
        length: usize,
        kept: Option<&[usize]>,
    ) -> Tensor<B, 2> {
        let lengths = vec![length; states.dims()[0] / length];
        for (index, layer) in self.layers.iter().enumerate() {
            states = layer.forward(
                states,
                &lengths,
                self.heads,
                kept.filter(|_| index + 1 == self.layers.len()),
            );
        }
        self.norm.forward(states)
    }
}
