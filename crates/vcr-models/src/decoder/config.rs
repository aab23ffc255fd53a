//! A decoder's settings, as its checkpoint's `config.json` has them.

use std::path::Path;

use burn::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::encoders::{read_json, require_values};
use crate::kernels::{Constant, Rotary};
use crate::{Error, Result};

/// The default is what `transformers` takes for a key that a file lacks.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    rope_theta: f32,
}

impl Default for DecoderConfig {
    fn default() -> Self {
        Self {
            vocab_size: 32_000,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            rms_norm_eps: 1e-6,
            rope_theta: 10_000.0,
        }
    }
}

impl DecoderConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let whole = read_json(&path)?;
        let text = &whole["text_config"];
        let supported = [
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("rope_scaling", Value::Null),
        ];
        require_values(&path, text, &supported)?;
        require_values(&path, &text["rope_parameters"], &[("rope_type", json!("default"))])?;
        require_values(&path, &whole, &[("quantization_config", Value::Null)])?;
        let mut config = Self::deserialize(text)
            .map_err(|error| Error::file(&path, format!("`text_config`: {error}")))?;
        // Where `transformers` 5 keeps it.
        if let Some(theta) = text["rope_parameters"]["rope_theta"].as_f64() {
            config.rope_theta = theta as f32;
        }
        let Self { hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, .. } =
            config;
        let sizes = [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads];
        let is_sound = sizes.iter().all(|size| (1..=1 << 16).contains(size))
            && num_attention_heads.is_multiple_of(config.key_heads())
            && (2..=1024).contains(&config.head_width())
            && config.head_width().is_multiple_of(2);
        let fault = "`text_config` needs sizes from 1 to 65536, key heads that divide the heads, and an even `head_dim`";
        if is_sound { Ok(config) } else { Err(Error::file(&path, fault)) }
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// For tokens at these positions.
    pub fn rotary(&self, positions: &[usize]) -> Rotary {
        let (width, heads) = (self.head_width(), self.num_attention_heads);
        let rate = |pair| self.rope_theta.powf(2.0 * pair as f32 / width as f32).recip();
        let rates = Vec::from_iter((0..width / 2).map(rate));
        let row = |position| -> Vec<f32> {
            let angles = rates.iter().map(|rate| rate * position as f32);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
        };
        let table = Vec::from_iter((0..=positions.iter().copied().fold(0, usize::max)).map(row));
        let angles = positions.iter().flat_map(|&position| &table[position]).copied().collect();
        let angles = Constant::new(TensorData::new(angles, [positions.len(), width]));
        Rotary { angles, heads, group: heads / self.key_heads() }
    }
}
