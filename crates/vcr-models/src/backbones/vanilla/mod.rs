//! GIST's vanilla model: TAB-VCR's encoder, followed by re-attention.
//!
//! Li et al., 2023, [Learning to Agree on Vision Attention](https://arxiv.org/abs/2302.02117).

mod reattention;

use burn::nn::{Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::error::{require_dropout, require_even_size, require_size};
use crate::layers::{
    BiLstm, Grounding, LayerNorm, ObjectRows, dropout, exact_linear, exact_product, linear,
};
use crate::{Backbone, Needs, Prediction, Result};
pub use reattention::Attention;
use reattention::ReAttention;

const NORM_EPSILON: f64 = 1e-5;

/// The settings of a [`Vanilla`] model. The default is the paper's size.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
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

impl super::BuiltIn for VanillaConfig {
    fn needs(&self) -> Needs {
        Needs::default()
    }
}

impl VanillaConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_even_size("width", self.width)?;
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

impl<B: Backend> Backbone<B> for Vanilla<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let objects = ObjectRows::new(input, |features| {
            let features = dropout(&self.object_dropout, features);
            self.object_norm.forward(relu(linear(&self.object_projection, features)))
        });
        let grounding = Grounding {
            word_embeddings: self.word_embeddings.as_ref(),
            dropout: &self.input_dropout,
            lstm: &self.lstm,
            only_tags: self.tag_grounding,
            matcher: None,
        };
        let read = grounding.read(input, &objects);
        let states = self.state_norm.forward(read.states.clone());
        let states = if self.tag_grounding { states + read.objects() } else { states };
        let text = read.sentences.by_question(states);
        let [query, response] = text.means();

        let summary = Tensor::cat(vec![query.clone(), response.clone()], 2);
        let maps = self.reattention.forward(&text, summary.clone(), &objects);
        let attended = exact_product(maps.clone(), objects.pad(objects.vectors.clone()));

        // On two axes, Burn's CPU backend has a quick way through strided tensors.
        let [summary, attended, query, response] =
            [summary, attended, query, response].map(|vectors| vectors.flatten::<2>(0, 1));
        let joined = Tensor::cat(
            vec![summary, attended.clone(), query * attended.clone(), response * attended],
            1,
        );
        let scores = exact_linear(&self.output, relu(linear(&self.hidden, joined)));
        Prediction::new(scores.reshape(input.dims())).with_maps(maps.unsqueeze_dim(2))
    }
}
