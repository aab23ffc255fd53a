//! A tower's sizes from `config.json`, and its tensors under our names.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use crate::encoders::{read_json, require_values};
use crate::kernels::Gelu;
use crate::weights::Weights;
use crate::{Error, Result};

/// Each `model_type`.
pub const FAMILIES: [&str; 4] = ["siglip", "siglip_vision_model", "vit", "dinov2"];

/// Parts of the families' names, and ours.
const NAMES: [(&str, &str); 18] = [
    (r"^(vit|dinov2)\.", ""),
    (r"^encoder\.layers?\.", "layers."),
    (r"\.(attention\.attention|self_attn|attention)\.(query|q_proj)\.", ".query."),
    (r"\.(attention\.attention|self_attn|attention)\.(key|k_proj)\.", ".key."),
    (r"\.(attention\.attention|self_attn|attention)\.(value|v_proj)\.", ".value."),
    (r"\.(attention\.output\.dense|self_attn\.out_proj|attention\.out_proj)\.", ".attended."),
    (r"\.(intermediate\.dense|mlp\.fc1)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.fc2)\.", ".mlp.fc2."),
    (r"\.(layer_norm1|layernorm_before)\.", ".norm1."),
    (r"\.(layer_norm2|layernorm_after)\.", ".norm2."),
    (r"\.layer_scale1\.lambda1", ".scale1"),
    (r"\.layer_scale2\.lambda1", ".scale2"),
    (r"^(layernorm|post_layernorm|final_layer_norm)\.", "norm."),
    (r"^head\.layernorm\.", "head.norm."),
    (r"^head\.attention\.in_proj_", "head.projection."),
    (r"^embeddings\.(patch_embedding|patch_embeddings\.projection)\.", "patches."),
    (r"^embeddings\.(position_embedding\.weight|position_embeddings)$", "positions"),
    (r"^embeddings\.token_embedding\.weight$", "tokens"),
];

/// The default is what `transformers` takes for a key that a file lacks.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct TowerConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub image_size: usize,
    pub patch_size: Option<usize>,
    pub qkv_bias: bool,
    hidden_act: Option<String>,
    layer_norm_eps: Option<f64>,
    mlp_ratio: f64,
    /// The whole file's `model_type`.
    #[serde(skip)]
    pub family: String,
    /// `vision` or `text`.
    #[serde(skip)]
    tower: &'static str,
}

impl Default for TowerConfig {
    fn default() -> Self {
        Self {
            hidden_size: 768,
            intermediate_size: 3072,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            image_size: 224,
            patch_size: None,
            qkv_bias: true,
            hidden_act: None,
            layer_norm_eps: None,
            mlp_ratio: 4.0,
            family: String::new(),
            tower: "",
        }
    }
}

impl TowerConfig {
    pub fn read(folder: &Path, tower: &'static str) -> Result<Self> {
        let path = folder.join("config.json");
        let whole = read_json(&path)?;
        let family = whole["model_type"].as_str().unwrap_or_default().to_owned();
        let json = if family == "siglip" {
            whole.get(format!("{tower}_config")).cloned().unwrap_or(json!({}))
        } else {
            whole
        };
        let supported = [
            ("num_channels", json!(3)),
            ("use_swiglu_ffn", json!(false)),
            ("vision_use_head", json!(true)),
            ("pruned_heads", json!({})),
            ("auto_map", json!({})),
            ("quantization_config", json!({})),
        ];
        require_values(&path, &json, &supported)?;
        let mut config = Self {
            family,
            tower,
            ..serde_json::from_value(json).map_err(|error| Error::file(&path, error))?
        };
        if config.family == "dinov2" {
            config.intermediate_size = (config.hidden_size as f64 * config.mlp_ratio) as usize;
        }
        if let Some(name) = config
            .hidden_act
            .as_deref()
            .filter(|name| !["gelu", "gelu_pytorch_tanh", "gelu_new"].contains(name))
        {
            return Err(Error::file(
                &path,
                format!("`hidden_act` is {name:?}, and only GELU is supported"),
            ));
        }
        let Self {
            hidden_size,
            intermediate_size,
            num_hidden_layers,
            num_attention_heads,
            image_size,
            ..
        } = config;
        let sizes = [
            hidden_size,
            intermediate_size,
            num_hidden_layers,
            num_attention_heads,
            image_size,
            config.patch(),
        ];
        if !sizes.iter().all(|size| (1..=1 << 16).contains(size))
            || !hidden_size.is_multiple_of(num_attention_heads)
        {
            return Err(Error::file(
                &path,
                "needs sizes from 1 to 65536, and heads that divide `hidden_size`",
            ));
        }
        Ok(config)
    }

    pub fn is_siglip(&self) -> bool {
        self.family.starts_with("siglip")
    }

    pub fn patch(&self) -> usize {
        self.patch_size.unwrap_or(if self.family == "dinov2" { 14 } else { 16 })
    }

    pub fn gelu(&self) -> Gelu {
        let is_tanh = self.hidden_act.as_ref().map_or(self.is_siglip(), |name| name != "gelu");
        if is_tanh { Gelu::Tanh } else { Gelu::Exact }
    }

    pub fn epsilon(&self) -> f64 {
        self.layer_norm_eps.unwrap_or(if self.family == "vit" { 1e-12 } else { 1e-6 })
    }

    /// This tower's tensors. Those of SigLIP's other tower keep a prefix.
    pub fn weights(&self, folder: &Path) -> Result<Weights> {
        let prefix = format!(r"^(model\.)?{}_model\.", self.tower);
        Weights::read(folder, &[&[(&*prefix, "")], &NAMES[..]].concat())
    }
}
