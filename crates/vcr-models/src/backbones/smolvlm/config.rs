//! The settings of a SmolVLM backbone, and building one.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use burn::prelude::*;
use vcr_data::batch::Units;

use super::adapters::Adapter;
use super::chat::Chat;
use super::llama::{Llama, LlamaConfig};
use super::template::template_file;
use super::{Frozen, IMAGE_TOKENS, Smolvlm, Tags};
use crate::encoders::{ImageEncoder, ImageTokenizer, TokenGrid};
use crate::error::require;
use crate::{Needs, Result};

const FILES: [&str; 5] = [
    "config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
];
const OPTIONAL_FILES: [&str; 5] = [
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "processor_config.json",
    "adapter_config.json",
];

/// The settings of a [`Smolvlm`].
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SmolvlmConfig {
    /// The rank of each adapter.
    pub rank: usize,
    /// An adapter's update is multiplied by this, over the rank.
    pub alpha: f64,
    /// How a tag is written.
    pub tags: Tags,
    /// Divides a choice's log-likelihood ratio, to give its logit.
    pub temperature: f64,
    /// The `[layer, head]` pairs whose attention gives the maps; none for all of the middle layer.
    pub maps: Vec<[usize; 2]>,
}

impl Default for SmolvlmConfig {
    fn default() -> Self {
        Self { rank: 8, alpha: 16.0, tags: Tags::Tokens, temperature: 8.0, maps: Vec::new() }
    }
}

impl crate::backbones::BuiltIn for SmolvlmConfig {
    fn needs(&self) -> Needs {
        Needs {
            units: Units::Spans,
            reads_text: true,
            reads_word_features: false,
            is_zero_shot: true,
            can_write: true,
            frozen: Some(crate::Frozen {
                optional_files: &OPTIONAL_FILES,
                inspect: |folder| read_settings(folder).map(|_| vec![template_file(folder)]),
                recipe: "chat 1",
                tower: Some(IMAGE_TOKENS),
                ..crate::Frozen::of(&FILES)
            }),
            ..Needs::default()
        }
    }

    fn forget_model(&mut self) {
        self.maps.clear();
    }

    fn load_tower<B: Backend>(
        &self,
        folder: &Path,
        device: &B::Device,
    ) -> Result<Arc<dyn ImageEncoder>> {
        Ok(Arc::new(ImageTokenizer::<B>::load(folder, device)?))
    }
}

fn read_settings(folder: &Path) -> Result<(usize, LlamaConfig, Chat)> {
    let (side, config) = (TokenGrid::read(folder)?.side, LlamaConfig::read(folder)?);
    let chat = Chat::read(folder, config.vocab_size, side * side)?;
    Ok((side, config, chat))
}

impl SmolvlmConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require((1..=512).contains(&self.rank), "rank", "must be from 1 to 512")?;
        for (key, value) in [("alpha", self.alpha), ("temperature", self.temperature)] {
            require(value.is_finite() && value > 0.0, key, "must be above 0")?;
        }
        Ok(())
    }

    /// Loads the decoder in `folder`, and gives it adapters that change nothing yet.
    pub fn load<B: Backend>(&self, folder: &Path, device: &B::Device) -> Result<Smolvlm<B>> {
        self.validate()?;
        let (side, config, chat) = read_settings(folder)?;
        let (layers, heads) = (config.num_hidden_layers, config.num_attention_heads);
        require(
            self.maps.iter().all(|&[layer, head]| layer < layers && head < heads),
            "maps",
            format!(
                "must stay below this model's {layers} layers and {heads} heads; set it to [], and choose anew with `heads`"
            ),
        )?;
        let mut maps = Vec::from_iter(BTreeSet::from_iter(self.maps.iter().copied()));
        if maps.is_empty() {
            maps.extend((0..heads).map(|head| [layers / 2, head]));
        }
        let (llama, scale) = (Llama::load(folder, config)?, (self.alpha / self.rank as f64) as f32);
        let adapters = llama.layers.iter().map(|layer| {
            layer
                .projections
                .iter()
                .map(|frozen| Adapter::new(frozen, self.rank, scale, device))
                .collect()
        });
        Ok(Smolvlm {
            adapters: adapters.collect(),
            frozen: Arc::new(Frozen { llama, chat, side }),
            config: Self { maps, ..self.clone() },
        })
    }
}
