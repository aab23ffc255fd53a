//! BERT's sizes, checkpoint names and text embeddings.

use std::path::Path;

use burn::nn::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig,
};
use burn::prelude::*;
use serde_json::json;

use super::{LayerNorm, MAX_POSITIONS, select_rows};
use crate::error::{require, require_dropout, require_size};
use crate::weights::Weights;
use crate::{Error, Result};

/// The sizes of a BERT, named as in Hugging Face's `config.json`.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(default)]
pub struct BertConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub layer_norm_eps: f64,
    pub initializer_range: f64,
    /// A checkpoint's own rate has no say in how we train.
    #[serde(skip)]
    pub dropout: f64,
}

/// BERT-base, which is what `transformers` takes for a key that a file lacks.
impl Default for BertConfig {
    fn default() -> Self {
        Self::new([768, 12, 12, 3072], [30_522, 2], 0.02, 0.0)
    }
}

impl BertConfig {
    pub fn new(
        [width, layers, heads, inner_width]: [usize; 4],
        [token_ids, token_types]: [usize; 2],
        init_std: f64,
        dropout: f64,
    ) -> Self {
        Self {
            hidden_size: width,
            intermediate_size: inner_width,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            vocab_size: token_ids,
            max_position_embeddings: MAX_POSITIONS,
            type_vocab_size: token_types,
            layer_norm_eps: 1e-12,
            initializer_range: init_std,
            dropout,
        }
    }

    /// Names the first size that is out of range, by its setting.
    pub fn validate(&self) -> Result<()> {
        let &Self {
            hidden_size: width, num_attention_heads: heads, initializer_range: std, ..
        } = self;
        require_size("width", width)?;
        require_size("layers", self.num_hidden_layers)?;
        require_size("heads", heads)?;
        require(width.is_multiple_of(heads), "heads", format!("must divide the width, {width}"))?;
        require_size("inner_width", self.intermediate_size)?;
        require(std > 0.0 && std.is_finite(), "init_std", "must be above 0")?;
        require_dropout("dropout", self.dropout)
    }

    pub(crate) fn read_config(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let not_bert = |error: &dyn std::fmt::Display| {
            Error::file(&path, format!("not a BERT's settings: {error}"))
        };
        let text = std::fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?;
        let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| not_bert(&error))?;
        // Relatives such as RoBERTa would load, and silently compute something else.
        for (key, supported) in [
            ("model_type", json!("bert")),
            ("hidden_act", json!("gelu")),
            ("position_embedding_type", json!("absolute")),
            ("is_decoder", json!(false)),
            ("add_cross_attention", json!(false)),
            ("pruned_heads", json!({})),
            ("auto_map", json!({})),
            ("quantization_config", json!({})),
        ] {
            if let Some(value) =
                json.get(key).filter(|&value| !value.is_null() && *value != supported)
            {
                return Err(not_bert(&format!(
                    "`{key}` is {value}, and only {supported} is supported"
                )));
            }
        }
        let config: Self = serde_json::from_value(json).map_err(|error| not_bert(&error))?;
        if config.num_hidden_layers == 0
            || config.hidden_size.checked_rem(config.num_attention_heads) != Some(0)
        {
            return Err(not_bert(&"it needs a layer, and heads that divide `hidden_size`"));
        }
        Ok(config)
    }

    /// Reads `config.json` and `model.safetensors`, renamed to our fields.
    pub(crate) fn read(folder: &Path) -> Result<(Self, Weights)> {
        let config = Self::read_config(folder)?;
        let renames = [
            (r"^bert\.", ""),
            (r"\.LayerNorm\.(weight|gamma)$", ".norm.gamma"),
            (r"\.LayerNorm\.(bias|beta)$", ".norm.beta"),
            (r"\.attention\.self\.", ".attention."),
            (r"\.intermediate\.dense\.", ".intermediate."),
        ];
        Ok((config, Weights::read(folder, &renames)?))
    }

    fn initializer(&self) -> Initializer {
        Initializer::Normal { mean: 0.0, std: self.initializer_range }
    }

    pub fn linear<B: Backend>(&self, input: usize, output: usize, device: &B::Device) -> Linear<B> {
        let weights =
            LinearConfig::new(input, output).with_initializer(self.initializer()).init(device);
        Linear { bias: Some(Initializer::Zeros.init([output], device)), ..weights }
    }

    pub fn embedding<B: Backend>(&self, rows: usize, device: &B::Device) -> Embedding<B> {
        EmbeddingConfig::new(rows, self.hidden_size)
            .with_initializer(self.initializer())
            .init(device)
    }

    pub fn layer_norm<B: Backend>(&self, width: usize, device: &B::Device) -> LayerNorm<B> {
        LayerNorm::new(width, self.layer_norm_eps, device)
    }

    pub fn dropout(&self) -> Dropout {
        DropoutConfig::new(self.dropout).init()
    }
}

/// Packed text tokens, on the host.
#[derive(Default)]
pub struct TextTokens {
    ids: Vec<usize>,
    positions: Vec<usize>,
    types: Vec<usize>,
}

impl TextTokens {
    /// Appends a sequence of token ids, each with its type.
    pub fn push_sequence(&mut self, tokens: impl IntoIterator<Item = (u32, usize)>) {
        for (position, (id, token_type)) in tokens.into_iter().enumerate() {
            self.ids.push(id as usize);
            self.positions.push(position);
            self.types.push(token_type);
        }
    }

    /// Appends tokens that nothing reads, until there are `count`.
    pub fn fill_to(&mut self, count: usize) {
        for column in [&mut self.ids, &mut self.positions, &mut self.types] {
            column.resize(count, 0);
        }
    }

    pub fn count(&self) -> usize {
        self.ids.len()
    }
}

#[derive(Module, Debug)]
pub struct TextEmbeddings<B: Backend> {
    pub word_embeddings: Embedding<B>,
    pub position_embeddings: Embedding<B>,
    pub token_type_embeddings: Embedding<B>,
    pub norm: LayerNorm<B>,
}

impl<B: Backend> TextEmbeddings<B> {
    pub fn new(config: &BertConfig, device: &B::Device) -> Self {
        Self {
            word_embeddings: config.embedding(config.vocab_size, device),
            position_embeddings: config.embedding(config.max_position_embeddings, device),
            token_type_embeddings: config.embedding(config.type_vocab_size, device),
            norm: config.layer_norm(config.hidden_size, device),
        }
    }

    /// Returns `[tokens, width]`, before dropout. Any `shift` is added to the words.
    pub fn forward(&self, tokens: &TextTokens, shift: Option<Tensor<B, 2>>) -> Tensor<B, 2> {
        let look_up = |table: &Embedding<B>, rows: &[usize]| {
            select_rows(table.weight.val(), rows.iter().copied())
        };
        let mut words = look_up(&self.word_embeddings, &tokens.ids);
        if let Some(shift) = shift {
            words = words + shift;
        }
        self.norm.forward(
            words
                + look_up(&self.position_embeddings, &tokens.positions)
                + look_up(&self.token_type_embeddings, &tokens.types),
        )
    }
}
