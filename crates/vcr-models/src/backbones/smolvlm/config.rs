//! The settings of a SmolVLM backbone, and building one.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use burn::prelude::*;
use vcr_data::batch::Units;

use super::chat::{Chat, MOST_TILES};
use super::heads::MeasuredHeads;
use super::template::template_file;
use super::{Frozen, IMAGE_TOKENS, Smolvlm, Tags};
use crate::decoder::{Decoder, DecoderConfig};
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
    /// The tiles along the longer side of the picture; with 1, it is squeezed into one.
    pub tiles: usize,
    /// How a choice is scored.
    pub scoring: Scoring,
    /// Divides a choice's score, to give its logit.
    pub temperature: f64,
    /// The `[layer, head]` pairs whose attention gives the maps; none leaves that to `heads`.
    pub maps: Vec<[usize; 2]>,
    /// How many heads are chosen by measurement; 0 takes all of the middle layer.
    pub heads: usize,
    /// How many replies are kept open while writing; 1 is greedy.
    pub beams: usize,
    /// Of the beams' replies, the one wins whose log-likelihood over this power of its length is largest.
    pub length_penalty: f64,
}

/// How a [`Smolvlm`] scores a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scoring {
    /// By how much likelier the image and the query make it as the assistant's reply.
    Likelihood,
    /// The same over the choices' mean length, so that one temperature suits short and long ones.
    PerToken,
    /// By its letter, with all choices listed. Two choices, or more than eight, are scored per token.
    Letters,
}

impl Default for SmolvlmConfig {
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: 16.0,
            tags: Tags::Tokens,
            tiles: 1,
            scoring: Scoring::Likelihood,
            temperature: 8.0,
            maps: Vec::new(),
            heads: 0,
            beams: 1,
            length_penalty: 1.0,
        }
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
                tower_variant: self.tower_variant(),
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
        let tower = ImageTokenizer::<B>::load(folder, device)?.with_tiles(self.tiles);
        Ok(Arc::new(tower.with_marks(self.tags == Tags::Marks)))
    }
}

fn read_settings(folder: &Path) -> Result<(TokenGrid, DecoderConfig, Chat)> {
    let (grid, config) = (TokenGrid::read(folder)?, DecoderConfig::read(folder)?);
    let chat = Chat::read(folder, config.vocab_size, grid.side.pow(2))?;
    Ok((grid, config, chat))
}

impl SmolvlmConfig {
    fn tower_variant(&self) -> String {
        let tiles = (self.tiles > 1).then(|| format!("-{}-tiles", self.tiles));
        tiles.unwrap_or_default() + if self.tags == Tags::Marks { "-marks" } else { "" }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require((1..=512).contains(&self.rank), "rank", "must be from 1 to 512")?;
        let most = format!("must be from 1 to {MOST_TILES}");
        require((1..=MOST_TILES).contains(&self.tiles), "tiles", most)?;
        require((1..=16).contains(&self.beams), "beams", "must be from 1 to 16")?;
        require(
            (0.0..=4.0).contains(&self.length_penalty),
            "length_penalty",
            "must be from 0 to 4",
        )?;
        for (key, value) in [("alpha", self.alpha), ("temperature", self.temperature)] {
            require(value.is_finite() && value > 0.0, key, "must be above 0")?;
        }
        Ok(())
    }

    /// Loads the decoder in `folder`, and gives it adapters that change nothing yet.
    pub fn load<B: Backend>(&self, folder: &Path, device: &B::Device) -> Result<Smolvlm<B>> {
        self.validate()?;
        let (grid, config, chat) = read_settings(folder)?;
        let (layers, heads) = (config.num_hidden_layers, config.num_attention_heads);
        require(
            self.maps.iter().all(|&[layer, head]| layer < layers && head < heads),
            "maps",
            format!(
                "must stay below this model's {layers} layers and {heads} heads; set it to [] to have them chosen"
            ),
        )?;
        require(
            self.heads <= layers * heads,
            "heads",
            format!("must be at most this model's {}", layers * heads),
        )?;
        let mut maps = Vec::from_iter(BTreeSet::from_iter(self.maps.iter().copied()));
        if maps.is_empty() && self.heads == 0 {
            maps.extend((0..heads).map(|head| [layers / 2, head]));
        }
        let decoder = Decoder::load(folder, "model.text_model", config)?;
        Ok(Smolvlm {
            adapters: decoder.adapters(self.rank, (self.alpha / self.rank as f64) as f32, device),
            measured: (self.heads > 0).then(|| MeasuredHeads::new(self.heads, device)),
            frozen: Arc::new(Frozen { decoder, chat, grid }),
            config: Self { maps, ..self.clone() },
        })
    }
}
