//! Folders of random weights that load as BERT, SigLIP and ResNet-50.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};

use super::weights::Weights;
use super::{WORDS, word};

/// BERT's `tokenizer.json`, with one piece for each generated word.
pub(super) fn write_tokenizer(path: &Path) -> Result<()> {
    let specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"].map(String::from);
    let tokens = specials.into_iter().chain((0..WORDS).map(word));
    let vocabulary: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, id.into())).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": true,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    });
    Ok(fs::write(path, tokenizer.to_string())?)
}

/// BERT-base is 768 wide and has 12 layers.
pub fn write_bert(folder: &Path, width: usize, layers: usize) -> Result<()> {
    let (mut weights, tokens) = (Weights::default(), WORDS + 4);
    for (table, rows) in [("word", tokens), ("position", 512), ("token_type", 2)] {
        weights.matrix(&format!("embeddings.{table}_embeddings"), &[rows, width]);
    }
    weights.norm("embeddings.LayerNorm", width);
    for layer in (0..layers).map(|layer| format!("encoder.layer.{layer}")) {
        for part in ["self.query", "self.key", "self.value", "output.dense"] {
            weights.linear(&format!("{layer}.attention.{part}"), width, width);
        }
        weights.norm(&format!("{layer}.attention.output.LayerNorm"), width);
        weights.linear(&format!("{layer}.intermediate.dense"), width, 4 * width);
        weights.linear(&format!("{layer}.output.dense"), 4 * width, width);
        weights.norm(&format!("{layer}.output.LayerNorm"), width);
    }
    weights.write(folder)?;
    let config = json!({
        "model_type": "bert", "hidden_size": width, "intermediate_size": 4 * width,
        "num_hidden_layers": layers, "num_attention_heads": width.div_ceil(64),
        "vocab_size": tokens, "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "initializer_range": 0.02,
    });
    fs::write(folder.join("config.json"), config.to_string())?;
    write_tokenizer(&folder.join("tokenizer.json"))
}

/// SigLIP-base is 768 wide and has 12 layers in each tower.
pub fn write_siglip(folder: &Path, width: usize, layers: usize) -> Result<()> {
    let (mut weights, tokens) = (Weights::default(), WORDS + 4);
    let mlp = |weights: &mut Weights, name: &str| {
        weights.linear(&format!("{name}.mlp.fc1"), width, 4 * width);
        weights.linear(&format!("{name}.mlp.fc2"), 4 * width, width);
    };
    for (tower, positions, norm) in
        [("text_model", 64, "final_layer_norm"), ("vision_model", 196, "post_layernorm")]
    {
        weights.matrix(&format!("{tower}.embeddings.position_embedding"), &[positions, width]);
        for layer in (0..layers).map(|layer| format!("{tower}.encoder.layers.{layer}")) {
            for part in ["q", "k", "v", "out"] {
                weights.linear(&format!("{layer}.self_attn.{part}_proj"), width, width);
            }
            weights.norm(&format!("{layer}.layer_norm1"), width);
            weights.norm(&format!("{layer}.layer_norm2"), width);
            mlp(&mut weights, &layer);
        }
        weights.norm(&format!("{tower}.{norm}"), width);
    }
    weights.matrix("text_model.embeddings.token_embedding", &[tokens, width]);
    weights.linear("text_model.head", width, width);
    weights.matrix("vision_model.embeddings.patch_embedding", &[width, 3, 16, 16]);
    weights.constant("vision_model.embeddings.patch_embedding.bias".into(), width, 0.0);
    weights.scaled("vision_model.head.probe".into(), &[1, 1, width]);
    weights.scaled("vision_model.head.attention.in_proj_weight".into(), &[3 * width, width]);
    weights.constant("vision_model.head.attention.in_proj_bias".into(), 3 * width, 0.0);
    weights.linear("vision_model.head.attention.out_proj", width, width);
    weights.norm("vision_model.head.layernorm", width);
    mlp(&mut weights, "vision_model.head");
    weights.write(folder)?;
    let mut tower = json!({
        "hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers,
        "num_attention_heads": width.div_ceil(64),
    });
    let mut config = json!({"model_type": "siglip", "vision_config": tower});
    tower["vocab_size"] = tokens.into();
    config["text_config"] = tower;
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("preprocessor_config.json"), json!({"resample": 3}).to_string())?;
    fs::write(folder.join("tokenizer_config.json"), json!({"pad_token": "[PAD]"}).to_string())?;
    write_tokenizer(&folder.join("tokenizer.json"))
}

pub fn write_resnet(folder: &Path) -> Result<()> {
    let (mut weights, mut inputs) = (Weights::default(), 64);
    weights.convolution("conv1", "bn1", [64, 3, 7, 7]);
    for (stage, depth) in [3, 4, 6, 3].into_iter().enumerate() {
        let planes = 64 << stage;
        for block in 0..depth {
            let mut add = |conv: &str, norm: &str, outputs, inputs, side| {
                let [conv, norm] =
                    [conv, norm].map(|part| format!("layer{}.{block}.{part}", stage + 1));
                weights.convolution(&conv, &norm, [outputs, inputs, side, side]);
            };
            add("conv1", "bn1", planes, inputs, 1);
            add("conv2", "bn2", planes, planes, 3);
            add("conv3", "bn3", 4 * planes, planes, 1);
            if block == 0 {
                add("downsample.0", "downsample.1", 4 * planes, inputs, 1);
            }
            inputs = 4 * planes;
        }
    }
    weights.write(folder)
}
