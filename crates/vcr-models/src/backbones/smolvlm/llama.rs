//! The frozen Llama decoder, as its checkpoint describes it.

use std::ops::Range;
use std::path::Path;

use burn::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::encoders::{read_json, require_values};
use crate::kernels::{Constant, RmsNorm, Rotary};
use crate::layers::starts;
use crate::weights::Weights;
use crate::{Error, Result};

/// A layer's linear layers. Those that read the same input are one product.
pub const PROJECTIONS: [&[&str]; 4] = [
    &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    &["self_attn.o_proj"],
    &["mlp.gate_proj", "mlp.up_proj"],
    &["mlp.down_proj"],
];
/// The places of those.
pub const QKV_PROJ: usize = 0;
pub const O_PROJ: usize = 1;
pub const GATE_UP_PROJ: usize = 2;
pub const DOWN_PROJ: usize = 3;
pub const PREFIX: &str = "model.text_model.";

/// The default is what `transformers` takes for a key that a file lacks.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    rope_theta: f32,
}

impl Default for LlamaConfig {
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

impl LlamaConfig {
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

    /// For each of [`PROJECTIONS`], its inputs and each part's outputs.
    fn sizes(&self) -> [(usize, Vec<usize>); 4] {
        let [queries, keys] =
            [self.num_attention_heads, self.key_heads()].map(|n| n * self.head_width());
        let (width, inner) = (self.hidden_size, self.intermediate_size);
        [
            (width, vec![queries, keys, keys]),
            (queries, vec![width]),
            (width, vec![inner, inner]),
            (inner, vec![width]),
        ]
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

pub struct Projection {
    pub weight: Constant,
    /// The outputs of each part.
    pub parts: Vec<Range<usize>>,
}

pub struct LlamaLayer {
    /// Before attention, and before the MLP.
    pub norms: [RmsNorm; 2],
    /// In the order of [`PROJECTIONS`].
    pub projections: Vec<Projection>,
}

pub struct Llama {
    pub config: LlamaConfig,
    pub embed_tokens: Constant,
    pub layers: Vec<LlamaLayer>,
    pub norm: RmsNorm,
    pub lm_head: Constant,
}

impl Llama {
    pub fn load(folder: &Path, config: LlamaConfig) -> Result<Self> {
        let (weights, width) = (Weights::read(folder, &[])?, config.hidden_size);
        let norm = |name: &str| -> Result<_> {
            let mut gain = weights.as_saved(&format!("{name}.weight"), &[width])?;
            gain.shape = [1, width].into();
            Ok(RmsNorm { gain: Constant::new(gain), epsilon: config.rms_norm_eps })
        };
        let layer = |index| {
            let prefix = format!("{PREFIX}layers.{index}");
            let mut projections = Vec::new();
            for (names, (inputs, outputs)) in PROJECTIONS.into_iter().zip(config.sizes()) {
                let parts = names.iter().zip(&outputs).map(|(name, &outputs)| {
                    weights.as_saved(&format!("{prefix}.{name}.weight"), &[outputs, inputs])
                });
                let weight = Constant::stacked(parts.collect::<Result<_>>()?);
                let parts =
                    starts(&outputs).into_iter().zip(outputs).map(|(at, size)| at..at + size);
                projections.push(Projection { weight, parts: parts.collect() });
            }
            let norms = [
                norm(&format!("{prefix}.input_layernorm"))?,
                norm(&format!("{prefix}.post_attention_layernorm"))?,
            ];
            Ok(LlamaLayer { norms, projections })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let table =
            |name: &str| weights.as_saved(name, &[config.vocab_size, width]).map(Constant::new);
        let embed_tokens = table(&format!("{PREFIX}embed_tokens.weight"))?;
        let is_tied = !weights.has("lm_head.weight")
            && read_json(&folder.join("config.json"))?["tie_word_embeddings"] == true;
        let lm_head = if is_tied { embed_tokens.clone() } else { table("lm_head.weight")? };
        let norm = norm(&format!("{PREFIX}norm"))?;
        weights.refuse_ignored(weights.unread().find(|name| name.starts_with(PREFIX)))?;
        Ok(Self { config, embed_tokens, layers, norm, lm_head })
    }
}
