//! Folders of random weights that load as BERT and as ResNet-50.

use std::fs;
use std::path::Path;

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};

use super::{WORDS, noise, word};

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

#[derive(Default)]
struct Weights(Vec<(String, Vec<usize>, Vec<f32>)>);

impl Weights {
    /// Scaled so that activations neither vanish nor overflow f16.
    fn matrix(&mut self, name: &str, shape: &[usize]) {
        let inputs: usize = shape[1..].iter().product();
        let scale = (3.0 / inputs as f32).sqrt();
        let values = noise().map(|value| value * scale).take(shape[0] * inputs).collect();
        self.0.push((format!("{name}.weight"), shape.to_vec(), values));
    }

    fn constant(&mut self, name: String, width: usize, value: f32) {
        self.0.push((name, vec![width], vec![value; width]));
    }

    fn linear(&mut self, name: &str, inputs: usize, outputs: usize) {
        self.matrix(name, &[outputs, inputs]);
        self.constant(format!("{name}.bias"), outputs, 0.0);
    }

    fn norm(&mut self, name: &str, width: usize) {
        self.constant(format!("{name}.weight"), width, 1.0);
        self.constant(format!("{name}.bias"), width, 0.0);
    }

    fn convolution(&mut self, name: &str, norm: &str, shape: [usize; 4]) {
        self.matrix(name, &shape);
        self.norm(norm, shape[0]);
        self.constant(format!("{norm}.running_mean"), shape[0], 0.0);
        self.constant(format!("{norm}.running_var"), shape[0], 1.0);
    }

    fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let views = self.0.iter().map(|(name, shape, values)| {
            Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?))
        });
        let views = views.collect::<Result<Vec<_>>>()?;
        Ok(safetensors::serialize_to_file(views, None, &folder.join("model.safetensors"))?)
    }
}
