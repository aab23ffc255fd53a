//! The settings of a vision-language backbone, and building one.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use burn::prelude::*;
use vcr_data::batch::Units;

use super::chat::Chat;
use super::family::Family;
use super::heads::MeasuredHeads;
use super::pictures::{Patches, Tokens};
use super::template::template_file;
use super::{Frozen, IMAGE_TOKENS, PIXELS, Tags, Vlm};
use crate::decoder::Decoder;
use crate::encoders::SharedEncoder;
use crate::error::require;
use crate::tower::Tower;
use crate::{Needs, Result};

/// Along a side of the picture. SmolVLM has learnt no names for more.
const MOST_TILES: usize = 6;
/// On a CPU, each thread's attention over the patches of so many takes a gigabyte.
const MOST_PIXELS: usize = 2048 * 2048;
const FILES: [&str; 5] = [
    "config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
];
const OPTIONAL_FILES: [&str; 6] = [
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "processor_config.json",
    "adapter_config.json",
    // For an export, since Qwen's processor does not load without it.
    "video_preprocessor_config.json",
];

/// The settings of a [`Vlm`].
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VlmConfig {
    /// The rank of each adapter on the decoder.
    pub rank: usize,
    /// That on the image tower, whose connector is then trained too; 0 keeps both frozen.
    pub tower_rank: usize,
    /// An adapter's update is multiplied by this, over the rank.
    pub alpha: f64,
    /// How a tag is written.
    pub tags: Tags,
    /// For SmolVLM, the tiles along the longer side of the picture; with 1, it is squeezed into one.
    pub tiles: usize,
    /// For Qwen3-VL, the most pixels that it sees of a picture.
    pub max_pixels: usize,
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

/// How a [`Vlm`] scores a choice.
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

impl Default for VlmConfig {
    fn default() -> Self {
        Self {
            rank: 8,
            tower_rank: 0,
            alpha: 16.0,
            tags: Tags::Tokens,
            tiles: 1,
            max_pixels: 512 * 512,
            scoring: Scoring::Likelihood,
            temperature: 8.0,
            maps: Vec::new(),
            heads: 0,
            beams: 1,
            length_penalty: 1.0,
        }
    }
}

impl crate::backbones::BuiltIn for VlmConfig {
    fn needs(&self) -> Needs {
        Needs {
            units: Units::Spans,
            reads_text: true,
            reads_word_features: false,
            is_zero_shot: true,
            can_write: true,
            trained_tower: (self.tower_rank > 0).then(|| "tower".into()),
            frozen: Some(crate::Frozen {
                optional_files: &OPTIONAL_FILES,
                inspect: |folder| Self::default().read(folder).map(|_| vec![template_file(folder)]),
                recipe: "chat 1",
                tower: Some(if self.tower_rank > 0 { PIXELS } else { IMAGE_TOKENS }),
                tower_variant: self.tower_variant(),
                ..crate::Frozen::of(&FILES)
            }),
            ..Needs::default()
        }
    }

    fn forget_model(&mut self) {
        self.maps.clear();
    }

    fn load_tower<B: Backend>(&self, folder: &Path, device: &B::Device) -> Result<SharedEncoder> {
        let patches =
            Patches { family: Family::read(folder, self)?, has_marks: self.tags == Tags::Marks };
        if self.tower_rank > 0 {
            return Ok(Arc::new(patches));
        }
        let tower = Tower::<B>::load(folder, patches.family.tower.clone(), device)?.no_grad();
        Ok(Arc::new(Tokens { patches, tower, device: device.clone() }))
    }
}

impl VlmConfig {
    fn read(&self, folder: &Path) -> Result<(Family, Chat)> {
        let family = Family::read(folder, self)?;
        let chat = Chat::read(folder, &family)?;
        Ok((family, chat))
    }

    fn tower_variant(&self) -> String {
        let changes = [
            (self.tiles > 1, format!("-{}-tiles", self.tiles)),
            (self.max_pixels != Self::default().max_pixels, format!("-{}-pixels", self.max_pixels)),
            (self.tags == Tags::Marks, "-marks".into()),
        ];
        changes.into_iter().filter_map(|(is_made, name)| is_made.then_some(name)).collect()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require((1..=512).contains(&self.rank), "rank", "must be from 1 to 512")?;
        require(self.tower_rank <= 512, "tower_rank", "must be from 0 to 512")?;
        let most = format!("must be from 1 to {MOST_PIXELS}");
        require((1..=MOST_PIXELS).contains(&self.max_pixels), "max_pixels", most)?;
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

    /// Loads the model in `folder`, and gives it adapters that change nothing yet.
    pub fn load<B: Backend>(&self, folder: &Path, device: &B::Device) -> Result<Vlm<B>> {
        self.validate()?;
        let (family, chat) = self.read(folder)?;
        let (layers, heads) =
            (family.decoder.num_hidden_layers, family.decoder.num_attention_heads);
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
        let decoder = Decoder::load(folder, family.decoder.clone())?;
        let scale = |rank| (self.alpha / rank as f64) as f32;
        let tower =
            (self.tower_rank > 0).then(|| Tower::load(folder, family.tower.clone(), device));
        let adapted =
            |tower: Tower<B>| tower.with_adapters(self.tower_rank, scale(self.tower_rank), device);
        Ok(Vlm {
            adapters: decoder.adapters(self.rank, scale(self.rank), device),
            measured: (self.heads > 0).then(|| MeasuredHeads::new(self.heads, device)),
            tower: tower.transpose()?.map(adapted),
            frozen: Arc::new(Frozen { decoder, chat, family }),
            config: Self { maps, ..self.clone() },
        })
    }
}
