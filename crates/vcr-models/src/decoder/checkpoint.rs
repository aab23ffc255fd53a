//! Reading a decoder's weights.

use std::path::Path;

use super::{Decoder, DecoderConfig, DecoderLayer};
use crate::Result;
use crate::kernels::RmsNorm;
use crate::layers::lora::Projection;
use crate::weights::Weights;

impl Decoder {
    pub fn load(folder: &Path, config: DecoderConfig) -> Result<Self> {
        let (mut weights, prefix) = (Weights::read(folder, &[])?, config.prefix);
        let table =
            |name: String| weights.stacked(vec![(name, [config.vocab_size, config.hidden_size])]);
        let embed_tokens = table(format!("{prefix}.embed_tokens.weight"))?;
        let is_tied = config.is_tied && !weights.has("lm_head.weight");
        let lm_head = if is_tied { embed_tokens.clone() } else { table("lm_head.weight".into())? };
        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers {
            weights.map_again()?;
            layers.push(DecoderLayer::load(
                &weights,
                &format!("{prefix}.layers.{index}"),
                &config,
            )?);
        }
        let norm = load_norm(&weights, &format!("{prefix}.norm"), &config)?;
        weights.refuse_ignored(weights.unread().find(|name| name.starts_with(prefix)))?;
        Ok(Self { config, embed_tokens, layers, norm, lm_head })
    }
}

impl DecoderLayer {
    fn load(weights: &Weights, prefix: &str, config: &DecoderConfig) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] =
            [config.num_attention_heads, config.key_heads()].map(|n| n * config.head_width());
        let norm = |name| load_norm(weights, &format!("{prefix}.{name}"), config);
        let linear = |module, inputs, layers: &[_]| {
            Projection::load(weights, &format!("{prefix}.{module}"), inputs, layers)
        };
        let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        Ok(Self {
            qkv_proj: linear("self_attn", width, &qkv)?,
            qk_norm: config
                .has_qk_norm
                .then(|| load_qk_norm(weights, prefix, config))
                .transpose()?,
            o_proj: linear("self_attn", queries, &[("o_proj", width)])?,
            gate_up_proj: linear("mlp", width, &[("gate_proj", inner), ("up_proj", inner)])?,
            down_proj: linear("mlp", inner, &[("down_proj", width)])?,
            input_layernorm: norm("input_layernorm")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
        })
    }
}

fn load_norm(weights: &Weights, name: &str, config: &DecoderConfig) -> Result<RmsNorm> {
    let gain =
        weights.vectors(&[(format!("{name}.weight"), config.hidden_size)], config.hidden_size)?;
    Ok(RmsNorm { gain, epsilon: config.rms_norm_eps })
}

/// With a row of gains for each head of the queries and of the keys.
fn load_qk_norm(weights: &Weights, layer: &str, config: &DecoderConfig) -> Result<RmsNorm> {
    let width = config.head_width();
    let heads = [("q", config.num_attention_heads), ("k", config.key_heads())]
        .map(|(name, heads)| vec![(format!("{layer}.self_attn.{name}_norm.weight"), width); heads]);
    Ok(RmsNorm { gain: weights.vectors(&heads.concat(), width)?, epsilon: config.rms_norm_eps })
}
