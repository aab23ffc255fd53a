//! Qwen3-VL, dense. Its decoder norms queries and keys, has positions on three axes, and gets
//! features from inside the tower after its first layers.
//!
//! Bai et al., 2025, [Qwen3-VL](https://arxiv.org/abs/2511.21631).

mod layout;

use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};

use super::VlmConfig;
use super::family::Family;
use crate::decoder::DecoderConfig;
use crate::encoders::{Preprocessor, require_values, with_defaults};
use crate::error::require;
use crate::kernels::Gelu;
use crate::tower::{ConnectorConfig, Names, TowerConfig};
use crate::{Error, Result};
use layout::OwnProportions;

const NAMES: Names = Names {
    prefix: "model.visual",
    patch_embed: "patch_embed.proj",
    pos_embed: "pos_embed",
    blocks: "blocks",
    norm1: "norm1",
    attention: "attn",
    qkv: &["qkv"],
    proj: "proj",
    norm2: "norm2",
    mlp: ["linear_fc1", "linear_fc2"],
};

#[derive(Deserialize)]
struct VisionConfig {
    depth: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_heads: usize,
    patch_size: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
    num_position_embeddings: usize,
    deepstack_visual_indexes: Vec<usize>,
    hidden_act: Gelu,
}

/// `config` is the `config.json` in `folder`. The defaults here are those of `transformers`.
pub fn read(folder: &Path, config: &Value, settings: &VlmConfig) -> Result<Family> {
    let rule =
        "must be 1 for a Qwen3-VL, which sees a picture whole; raise `model.max_pixels` instead";
    require(settings.tiles == 1, "tiles", rule)?;
    let decoder = read_decoder(folder, &config["text_config"])?;
    let tower = read_tower(folder, &config["vision_config"], &decoder)?;
    let (preprocessor, side) = (tower.preprocessor.clone(), tower.patch * tower.merged);
    require(
        settings.max_pixels >= side * side,
        "max_pixels",
        format!("must be at least {}", side * side),
    )?;
    let least = preprocessor.min_pixels.as_u64().or(preprocessor.size["shortest_edge"].as_u64());
    let least = (least.unwrap_or(56 * 56) as usize).min(settings.max_pixels);
    Ok(Family {
        class: "Qwen3VLForConditionalGeneration",
        image_token: "<|image_pad|>",
        decoder,
        tower,
        layout: Arc::new(OwnProportions {
            preprocessor,
            side,
            areas: [least, settings.max_pixels],
        }),
    })
}

fn read_decoder(folder: &Path, text: &Value) -> Result<DecoderConfig> {
    let defaults = json!({
        "model_type": "qwen3_vl_text", "vocab_size": 151_936, "hidden_size": 4096,
        "intermediate_size": 22_016, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 32, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
    });
    let mut decoder = DecoderConfig::read(folder, "model.language_model", defaults)?;
    // `transformers` 4 and 5 name it differently.
    let rope = if text["rope_scaling"].is_null() {
        &text["rope_parameters"]
    } else {
        &text["rope_scaling"]
    };
    let (path, rope) =
        (folder.join("config.json"), with_defaults(rope, json!({"mrope_section": [24, 20, 20]})));
    let supported = [
        ("rope_type", json!("default")),
        ("type", json!("default")),
        ("mrope_interleaved", json!(true)),
    ];
    require_values(&path, &rope, &supported)?;
    let sections = <[usize; 3]>::deserialize(&rope["mrope_section"])
        .map_err(|error| Error::file(&path, format!("`mrope_section`: {error}")))?;
    // The axes take turns, and time gets the pairs that are left.
    let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
    decoder.axes = (0..decoder.head_width() / 2).map(axis).collect();
    decoder.has_qk_norm = true;
    Ok(decoder)
}

fn read_tower(folder: &Path, stated: &Value, decoder: &DecoderConfig) -> Result<TowerConfig> {
    let path = folder.join("config.json");
    require_values(&path, stated, &[("in_channels", json!(3))])?;
    let defaults = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
        "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24],
        "hidden_act": "gelu_pytorch_tanh",
    });
    let vision = VisionConfig::deserialize(with_defaults(stated, defaults))
        .map_err(|error| Error::file(&path, format!("`vision_config`: {error}")))?;
    let inner = &vision.deepstack_visual_indexes;
    if inner.len() > decoder.num_hidden_layers || inner.iter().tuple_windows().any(|(a, b)| a >= b)
    {
        let fault =
            "`deepstack_visual_indexes` must rise, and be no more than the decoder has layers";
        return Err(Error::file(&path, fault));
    }
    let merger = |name: String, block, norms_tokens| ConnectorConfig {
        block,
        norm: format!("model.visual.{name}.norm"),
        norms_tokens,
        layers: NAMES.mlp.map(|layer| format!("model.visual.{name}.{layer}")).into(),
        has_bias: true,
    };
    let last = merger("merger".into(), vision.depth.saturating_sub(1), false);
    let inner = inner
        .iter()
        .enumerate()
        .map(|(at, &block)| merger(format!("deepstack_merger_list.{at}"), block, true));
    let tower = TowerConfig {
        names: NAMES,
        width: vision.hidden_size,
        inner_width: vision.intermediate_size,
        depth: vision.depth,
        heads: vision.num_heads,
        patch: vision.patch_size,
        merged: vision.spatial_merge_size,
        frames: Some(vision.temporal_patch_size),
        positions: vision.num_position_embeddings.isqrt(),
        rope_theta: Some(stated["rope_parameters"]["rope_theta"].as_f64().unwrap_or(1e4) as f32),
        epsilon: 1e-6,
        gelu: vision.hidden_act,
        connectors: [last].into_iter().chain(inner).collect(),
        token_width: decoder.hidden_size,
        preprocessor: Preprocessor::read(folder)?,
    };
    tower.checked(&path)
}
