//! A folder of random weights that loads as a SmolVLM or a Qwen3-VL.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};
use vcr_train::Settings;
use vcr_train::settings::TextInput;

use super::weights::Weights;
use super::{WORDS, word};

const SMOLVLM_TOKENS: [&str; 5] =
    ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"];
const SMOLVLM_TEMPLATE: &str = "<|im_start|>{% for turn in messages %}{{ turn.role | title }}: \
    {% for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}\
    <end_of_utterance>{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";
const QWEN_TOKENS: [&str; 5] =
    ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"];
const QWEN_TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }} \
    {% for part in turn.content %}{{ part.text if part.type == 'text' \
    else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant {% endif %}";

struct Sizes {
    /// The width, the inner width, the layers, the heads, the key heads and a head's width.
    decoder: [usize; 6],
    tokens: usize,
    /// The width, the inner width, the blocks and the heads.
    tower: [usize; 4],
}

/// The `text.model` of a model that takes a moment, of the same family. Its heads suit the tensor cores.
pub fn narrow_like(name: &str) -> &'static str {
    if name.contains("Qwen") { "narrow-Qwen" } else { "narrow" }
}

/// If the settings name a language model, puts a random one of its sizes into `folder`, and names that.
pub fn with_vlm(mut settings: Settings, folder: &Path) -> Result<Settings> {
    if settings.text.input != TextInput::Chat {
        return Ok(settings);
    }
    let (smolvlm, qwen, narrow) = ([768, 3072, 12, 12], [1024, 4096, 24, 16], [32, 48, 2, 1]);
    let (decoder, tokens, tower) = match &*settings.text.model {
        name if name.contains("VLM-256M") => ([576, 1536, 30, 9, 3, 64], 49_280, smolvlm),
        name if name.contains("VLM-500M") => ([960, 2560, 32, 15, 5, 64], 49_280, smolvlm),
        name if name.contains("Qwen3-VL-2B") => ([2048, 6144, 28, 16, 8, 128], 151_936, qwen),
        name if name.contains("Qwen3-VL-4B") => ([2560, 9728, 36, 32, 8, 128], 151_936, qwen),
        name if name.contains("Qwen3-VL-8B") => {
            ([4096, 12_288, 36, 32, 8, 128], 151_936, [1152, 4304, 27, 16])
        }
        "narrow" => ([128, 32, 2, 2, 1, 64], 64, narrow),
        "narrow-Qwen" => ([64, 32, 2, 2, 1, 128], 64, narrow),
        name => bail!("the sizes of `{name}` are not known; name a preset's model"),
    };
    let (sizes, folder) = (Sizes { decoder, tokens, tower }, folder.join("vlm"));
    if !folder.exists() {
        let write = if settings.text.model.contains("Qwen") { write_qwen } else { write_smolvlm };
        write(&sizes, &folder)?;
    }
    settings.text.model = folder.display().to_string();
    Ok(settings)
}

/// Adds the weights under `prefix`, and returns the settings.
fn add_decoder(weights: &mut Weights, prefix: &str, sizes: &Sizes) -> Value {
    let [width, inner, layers, heads, key_heads, head] = sizes.decoder;
    weights.matrix(&format!("{prefix}.embed_tokens"), &[sizes.tokens, width]);
    weights.constant(format!("{prefix}.norm.weight"), width, 1.0);
    for layer in (0..layers).map(|layer| format!("{prefix}.layers.{layer}")) {
        for (name, shape) in [
            ("self_attn.q", [heads * head, width]),
            ("self_attn.k", [key_heads * head, width]),
            ("self_attn.v", [key_heads * head, width]),
            ("self_attn.o", [width, heads * head]),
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
    json!({
        "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head,
        "vocab_size": sizes.tokens,
    })
}

fn write_smolvlm(sizes: &Sizes, folder: &Path) -> Result<()> {
    let (mut weights, [width, inner, blocks, heads]) = (Weights::default(), sizes.tower);
    let mut text = add_decoder(&mut weights, "model.text_model", sizes);
    text["model_type"] = "llama".into();
    weights.matrix("lm_head", &[sizes.tokens, sizes.decoder[0]]);

    // A tile has 64 tokens in any case.
    let (merged, tower) = (if blocks > 2 { 4 } else { 1 }, "model.vision_model");
    weights.matrix(&format!("{tower}.embeddings.patch_embedding"), &[width, 3, 16, 16]);
    weights.constant(format!("{tower}.embeddings.patch_embedding.bias"), width, 0.0);
    weights
        .matrix(&format!("{tower}.embeddings.position_embedding"), &[64 * merged * merged, width]);
    for block in (0..blocks).map(|block| format!("{tower}.encoder.layers.{block}")) {
        for part in ["q", "k", "v", "out"] {
            weights.linear(&format!("{block}.self_attn.{part}_proj"), width, width);
        }
        weights.norm(&format!("{block}.layer_norm1"), width);
        weights.norm(&format!("{block}.layer_norm2"), width);
        weights.linear(&format!("{block}.mlp.fc1"), width, inner);
        weights.linear(&format!("{block}.mlp.fc2"), inner, width);
    }
    weights.norm(&format!("{tower}.post_layernorm"), width);
    weights.matrix(
        "model.connector.modality_projection.proj",
        &[sizes.decoder[0], width * merged * merged],
    );
    weights.write(folder)?;

    let side = 128 * merged;
    let config = json!({
        "model_type": "idefics3", "scale_factor": merged, "image_token_id": 4, "pad_token_id": null,
        "text_config": text,
        "vision_config": {
            "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks,
            "num_attention_heads": heads, "image_size": side, "patch_size": 16,
        },
    });
    let images =
        json!({"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}});
    write_settings(
        folder,
        [config, images, tokenizer(SMOLVLM_TOKENS, sizes.tokens)],
        SMOLVLM_TEMPLATE,
    )
}

fn write_qwen(sizes: &Sizes, folder: &Path) -> Result<()> {
    let (mut weights, [width, inner, blocks, heads]) = (Weights::in_bf16(), sizes.tower);
    let (text, [token_width, _, layers, .., head]) =
        (add_decoder(&mut weights, "model.language_model", sizes), sizes.decoder);
    for (layer, name) in (0..layers).flat_map(|layer| [(layer, "q"), (layer, "k")]) {
        weights.constant(
            format!("model.language_model.layers.{layer}.self_attn.{name}_norm.weight"),
            head,
            1.0,
        );
    }
    let is_tied = token_width < 4096;
    if !is_tied {
        weights.matrix("lm_head", &[sizes.tokens, token_width]);
    }

    weights.matrix("model.visual.patch_embed.proj", &[width, 3, 2, 16, 16]);
    weights.constant("model.visual.patch_embed.proj.bias".into(), width, 0.0);
    weights.matrix("model.visual.pos_embed", &[48 * 48, width]);
    for block in (0..blocks).map(|block| format!("model.visual.blocks.{block}")) {
        weights.norm(&format!("{block}.norm1"), width);
        weights.linear(&format!("{block}.attn.qkv"), width, 3 * width);
        weights.linear(&format!("{block}.attn.proj"), width, width);
        weights.norm(&format!("{block}.norm2"), width);
        weights.linear(&format!("{block}.mlp.linear_fc1"), width, inner);
        weights.linear(&format!("{block}.mlp.linear_fc2"), inner, width);
    }
    let inner_blocks = if blocks > 2 { vec![5, 11, 17] } else { vec![0] };
    let inner_mergers =
        (0..inner_blocks.len()).map(|at| (format!("deepstack_merger_list.{at}"), 4 * width));
    for (name, normed) in inner_mergers.chain([("merger".into(), width)]) {
        weights.norm(&format!("model.visual.{name}.norm"), normed);
        weights.linear(&format!("model.visual.{name}.linear_fc1"), 4 * width, 4 * width);
        weights.linear(&format!("model.visual.{name}.linear_fc2"), 4 * width, token_width);
    }
    weights.write(folder)?;

    let config = json!({
        "model_type": "qwen3_vl", "tie_word_embeddings": is_tied, "image_token_id": 4, "text_config": text,
        "vision_config": {
            "hidden_size": width, "intermediate_size": inner, "depth": blocks, "num_heads": heads,
            "out_hidden_size": token_width, "deepstack_visual_indexes": inner_blocks,
        },
    });
    let images = json!({"size": {"shortest_edge": if blocks > 2 { 65_536 } else { 6144 }}});
    write_settings(folder, [config, images, tokenizer(QWEN_TOKENS, sizes.tokens)], QWEN_TEMPLATE)
}

fn write_settings(folder: &Path, files: [Value; 3], template: &str) -> Result<()> {
    let template = json!({"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"});
    let names = ["config", "preprocessor_config", "tokenizer", "tokenizer_config"];
    for (name, json) in names.iter().zip(files.into_iter().chain([template])) {
        fs::write(folder.join(format!("{name}.json")), json.to_string())?;
    }
    Ok(())
}

/// One token for each generated word that there is room for.
fn tokenizer(special: [&str; 5], tokens: usize) -> Value {
    let names = special.into_iter().chain(["?"]).map(String::from).chain((0..WORDS).map(word));
    let vocabulary: Map<_, _> = names.zip(0..tokens).map(|(name, id)| (name, id.into())).collect();
    let special = special.iter().enumerate().map(|(id, content)| {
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
