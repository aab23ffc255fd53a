//! A language model's image tower: a frozen pre-norm transformer, any LoRA adapters on it, and the
//! connectors that make the decoder's tokens.

mod checkpoint;
mod config;
mod patches;

use std::sync::Arc;

use burn::nn::Linear;
use burn::prelude::*;
use vcr_data::batch::Padding;

pub use config::{ConnectorConfig, Names, TowerConfig};
use patches::Place;

use crate::kernels::{
    Adapted, Attention, Block, Constant, FrozenNorm, Gelu, Layer, Pass, Residual, Rotary,
};
use crate::layers::lora::{Adapter, Projection, Rounding};
use crate::layers::{linear, linear_gelu, narrow, product_type, select_rows, widen};

/// The rows and columns of tokens in a picture, or a tile of one, that the tower sees on its own.
pub type View = [usize; 2];

#[derive(Module, Debug)]
pub struct Tower<B: Backend> {
    /// For each block, one for each projection; or none.
    adapters: Vec<Vec<Adapter<B>>>,
    /// The layers of each.
    connectors: Vec<Vec<Linear<B>>>,
    #[module(skip)]
    frozen: Arc<Frozen>,
}

struct Frozen {
    config: TowerConfig,
    /// The weight and the bias.
    patch_embed: [Constant; 2],
    pos_embed: Constant,
    blocks: Vec<TowerBlock>,
    /// Of each connector.
    norms: Vec<FrozenNorm>,
}

impl std::fmt::Debug for Frozen {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.config.fmt(f)
    }
}

struct TowerBlock {
    norm1: FrozenNorm,
    qkv: Projection,
    proj: Projection,
    norm2: FrozenNorm,
    fc1: Projection,
    fc2: Projection,
}

impl<B: Backend> Tower<B> {
    /// From the [patches](TowerConfig::patches) of one view after another to their tokens, with the
    /// connectors' outputs side by side. Filler may follow the last.
    pub fn forward(&self, patches: Tensor<B, 2>, views: &[View], padding: Padding) -> Tensor<B, 2> {
        let (Frozen { config, patch_embed, pos_embed, blocks, .. }, device) =
            (&*self.frozen, patches.device());
        let (real, per_token) = (patches.dims()[0], config.merged.pow(2));
        let mut places = Vec::from_iter(views.iter().flat_map(|&view| config.places(view)));
        places.resize(padding.round(real / per_token) * per_token, Place::FILLER);
        let patches = select_rows(patches, (0..places.len()).map(|row| row.min(real - 1)));

        let [weight, bias] = patch_embed.clone();
        let embedded = Adapted::frozen(weight, Some(bias), false)
            .apply(vec![narrow(config.normalised(patches))]);
        let mut states =
            embedded + narrow(config.learnt_positions(pos_embed.tensor(&device), &places));

        let lengths = views.iter().map(|[rows, columns]| rows * columns * per_token).collect();
        let attention = Attention {
            lengths,
            heads: config.heads,
            ends: None,
            mask: None,
            factors: product_type(),
        };
        let rotary = config.rotary(&places);
        // Rounded states would put the first blocks' gradients off by a percent on some pictures.
        let rounding = Rounding { is_allowed: false, exact_rows: &[] };
        let mut outputs = vec![None; self.connectors.len()];
        for (index, block) in blocks.iter().enumerate() {
            let adapters = self.adapters.get(index).map_or(&[][..], Vec::as_slice);
            let [(qkv, qkv_adapter), (proj, proj_adapter), (fc1, fc1_adapter), (fc2, fc2_adapter)] =
                [&block.qkv, &block.proj, &block.fc1, &block.fc2]
                    .map(|own| own.adapted(adapters, rounding));
            let (norm, rotary, attention) =
                (block.norm1.clone(), rotary.clone(), attention.clone());
            let self_attention = SelfAttention { norm, qkv, rotary, attention, proj };
            states = Residual::around(self_attention, states, [qkv_adapter, proj_adapter].concat());
            let mlp = Mlp { norm: block.norm2.clone(), fc1, gelu: config.gelu, fc2 };
            states = Residual::around(mlp, states, [fc1_adapter, fc2_adapter].concat());

            for (number, _) in
                config.connectors.iter().enumerate().filter(|(_, own)| own.block == index)
            {
                outputs[number] = Some(widen(self.connect(number, states.clone())));
            }
        }
        Tensor::cat(outputs.into_iter().flatten().collect(), 1)
    }

    /// What the connector of this `number` makes of a block's `states`.
    fn connect(&self, number: usize, states: Tensor<B, 2>) -> Tensor<B, 2> {
        let (Frozen { config, norms, .. }, values) = (&*self.frozen, states.shape().num_elements());
        let in_rows = |states: Tensor<B, 2>, width| states.reshape([values / width, width]);
        let normed =
            norms[number].clone().apply(vec![in_rows(states, norms[number].gain.dims()[1])]);
        let tokens = in_rows(normed, config.merged.pow(2) * config.width);
        let (last, others) = self.connectors[number].split_last().expect("a connector has a layer");
        linear(last, others.iter().fold(tokens, |tokens, layer| linear_gelu(layer, tokens)))
    }
}

struct SelfAttention {
    norm: FrozenNorm,
    qkv: Adapted,
    rotary: Option<Rotary>,
    attention: Attention,
    proj: Adapted,
}

impl Block for SelfAttention {
    fn forward<P: Pass>(&self, pass: &mut P, states: P::Rows) -> P::Rows {
        let normed = pass.apply(&self.norm, states);
        let mut projected = pass.linear(&self.qkv, normed);
        if let Some(rotary) = &self.rotary {
            projected = pass.apply(rotary, projected);
        }
        let context = pass.apply(&self.attention, projected);
        pass.linear(&self.proj, context)
    }
}

struct Mlp {
    norm: FrozenNorm,
    fc1: Adapted,
    gelu: Gelu,
    fc2: Adapted,
}

impl Block for Mlp {
    fn forward<P: Pass>(&self, pass: &mut P, states: P::Rows) -> P::Rows {
        let normed = pass.apply(&self.norm, states);
        let projected = pass.linear(&self.fc1, normed);
        let activated = pass.apply(&self.gelu, projected);
        pass.linear(&self.fc2, activated)
    }
}
