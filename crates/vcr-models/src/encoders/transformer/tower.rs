//! The layers that all the towers share.

use std::path::Path;

use burn::prelude::*;

use super::config::TowerConfig;
use crate::Result;
use crate::kernels::Gelu;
use crate::layers::{FrozenLinear, LayerNorm, select_rows, self_attention};
use crate::weights::Weights;

/// A processor wants a pass's states in its cache, and a GPU wants large products.
pub fn tokens_per_pass<B: Backend>() -> usize {
    if fused_ops::target::<B>() == Some(fused_ops::Target::Gpu) { 16_384 } else { 3200 }
}

/// Reads the parts whose tensors' names begin with `prefix`.
pub struct Parts<'a, B: Backend> {
    pub weights: &'a Weights,
    pub prefix: &'a str,
    pub config: &'a TowerConfig,
    pub device: &'a B::Device,
}

impl<B: Backend> Parts<'_, B> {
    pub fn tensor<const D: usize>(&self, name: &str, shape: [usize; D]) -> Result<Tensor<B, D>> {
        self.weights.of_shape(&format!("{}{name}", self.prefix), shape, self.device)
    }

    pub fn norm(&self, name: &str) -> Result<LayerNorm<B>> {
        let part = |part| self.tensor(&format!("{name}.{part}"), [self.config.hidden_size]);
        Ok(LayerNorm::frozen(part("weight")?, part("bias")?, self.config.epsilon()))
    }

    /// `shape` is `[outputs, inputs]`.
    pub fn linear(&self, name: &str, shape: [usize; 2]) -> Result<FrozenLinear<B>> {
        self.scaled_linear(name, shape, None, None)
    }

    /// DINOv2 has a gain on each of a layer's two updates, which is folded into their weights.
    fn scaled_linear(
        &self,
        name: &str,
        shape: [usize; 2],
        scale: Option<&str>,
        activation: Option<Gelu>,
    ) -> Result<FrozenLinear<B>> {
        let mut weight = self.tensor(&format!("{name}.weight"), shape)?;
        let mut bias = self.tensor(&format!("{name}.bias"), [shape[0]])?;
        if let Some(scale) = scale.filter(|_| self.config.family == "dinov2") {
            let scale = self.tensor(scale, [shape[0]])?;
            (weight, bias) = (weight * scale.clone().unsqueeze_dim(1), bias * scale);
        }
        Ok(FrozenLinear::new(weight, bias, activation))
    }

    /// To queries, keys and values, side by side.
    fn projection(&self) -> Result<FrozenLinear<B>> {
        let (width, mut weights, mut biases) = (self.config.hidden_size, Vec::new(), Vec::new());
        for name in ["query", "key", "value"] {
            weights.push(self.tensor(&format!("{name}.weight"), [width, width])?);
            biases.push(if self.config.qkv_bias {
                self.tensor(&format!("{name}.bias"), [width])?
            } else {
                Tensor::zeros([width], self.device)
            });
        }
        Ok(FrozenLinear::new(Tensor::cat(weights, 0), Tensor::cat(biases, 0), None))
    }

    pub fn mlp(&self) -> Result<Mlp<B>> {
        let (width, inner) = (self.config.hidden_size, self.config.intermediate_size);
        Ok(Mlp {
            fc1: self.scaled_linear("mlp.fc1", [inner, width], None, Some(self.config.gelu()))?,
            fc2: self.scaled_linear("mlp.fc2", [width, inner], Some("scale2"), None)?,
        })
    }

    /// Refuses any tensor that was not asked for.
    pub fn finish(self) -> Result<()> {
        self.weights
            .refuse_ignored(self.weights.unread().find(|name| name.starts_with(self.prefix)))
    }
}

#[derive(Debug)]
pub struct Mlp<B: Backend> {
    fc1: FrozenLinear<B>,
    fc2: FrozenLinear<B>,
}

impl<B: Backend> Mlp<B> {
    pub fn forward(&self, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        self.fc2.forward(self.fc1.forward(rows))
    }
}

#[derive(Debug)]
struct Layer<B: Backend> {
    norm1: LayerNorm<B>,
    projection: FrozenLinear<B>,
    attended: FrozenLinear<B>,
    norm2: LayerNorm<B>,
    mlp: Mlp<B>,
}

impl<B: Backend> Layer<B> {
    fn load(parts: Parts<B>) -> Result<Self> {
        let square = [parts.config.hidden_size; 2];
        let layer = Self {
            norm1: parts.norm("norm1")?,
            projection: parts.projection()?,
            attended: parts.scaled_linear("attended", square, Some("scale1"), None)?,
            norm2: parts.norm("norm2")?,
            mlp: parts.mlp()?,
        };
        parts.finish().map(|()| layer)
    }

    /// The new states of all tokens, or only of `kept`.
    fn forward(
        &self,
        mut states: Tensor<B, 2>,
        lengths: &[usize],
        heads: usize,
        kept: Option<&[usize]>,
    ) -> Tensor<B, 2> {
        let projected = self.projection.forward(self.norm1.forward(states.clone()));
        let mut context = self_attention(projected, lengths.to_vec(), heads);
        if let Some(kept) = kept {
            [states, context] =
                [states, context].map(|rows| select_rows(rows, kept.iter().copied()));
        }
        let states = self.attended.forward(context) + states;
        self.mlp.forward(self.norm2.forward(states.clone())) + states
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
            let (weights, prefix) = (&config.weights(folder)?, &format!("layers.{index}."));
            Layer::load(Parts { weights, prefix, config, device })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let weights = &config.weights(folder)?;
        let norm = Parts { weights, prefix: "", config, device }.norm("norm")?;
        weights.refuse_ignored(weights.unread().find(|name| name.starts_with("norm.")))?;
        Ok(Self { layers, norm, heads: config.num_attention_heads })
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
