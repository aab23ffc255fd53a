//! Reading a decoder's weights.

use std::path::Path;

use super::{Decoder, DecoderConfig, DecoderLayer};
use crate::Result;
use crate::encoders::read_json;
use crate::kernels::{Constant, RmsNorm};
use crate::layers::lora::Projection;
use crate::weights::Weights;

impl Decoder {
    /// The checkpoint in `folder` has it under `prefix`, such as `model.text_model`.
    pub fn load(folder: &Path, prefix: &str, config: DecoderConfig) -> Result<Self> {
        let weights = Weights::read(folder, &[])?;
        let layer =
            |index| DecoderLayer::load(&weights, &format!("{prefix}.layers.{index}"), &config);
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let shape = [config.vocab_size, config.hidden_size];
        let table = |name: &str| weights.as_saved(name, &shape).map(Constant::new);
        let embed_tokens = table(&format!("{prefix}.embed_tokens.weight"))?;
        let is_tied = !weights.has("lm_head.weight")
            && read_json(&folder.join("config.json"))?["tie_word_embeddings"] == true;
        let lm_head = if is_tied { embed_tokens.clone() } else { table("lm_head.weight")? };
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
            o_proj: linear("self_attn", queries, &[("o_proj", width)])?,
            gate_up_proj: linear("mlp", width, &[("gate_proj", inner), ("up_proj", inner)])?,
            down_proj: linear("mlp", inner, &[("down_proj", width)])?,
            input_layernorm: norm("input_layernorm")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
        })
    }
}

fn load_norm(weights: &Weights, name: &str, config: &DecoderConfig) -> Result<RmsNorm> {
    let mut gain = weights.as_saved(&format!("{name}.weight"), &[config.hidden_size])?;
    gain.shape = [1, config.hidden_size].into();
    Ok(RmsNorm { gain: Constant::new(gain), epsilon: config.rms_norm_eps })
}
