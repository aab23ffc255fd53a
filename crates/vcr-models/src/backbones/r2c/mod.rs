//! R2C: grounding, contextualisation and reasoning.
//!
//! Zellers et al., 2019, [From Recognition to Cognition](https://arxiv.org/abs/1811.10830).
//!
//! ```text
//! q̂_i = Σ_j softmax_j(q_jᵀ W r_i) q_j        β_ik = softmax_k(r_iᵀ U o_k)        ô_i = Σ_k β_ik o_k
//! m   = BiLSTM([r_i; ô_i; q̂_i])              logit = MLP(max_i [m_i; r_i; q̂_i])
//! ```

mod spans;

use burn::nn::{Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{CLASSES, InputShape, TaskInput};

use crate::error::{require_dropout, require_even_size, require_size};
use crate::layers::{
    BiLstm, Grounding, LayerNorm, ObjectRows, dropout, dropout_by_sentence, exact_linear,
    exact_product, identity, linear, max_over_rows, select_rows, xavier,
};
use crate::{Backbone, Needs, Prediction, Result, masked_softmax};
use spans::Spans;

/// The initial attention logit of an object's vector on itself. It is large, since a tag makes up
/// only a part of the query that a word attends to.
const OWN_AFFINITY: f64 = 16.0;

/// The settings of an [`R2c`]. The default is the published size.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct R2cConfig {
    /// The width of object vectors and token states; each LSTM direction has half.
    pub width: usize,
    /// The width of learnt word vectors, used when the batches have no frozen word features.
    pub word_width: usize,
    /// The width of the embedding of an object's class.
    pub class_width: usize,
    /// Layers of the reasoning LSTM.
    pub layers: usize,
    /// The hidden width of the scoring MLP.
    pub head_width: usize,
    /// Lets a tag find its box from the first step: only tags carry an object's vector, a word's
    /// attention on the objects also uses the query that it attended to, and starts as a dot product.
    pub tag_grounding: bool,
    /// Dropout on the LSTMs' inputs, with one mask per sentence, and in the MLP.
    pub dropout: f64,
    /// Dropout on the objects' features.
    pub object_dropout: f64,
}

impl Default for R2cConfig {
    fn default() -> Self {
        Self {
            width: 512,
            word_width: 256,
            class_width: 128,
            layers: 2,
            head_width: 1024,
            tag_grounding: false,
            dropout: 0.3,
            object_dropout: 0.1,
        }
    }
}

impl super::BuiltIn for R2cConfig {
    fn needs(&self) -> Needs {
        Needs::default()
    }
}

impl R2cConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_even_size("width", self.width)?;
        require_size("word_width", self.word_width)?;
        require_size("class_width", self.class_width)?;
        require_size("layers", self.layers)?;
        require_size("head_width", self.head_width)?;
        require_dropout("dropout", self.dropout)?;
        require_dropout("object_dropout", self.object_dropout)
    }

    /// Builds the model with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<R2c<B>> {
        self.validate()?;
        let &Self { width, word_width, class_width, head_width, .. } = self;
        let learnt_words = || EmbeddingConfig::new(shape.token_ids, word_width).init(device);
        let lstm = |inputs| BiLstm::orthogonal(inputs, width / 2, device);
        let bilinear = || Linear { bias: None, ..xavier(width, width, device) };
        Ok(R2c {
            class_embeddings: EmbeddingConfig::new(CLASSES, class_width).init(device),
            object_dropout: DropoutConfig::new(self.object_dropout).init(),
            object_projection: LinearConfig::new(shape.object_width + class_width, width)
                .init(device),
            word_embeddings: shape.word_width.is_none().then(learnt_words),
            dropout: DropoutConfig::new(self.dropout).init(),
            span_encoder: lstm(shape.word_width.unwrap_or(word_width) + width),
            span_attention: bilinear(),
            object_attention: if self.tag_grounding {
                identity(width, OWN_AFFINITY / width as f64, device)
            } else {
                bilinear()
            },
            object_norm: self.tag_grounding.then(|| LayerNorm::new(width, 1e-5, device)),
            reasoning_encoder: (0..self.layers)
                .map(|layer| lstm(if layer == 0 { 3 * width } else { width }))
                .collect(),
            hidden: xavier(3 * width, head_width, device),
            output: xavier(head_width, 1, device),
        })
    }
}

/// Each word of a response attends to the query and to the objects. The map is the mean over
/// those words of their attention on the objects.
#[derive(Module, Debug)]
pub struct R2c<B: Backend> {
    class_embeddings: Embedding<B>,
    object_dropout: Dropout,
    object_projection: Linear<B>,
    word_embeddings: Option<Embedding<B>>,
    dropout: Dropout,
    span_encoder: BiLstm<B>,
    span_attention: Linear<B>,
    object_attention: Linear<B>,
    /// Only with tag grounding.
    object_norm: Option<LayerNorm<B>>,
    reasoning_encoder: Vec<BiLstm<B>>,
    hidden: Linear<B>,
    output: Linear<B>,
}

impl<B: Backend> R2c<B> {
    fn objects(&self, input: &TaskInput<B>) -> ObjectRows<B> {
        let objects = &input.objects;
        ObjectRows::new(input, |features| {
            let classes = objects.counts.iter().enumerate().flat_map(|(question, &count)| {
                (0..count).map(move |object| objects.class(question, object).unwrap_or(0))
            });
            let classes = classes.chain(std::iter::repeat(0)).take(features.dims()[0]);
            let classes = select_rows(self.class_embeddings.weight.val(), classes);
            let joined = dropout(&self.object_dropout, Tensor::cat(vec![features, classes], 1));
            let vectors = relu(linear(&self.object_projection, joined));
            if let Some(norm) = &self.object_norm { norm.forward(vectors) } else { vectors }
        })
    }
}

impl<B: Backend> Backbone<B> for R2c<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let ([batch, choices], objects) = (input.dims(), self.objects(input));
        let grounding = Grounding {
            word_embeddings: self.word_embeddings.as_ref(),
            dropout: &self.dropout,
            lstm: &self.span_encoder,
            only_tags: self.object_norm.is_some(),
            matcher: None,
        };
        let read = grounding.read(input, &objects);
        let spans = read.sentences.spans();
        let [query, response] =
            spans.each_ref().map(|spans| Spans::new(read.states.clone(), spans, input.padding));
        let [candidates, longest, width] = response.states.dims();
        let words = response.pack(response.states.clone());

        let projected = response.pad(linear(&self.span_attention, words.clone()));
        let on_query = exact_product(projected, query.states.clone().transpose());
        let on_query = masked_softmax(on_query, query.mask.unsqueeze_dim(1));
        let attended_query = exact_product(on_query.clone(), query.states);
        let mut object_queries = response.states.clone();
        if grounding.only_tags {
            let tags = Spans::new(read.objects(), &spans[0], input.padding).states;
            object_queries =
                object_queries + attended_query.clone() + exact_product(on_query, tags);
        }
        let attended_query = response.pack(attended_query);

        let keys = objects.pad(linear(&self.object_attention, objects.vectors.clone()));
        let on_objects = masked_softmax(
            exact_product(
                object_queries.reshape([batch, choices * longest, width]),
                keys.transpose(),
            ),
            objects.mask.clone().unsqueeze_dim(1),
        );
        let attended_objects =
            exact_product(on_objects.clone(), objects.pad(objects.vectors.clone()));
        let attended_objects =
            response.pack(attended_objects.reshape([candidates, longest, width]));

        let context = Tensor::cat(vec![words.clone(), attended_objects, attended_query.clone()], 1);
        let context =
            dropout_by_sentence(&self.dropout, context, &response.owners(), input.padding);
        let reasoned = self.reasoning_encoder.iter().fold(context, |states, lstm| {
            lstm.forward(|layer| linear(layer, states.clone()), &response.lengths)
        });
        let pooled =
            max_over_rows(response.pad(Tensor::cat(vec![reasoned, words, attended_query], 1)));
        let hidden = relu(linear(&self.hidden, dropout(&self.dropout, pooled.squeeze_dim(1))));
        let scores = exact_linear(&self.output, dropout(&self.dropout, hidden));

        let count = objects.mask.dims()[1];
        let maps = response.mean(on_objects.reshape([candidates, longest, count]));
        Prediction::new(scores.reshape([batch, choices]))
            .with_maps(maps.reshape([batch, choices, 1, count]))
    }
}
