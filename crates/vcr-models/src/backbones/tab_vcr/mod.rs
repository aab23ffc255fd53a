//! TAB-VCR, the baseline that GIST's vanilla model builds on.
//!
//! Lin et al., 2019, [TAB-VCR: Tags and Attributes based VCR Baselines](https://arxiv.org/abs/1910.14671).

use burn::nn::{Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::error::{require_dropout, require_even_size, require_size};
use crate::layers::{
    BatchNorm, BiLstm, Grounding, ObjectRows, dropout, exact_linear, linear, xavier,
};
use crate::{Backbone, Needs, Prediction, Result};

/// The settings of a [`TabVcr`]. The default is the published size.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TabVcrConfig {
    /// The width of object vectors and token states; each LSTM direction has half.
    pub width: usize,
    /// The width of learnt word vectors, used when the batches have no frozen word features.
    pub word_width: usize,
    /// The hidden width of the scoring MLP.
    pub head_width: usize,
    /// Stands in for new tags where there is no detector: each word is tied to the objects that
    /// its vector has learnt to match, whatever its sentence, in place of the whole image.
    pub match_words: bool,
    /// Dropout on the LSTM's input, with one mask per sentence.
    pub dropout: f64,
    /// Dropout on the objects' features.
    pub object_dropout: f64,
}

impl Default for TabVcrConfig {
    fn default() -> Self {
        Self {
            width: 512,
            word_width: 256,
            head_width: 512,
            match_words: false,
            dropout: 0.3,
            object_dropout: 0.1,
        }
    }
}

impl super::BuiltIn for TabVcrConfig {
    fn needs(&self) -> Needs {
        Needs { has_maps: false, has_batch_norm: true, ..Needs::default() }
    }
}

impl TabVcrConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_even_size("width", self.width)?;
        require_size("word_width", self.word_width)?;
        require_size("head_width", self.head_width)?;
        require_dropout("dropout", self.dropout)?;
        require_dropout("object_dropout", self.object_dropout)
    }

    /// Builds the model with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<TabVcr<B>> {
        self.validate()?;
        let &Self { width, word_width, head_width, .. } = self;
        let words = shape.word_width.unwrap_or(word_width);
        let learnt_words = || EmbeddingConfig::new(shape.token_ids, word_width).init(device);
        Ok(TabVcr {
            object_dropout: DropoutConfig::new(self.object_dropout).init(),
            object_projection: LinearConfig::new(shape.object_width, width).init(device),
            word_embeddings: shape.word_width.is_none().then(learnt_words),
            input_dropout: DropoutConfig::new(self.dropout).init(),
            lstm: BiLstm::orthogonal(words + width, width / 2, device),
            sentence_norm: BatchNorm::new(2 * width, device),
            hidden: xavier(2 * width, head_width, device),
            hidden_norm: BatchNorm::new(head_width, device),
            output: xavier(head_width, 1, device),
            matcher: self
                .match_words
                .then(|| LinearConfig::new(words, width).with_bias(false).init(device)),
        })
    }
}

/// A BiLSTM reads each word beside the object that it is tied to, and an MLP scores the mean
/// states `[r̄; q̄]`. It has no attention, so it cannot be aligned.
#[derive(Module, Debug)]
pub struct TabVcr<B: Backend> {
    object_dropout: Dropout,
    object_projection: Linear<B>,
    word_embeddings: Option<Embedding<B>>,
    input_dropout: Dropout,
    lstm: BiLstm<B>,
    sentence_norm: BatchNorm<B>,
    hidden: Linear<B>,
    hidden_norm: BatchNorm<B>,
    output: Linear<B>,
    matcher: Option<Linear<B>>,
}

impl<B: Backend> Backbone<B> for TabVcr<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let objects = ObjectRows::new(input, |features| {
            relu(linear(&self.object_projection, dropout(&self.object_dropout, features)))
        });
        let grounding = Grounding {
            word_embeddings: self.word_embeddings.as_ref(),
            dropout: &self.input_dropout,
            lstm: &self.lstm,
            only_tags: self.matcher.is_some(),
            matcher: self.matcher.as_ref(),
        };
        let read = grounding.read(input, &objects);
        let [query, response] = read.sentences.by_question(read.states).means();

        let means = self.sentence_norm.forward(Tensor::cat(vec![response, query], 2).flatten(0, 1));
        let hidden = self.hidden_norm.forward(relu(linear(&self.hidden, means)));
        Prediction::new(exact_linear(&self.output, hidden).reshape(input.dims()))
    }
}
