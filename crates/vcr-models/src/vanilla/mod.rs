//! The paper's vanilla model: TAB-VCR's encoder, followed by re-attention.

mod objects;
mod reattention;
mod sentences;

use burn::nn::{Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::error::{require, require_dropout, require_size};
use crate::layers::{BiLstm, LayerNorm, affine, dropout, indices, is_active, linear};
use crate::{Backbone, Prediction, Result};
use objects::ObjectRows;
pub use reattention::Attention;
use reattention::ReAttention;
use sentences::Sentences;

const NORM_EPSILON: f64 = 1e-5;

/// The settings of a [`Vanilla`] model. The default is the paper's size.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct VanillaConfig {
    /// The width of object vectors and token states; each LSTM direction has half.
    pub width: usize,
    /// The width of learnt word vectors, used when the batches have no frozen word features.
    pub word_width: usize,
    /// The hidden width of the scoring MLP.
    pub head_width: usize,
    /// Re-attention, or one of its ablations.
    pub attention: Attention,
    /// Lets a tag find its box from the first step: only tags carry an object's vector, it is
    /// added to their states too, and object-wise attention starts as a plain dot product.
    pub tag_grounding: bool,
    /// Dropout on the LSTM's input, with one mask per sentence.
    pub dropout: f64,
    /// Dropout on the objects' features.
    pub object_dropout: f64,
}

impl Default for VanillaConfig {
    fn default() -> Self {
        Self {
            width: 512,
            word_width: 256,
            head_width: 512,
            attention: Attention::Full,
            tag_grounding: false,
            dropout: 0.3,
            object_dropout: 0.1,
        }
    }
}

impl VanillaConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_size("width", self.width)?;
        require(self.width.is_multiple_of(2), "width", "must be even")?;
        require_size("word_width", self.word_width)?;
        require_size("head_width", self.head_width)?;
        require_dropout("dropout", self.dropout)?;
        require_dropout("object_dropout", self.object_dropout)
    }

    /// Builds the model with random weights, drawn as PyTorch draws them.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Vanilla<B>> {
        self.validate()?;
        let width = self.width;
        let learnt_words = || EmbeddingConfig::new(shape.token_ids, self.word_width).init(device);
        Ok(Vanilla {
            object_dropout: DropoutConfig::new(self.object_dropout).init(),
            object_projection: LinearConfig::new(shape.object_width, width).init(device),
            object_norm: LayerNorm::new(width, NORM_EPSILON, device),
            word_embeddings: shape.word_width.is_none().then(learnt_words),
            input_dropout: DropoutConfig::new(self.dropout).init(),
            lstm: BiLstm::new(
                shape.word_width.unwrap_or(self.word_width) + width,
                width / 2,
                device,
            ),
            state_norm: LayerNorm::new(width, NORM_EPSILON, device),
            reattention: ReAttention::new(self, device),
            hidden: LinearConfig::new(5 * width, self.head_width).init(device),
            output: LinearConfig::new(self.head_width, 1).init(device),
            tag_grounding: self.tag_grounding,
        })
    }
}

/// A BiLSTM reads each word beside the object that it is tied to. Its states attend to the
/// objects, and an MLP scores `[q̄; r̄; v; q̄⊙v; r̄⊙v]`.
#[derive(Module, Debug)]
pub struct Vanilla<B: Backend> {
    object_dropout: Dropout,
    object_projection: Linear<B>,
    // Layer norms stand in for TAB-VCR's batch norms, under which questions affect each other.
    object_norm: LayerNorm<B>,
    word_embeddings: Option<Embedding<B>>,
    input_dropout: Dropout,
    lstm: BiLstm<B>,
    state_norm: LayerNorm<B>,
    reattention: ReAttention<B>,
    hidden: Linear<B>,
    output: Linear<B>,
    tag_grounding: bool,
}

impl<B: Backend> Vanilla<B> {
    /// Returns the LSTM's states, `[tokens, width]`.
    fn read(
        &self,
        sentences: &Sentences,
        input: &TaskInput<B>,
        objects: Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let device = objects.device();
        let rows = |rows: &[usize]| indices(rows.iter().copied(), &device);
        let words = match (&self.word_embeddings, &input.word_features) {
            (Some(table), _) => table.weight.val().select(0, rows(&sentences.ids)),
            (None, Some(features)) => features.clone(),
            (None, None) => {
                panic!("this model was built for frozen word features, and the batch has none")
            }
        };
        let mut tied = objects.select(0, rows(&sentences.ties.objects));
        if self.tag_grounding {
            tied = tied
                * Tensor::<B, 1>::from_floats(&sentences.ties.tags[..], &device).unsqueeze_dim(1);
        }
        let by_sentence = |values: Tensor<B, 2>, owners: &[usize]| {
            if !is_active::<B>(&self.input_dropout, &device) {
                return values;
            }
            let ones = Tensor::ones(
                [input.padding.round(sentences.lengths.len()), values.dims()[1]],
                &device,
            );
            values * dropout(&self.input_dropout, ones).select(0, rows(owners))
        };
        let words = by_sentence(words, &sentences.owners);
        let beside = by_sentence(tied.clone(), &sentences.ties.owners);

        // Most of a sentence's words share one object, so that half of the input is projected once
        // per tie. Apart, frozen words also need no gradient.
        let (tie_of_token, word_width) = (rows(&sentences.tie_of_token), words.dims()[1]);
        let project = |layer: &Linear<B>| {
            let (weight, bias) = (layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()));
            let of_objects =
                affine(beside.clone(), weight.clone().slice_dim(0, word_width..), bias);
            affine(words.clone(), weight.slice_dim(0, ..word_width), None)
                + of_objects.select(0, tie_of_token.clone())
        };
        let states =
            self.state_norm.forward(self.lstm.forward(project, &sentences.lengths, input.padding));
        if self.tag_grounding { states + tied.select(0, tie_of_token) } else { states }
    }
}

impl<B: Backend> Backbone<B> for Vanilla<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let objects = ObjectRows::new(input, |features| {
            let features = dropout(&self.object_dropout, features);
            self.object_norm.forward(relu(linear(&self.object_projection, features)))
        });
        let sentences = Sentences::new(input, self.word_embeddings.is_some());
        let text = sentences.by_question(self.read(&sentences, input, objects.vectors.clone()));
        let [query, response] = text.means();

        let summary = Tensor::cat(vec![query.clone(), response.clone()], 2);
        let maps = self.reattention.forward(&text, summary.clone(), &objects);
        let seen = maps.clone().matmul(objects.pad(objects.vectors.clone()));

        let joined =
            Tensor::cat(vec![summary, seen.clone(), query * seen.clone(), response * seen], 2);
        let scores = self.output.forward(relu(linear(&self.hidden, joined.flatten(0, 1))));
        Prediction::new(scores.reshape(input.dims())).with_maps(maps.unsqueeze_dim(2))
    }
}
