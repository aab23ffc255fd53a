//! A folder of random weights that loads as a SmolVLM.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Map, json};
use vcr_train::Settings;
use vcr_train::settings::TextInput;

use super::encoders::Weights;
use super::{WORDS, word};

/// In `text.model`, it asks for a model that takes a moment. Its heads suit the tensor cores.
pub const NARROW_SMOLVLM: &str = "narrow";
const TOKENS: usize = 49_280;
const SPECIAL: [&str; 5] =
    ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"];
const TEMPLATE: &str = "<|im_start|>{% for turn in messages %}{{ turn.role | title }}: \
    {% for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}\
    <end_of_utterance>{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";

/// If the settings name a SmolVLM, puts a random one with its decoder's sizes into `folder`, and
/// names that. It has no image tower, since the image's tokens are generated too.
pub fn with_smolvlm(mut settings: Settings, folder: &Path) -> Result<Settings> {
    if settings.text.input != TextInput::Chat {
        return Ok(settings);
    }
    let ([width, inner, layers, heads, key_heads], tokens) = match &settings.text.model {
        name if name.contains("256M") => ([576, 1536, 30, 9, 3], TOKENS),
        name if name.contains("500M") => ([960, 2560, 32, 15, 5], TOKENS),
        name if name == NARROW_SMOLVLM => ([128, 32, 2, 2, 1], 64),
        name => bail!("the sizes of `{name}` are not known; name a preset's model"),
    };
    let (mut weights, folder) = (Weights::default(), folder.join("smolvlm"));
    settings.text.model = folder.display().to_string();
    if folder.exists() {
        return Ok(settings);
    }
    for table in ["lm_head", "model.text_model.embed_tokens"] {
        weights.matrix(table, &[tokens, width]);
    }
    weights.constant("model.text_model.norm.weight".into(), width, 1.0);
    for layer in (0..layers).map(|layer| format!("model.text_model.layers.{layer}")) {
        let keys = width / heads * key_heads;
        for (name, shape) in [
            ("self_attn.q", [width, width]),
            ("self_attn.k", [keys, width]),
            ("self_attn.v", [keys, width]),
            ("self_attn.o", [width, width]),
            ("mlp.gate", [inner, width]),
            ("mlp.up", [inner, width]),
            ("mlp.down", [width, inner]),
        ] {
            weights.matrix(&format!("{layer}.{name}_proj"), &shape);
        }
        for norm in ["input", "post_attention"] {
            weights.constant(format!("{layer}.{norm}_layernorm.weight"), width, 1.0);
        }
    }
    weights.write(&folder)?;
    let config = json!({
        "model_type": "idefics3", "scale_factor": 4, "image_token_id": 4, "pad_token_id": null,
        "vision_config": {
            "hidden_size": 16, "num_hidden_layers": 1, "image_size": 512, "patch_size": 16,
        },
        "text_config": {
            "model_type": "llama", "hidden_size": width, "intermediate_size": inner,
            "num_hidden_layers": layers, "num_attention_heads": heads,
            "num_key_value_heads": key_heads, "vocab_size": tokens,
        },
    });
    let template = json!({"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"});
    for (name, json) in
        [("config", config), ("tokenizer_config", template), ("tokenizer", tokenizer(tokens))]
    {
        fs::write(folder.join(format!("{name}.json")), json.to_string())?;
    }
    Ok(settings)
}

/// One token for each generated word that there is room for.
fn tokenizer(tokens: usize) -> serde_json::Value {
    let names = SPECIAL.into_iter().chain(["?"]).map(String::from).chain((0..WORDS).map(word));
    let vocabulary: Map<_, _> = names.zip(0..tokens).map(|(name, id)| (name, id.into())).collect();
    let special = SPECIAL.iter().enumerate().map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true, "single_word": false, "lstrip": false,
            "rstrip": false, "normalized": false,
        })
    });
    json!({
        "version": "1.0",
        "added_tokens": special.collect::<Vec<_>>(),
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": vocabulary},
    })
}
