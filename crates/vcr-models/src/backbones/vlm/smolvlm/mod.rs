//! SmolVLM: a Llama decoder that reads square tiles.
//!
//! Marafioti et al., 2025, [SmolVLM](https://arxiv.org/abs/2504.05299).

mod tiles;

use std::path::Path;
use std::sync::Arc;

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
use tiles::Tiles;

const NAMES: Names = Names {
    prefix: "model.vision_model",
    patch_embed: "embeddings.patch_embedding",
    pos_embed: "embeddings.position_embedding",
    blocks: "encoder.layers",
    norm1: "layer_norm1",
    attention: "self_attn",
    qkv: &["q_proj", "k_proj", "v_proj"],
    proj: "out_proj",
    norm2: "layer_norm2",
    mlp: ["fc1", "fc2"],
};

#[derive(Deserialize)]
struct VisionConfig {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    image_size: usize,
    patch_size: usize,
    hidden_act: Gelu,
    layer_norm_eps: f64,
}

/// `config` is the `config.json` in `folder`. The defaults here are those of `transformers`.
pub fn read(folder: &Path, config: &Value, settings: &VlmConfig) -> Result<Family> {
    let usual = VlmConfig::default().max_pixels;
    let rule = format!("must stay {usual} for a SmolVLM, which has `model.tiles` instead");
    require(settings.max_pixels == usual, "max_pixels", rule)?;
    let path = folder.join("config.json");

    require_values(&path, &config["text_config"], &[("rope_scaling", Value::Null)])?;
    let defaults = json!({
        "model_type": "llama", "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    });
    let decoder = DecoderConfig::read(folder, "model.text_model", defaults)?;

    require_values(&path, &config["vision_config"], &[("num_channels", json!(3))])?;
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    });
    let vision = VisionConfig::deserialize(with_defaults(&config["vision_config"], defaults))
        .map_err(|error| Error::file(&path, format!("`vision_config`: {error}")))?;
    let patches = vision.image_size.checked_div(vision.patch_size).unwrap_or(0);
    let merged = config["scale_factor"].as_u64().unwrap_or(2) as usize;
    if patches == 0 || !patches.is_multiple_of(merged) {
        let fault = format!("`scale_factor` must divide the {patches} patches of an image's side");
        return Err(Error::file(&path, fault));
    }
    let preprocessor = Preprocessor::read(folder)?.require_square(vision.image_size)?;
    let tower = TowerConfig {
        names: NAMES,
        width: vision.hidden_size,
        inner_width: vision.intermediate_size,
        depth: vision.num_hidden_layers,
        heads: vision.num_attention_heads,
        patch: vision.patch_size,
        merged,
        frames: None,
        positions: patches,
        rope_theta: None,
        epsilon: vision.layer_norm_eps,
        gelu: vision.hidden_act,
        connectors: vec![ConnectorConfig {
            block: vision.num_hidden_layers.saturating_sub(1),
            norm: "model.vision_model.post_layernorm".into(),
            norms_tokens: false,
            layers: vec!["model.connector.modality_projection.proj".into()],
            has_bias: false,
        }],
        token_width: decoder.hidden_size,
        preprocessor: preprocessor.clone(),
    };
    let tiles = Tiles {
        preprocessor,
        side: vision.image_size,
        tokens: patches / merged,
        most: settings.tiles,
    };
    Ok(Family {
        class: match config["model_type"].as_str() {
            Some("smolvlm") => "SmolVLMForConditionalGeneration",
            _ => "Idefics3ForConditionalGeneration",
        },
        image_token: "<image>",
        decoder,
        tower: tower.checked(&path)?,
        layout: Arc::new(tiles),
    })
}
