//! A decoder's settings, as its checkpoint's `config.json` has them.

use std::path::Path;

use burn::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::encoders::{read_json, require_values, with_defaults};
use crate::kernels::{Constant, Rotary};
use crate::{Error, Result};

/// A token's place in time, down and across. Those of a word are equal.
pub type Position = [usize; 3];

#[derive(Clone, Debug, Deserialize)]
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
    /// Where the checkpoint has the decoder, such as `model.text_model`.
    #[serde(skip)]
    pub prefix: &'static str,
    /// Whether the head may be the embeddings.
    #[serde(skip)]
    pub is_tied: bool,
    /// Whether each head's queries and keys are normed.
    #[serde(skip)]
    pub has_qk_norm: bool,
    /// The axis of a [`Position`] that turns each pair of a head's values. Any further pairs go by time.
    #[serde(skip)]
    pub axes: Vec<usize>,
}

impl DecoderConfig {
    /// `defaults` has the `model_type`, and what `transformers` takes for a key that a file lacks.
    pub fn read(folder: &Path, prefix: &'static str, defaults: Value) -> Result<Self> {
        let path = folder.join("config.json");
        let whole = read_json(&path)?;
        let text = &whole["text_config"];
        let supported = [
            ("model_type", defaults["model_type"].clone()),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
        ];
        require_values(&path, text, &supported)?;
        require_values(&path, &text["rope_parameters"], &[("rope_type", json!("default"))])?;
        require_values(&path, &whole, &[("quantization_config", Value::Null)])?;
        let mut config = Self::deserialize(with_defaults(text, defaults))
            .map_err(|error| Error::file(&path, format!("`text_config`: {error}")))?;
        // Where `transformers` 5 keeps it.
        if let Some(theta) = text["rope_parameters"]["rope_theta"].as_f64() {
            config.rope_theta = theta as f32;
        }
        config.prefix = prefix;
        config.is_tied = [&whole, text].iter().any(|part| part["tie_word_embeddings"] == true);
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
    pub fn rotary(&self, positions: &[Position]) -> Rotary {
        let (width, heads) = (self.head_width(), self.num_attention_heads);
        let rate = |pair| self.rope_theta.powf(2.0 * pair as f32 / width as f32).recip();
        let rates = Vec::from_iter((0..width / 2).map(rate));
        let row = |position| -> Vec<f32> {
            let angles = rates.iter().map(|rate| rate * position as f32);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
        };
        let last = positions.as_flattened().iter().copied().fold(0, usize::max);
        let table = Vec::from_iter((0..=last).map(row));
        let axis = |value: usize| self.axes.get(value % (width / 2)).copied().unwrap_or(0);
        let axes = Vec::from_iter((0..width).map(axis));
        let mut angles = Vec::with_capacity(positions.len() * width);
        for position in positions {
            angles.extend(axes.iter().enumerate().map(|(at, &axis)| table[position[axis]][at]));
        }
        let angles = Constant::new(TensorData::new(angles, [positions.len(), width]));
        Rotary { angles, heads, group: heads / self.key_heads() }
    }
}
