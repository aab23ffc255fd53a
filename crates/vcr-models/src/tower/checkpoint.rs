//! Reading a tower's weights, and writing what was trained of it for PEFT.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;

use super::{ConnectorConfig, Frozen, Tower, TowerBlock, TowerConfig};
use crate::Result;
use crate::kernels::{Constant, FrozenNorm};
use crate::layers::lora::{self, Adapter, Projection};
use crate::weights::Weights;

impl<B: Backend> Tower<B> {
    /// It has no adapters, and only its connectors can be trained.
    pub fn load(folder: &Path, config: TowerConfig, device: &B::Device) -> Result<Self> {
        let (mut weights, TowerConfig { names, width, .. }) =
            (Weights::read(folder, &[])?, &config);
        let (prefix, mut blocks) = (names.prefix, Vec::new());
        for index in 0..config.depth {
            blocks.push(load_block(
                &weights,
                &format!("{prefix}.{}.{index}", names.blocks),
                &config,
            )?);
            weights.map_again()?;
        }
        let (mut norms, mut connectors) = (Vec::new(), Vec::new());
        for own in &config.connectors {
            let patches = if own.norms_tokens { config.merged.pow(2) } else { 1 };
            norms.push(load_norm(&weights, &own.norm, patches * width, &config)?);
            connectors.push(load_connector(&weights, own, &config, device)?);
        }
        let table =
            (format!("{prefix}.{}.weight", names.pos_embed), [config.positions.pow(2), *width]);
        let (pos_embed, patch_embed) =
            (weights.stacked(vec![table])?, load_patch_embed(&weights, &config)?);
        weights.refuse_ignored(weights.unread().find(|name| name.starts_with(prefix)))?;
        let frozen = Arc::new(Frozen { config, patch_embed, pos_embed, blocks, norms });
        Ok(Self { adapters: Vec::new(), connectors, frozen })
    }

    /// With adapters on all its blocks' projections, which change nothing yet.
    pub fn with_adapters(self, rank: usize, scale: f32, device: &B::Device) -> Self {
        let of_block = |TowerBlock { qkv, proj, fc1, fc2, .. }: &TowerBlock| {
            [qkv, proj, fc1, fc2].map(|frozen| Adapter::new(frozen, rank, scale, device)).into()
        };
        Self { adapters: self.frozen.blocks.iter().map(of_block).collect(), ..self }
    }

    /// PEFT's pattern for the adapted layers, and the names of those that are trained whole.
    pub fn peft_modules(&self) -> (String, Vec<&String>) {
        let whole = self.frozen.config.connectors.iter().flat_map(|own| &own.layers);
        (lora::target_modules(self.adapters.iter().flatten()), whole.collect())
    }

    /// The weights of both, by PEFT's names and in its shapes.
    pub fn in_peft_layout(&self) -> BTreeMap<String, TensorData> {
        let mut tensors = lora::in_peft_layout(self.adapters.iter().flatten());
        for (name, layer) in self.peft_modules().1.into_iter().zip(self.connectors.iter().flatten())
        {
            let name = |part| format!("base_model.model.{name}.{part}");
            tensors.insert(name("weight"), layer.weight.val().transpose().into_data());
            tensors.extend(layer.bias.iter().map(|bias| (name("bias"), bias.val().into_data())));
        }
        tensors
    }
}

fn load_block(weights: &Weights, prefix: &str, config: &TowerConfig) -> Result<TowerBlock> {
    let (names, width, inner) = (&config.names, config.width, config.inner_width);
    let norm = |name| load_norm(weights, &format!("{prefix}.{name}"), width, config);
    let linear = |module, inputs, layers: &[_]| {
        Projection::load(weights, &format!("{prefix}.{module}"), inputs, layers)?.with_bias(weights)
    };
    let qkv = Vec::from_iter(names.qkv.iter().map(|&name| (name, 3 * width / names.qkv.len())));
    Ok(TowerBlock {
        norm1: norm(names.norm1)?,
        qkv: linear(names.attention, width, &qkv)?,
        proj: linear(names.attention, width, &[(names.proj, width)])?,
        norm2: norm(names.norm2)?,
        fc1: linear("mlp", width, &[(names.mlp[0], inner)])?,
        fc2: linear("mlp", inner, &[(names.mlp[1], width)])?,
    })
}

fn load_norm(
    weights: &Weights,
    name: &str,
    width: usize,
    config: &TowerConfig,
) -> Result<FrozenNorm> {
    let row = |part| weights.vectors(&[(format!("{name}.{part}"), width)], width);
    Ok(FrozenNorm { gain: row("weight")?, shift: row("bias")?, epsilon: config.epsilon })
}

fn load_connector<B: Backend>(
    weights: &Weights,
    own: &ConnectorConfig,
    config: &TowerConfig,
    device: &B::Device,
) -> Result<Vec<Linear<B>>> {
    let inputs = config.merged.pow(2) * config.width;
    let layer = |(index, name)| {
        let outputs = if index + 1 == own.layers.len() { config.token_width } else { inputs };
        let weight =
            weights.of_shape::<B, 2>(&format!("{name}.weight"), [outputs, inputs], device)?;
        let bias =
            own.has_bias.then(|| weights.of_shape(&format!("{name}.bias"), [outputs], device));
        Ok(Linear {
            weight: Param::from_data(weight.transpose().into_data(), device),
            bias: bias.transpose()?.map(Param::from_tensor),
        })
    };
    own.layers.iter().enumerate().map(layer).collect()
}

/// The convolution as a linear layer's weight and bias. Equal frames add their weights.
fn load_patch_embed(weights: &Weights, config: &TowerConfig) -> Result<[Constant; 2]> {
    let &TowerConfig { ref names, width, patch, frames, .. } = config;
    let name = |part| format!("{}.{}.{part}", names.prefix, names.patch_embed);
    let shape = Vec::from_iter([width, 3].into_iter().chain(frames).chain([patch; 2]));
    let (area, mut sums) = (patch * patch, vec![0.0; width * config.patch_width()]);
    for (at, value) in weights.as_saved(&name("weight"), &shape)?.iter::<f32>().enumerate() {
        sums[at / (frames.unwrap_or(1) * area) * area + at % area] += value;
    }
    let weight = Constant::new(TensorData::new(sums, [width, config.patch_width()]));
    Ok([weight, weights.vectors(&[(name("bias"), width)], width)?])
}
