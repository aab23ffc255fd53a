//! VL-BERT, on frozen region features.
//!
//! Su et al., 2020, [VL-BERT](https://arxiv.org/abs/1908.08530).

mod checkpoint;
mod config;
mod geometry;
mod sequences;

use burn::nn::{Dropout, Embedding, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_softmax, relu};
use vcr_data::batch::{CLASSES, InputShape, TaskInput};

use crate::layers::{
    Encoder, LayerNorm, ObjectRows, TextEmbeddings, TransformerLayer, dropout, exact_linear,
    linear, linear_gelu, select_rows, sum_rows, xavier,
};
pub use crate::layers::{Loss, Maps};
use crate::{Backbone, Prediction, Result};
pub use config::VlBertConfig;
use sequences::{Sequences, Token};

impl VlBertConfig {
    /// Builds the model with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<VlBert<B>> {
        self.validate()?;
        let (bert, width) = (self.as_bert(shape.token_ids), self.width);
        let region_width = geometry::PER_FREQUENCY * self.frequencies + shape.object_width;
        let visual_norm = |gain| bert.layer_norm(width, device).with_gain(gain);
        Ok(VlBert {
            obj_downsample: LinearConfig::new(region_width, width).init(device),
            embeddings: TextEmbeddings::new(&bert, device),
            object_embedding: bert.embedding(1, device),
            end_embedding: bert.embedding(1, device),
            visual_ln_text: visual_norm(self.text_gain),
            visual_ln_object: visual_norm(self.object_gain),
            dropout: bert.dropout(),
            layers: (0..self.layers).map(|_| TransformerLayer::new(&bert, device)).collect(),
            pooler: bert.linear(width, width, device),
            output: xavier(width, 1, device),
            class_head: (self.class_loss > 0.0)
                .then(|| [width, CLASSES].map(|outputs| bert.linear(width, outputs, device))),
            heads: self.heads,
            frequencies: self.frequencies,
            mark_regions: self.mark_regions,
            two_class: self.loss == Loss::TwoClass,
            class_loss: self.class_loss,
            all_maps: self.maps == Maps::All,
            class_id: shape.class_id,
            separator_id: shape.separator_id,
        })
    }
}

/// Reads a candidate's text and the image's boxes as one sequence, in which every word also
/// carries its box. Its map is the attention of `[CLS]`, softmaxed over the boxes alone.
#[derive(Module, Debug)]
pub struct VlBert<B: Backend> {
    obj_downsample: Linear<B>,
    embeddings: TextEmbeddings<B>,
    object_embedding: Embedding<B>,
    end_embedding: Embedding<B>,
    visual_ln_text: LayerNorm<B>,
    visual_ln_object: LayerNorm<B>,
    dropout: Dropout,
    layers: Vec<TransformerLayer<B>>,
    pooler: Linear<B>,
    output: Linear<B>,
    class_head: Option<[Linear<B>; 2]>,
    heads: usize,
    frequencies: usize,
    mark_regions: bool,
    two_class: bool,
    class_loss: f64,
    all_maps: bool,
    class_id: u32,
    separator_id: u32,
}

impl<B: Backend> VlBert<B> {
    /// A visual vector for each real object.
    fn regions(&self, input: &TaskInput<B>) -> Tensor<B, 2> {
        let corners = ObjectRows::pack(input, input.objects.boxes.clone());
        let features = ObjectRows::pack(input, input.objects.features.clone());
        let joined = Tensor::cat(vec![geometry::sinusoids(corners, self.frequencies), features], 1);
        relu(linear(&self.obj_downsample, dropout(&self.dropout, joined)))
    }

    /// Returns the packed sequences, `[tokens, width]`.
    fn embed(&self, regions: Tensor<B, 2>, sequences: &Sequences) -> Tensor<B, 2> {
        let (device, embeddings) = (regions.device(), &self.embeddings);
        let look_up = |table: Tensor<B, 2>, row: fn(&Token) -> usize| {
            select_rows(table, sequences.tokens.iter().map(row))
        };
        let words =
            select_rows(embeddings.word_embeddings.weight.val(), sequences.ids.iter().copied());
        let linguistic = vec![
            self.object_embedding.weight.val(),
            self.end_embedding.weight.val(),
            words.clone(),
        ];
        let visual = vec![
            Tensor::zeros([1, regions.dims()[1]], &device),
            self.visual_ln_text.forward(regions.clone()),
            self.visual_ln_object.forward(regions),
        ];
        let mut sums = look_up(Tensor::cat(linguistic, 0), |token| token.linguistic)
            + look_up(Tensor::cat(visual, 0), |token| token.visual)
            + look_up(embeddings.position_embeddings.weight.val(), |token| token.position)
            + look_up(embeddings.token_type_embeddings.weight.val(), |token| token.token_type);
        if self.mark_regions {
            let marks = sequences.marks.iter().map(|&(word, place)| (place, word));
            sums = sums + sum_rows(words, sequences.tokens.len(), marks);
        }
        dropout(&self.dropout, embeddings.norm.forward(sums))
    }

    /// The cross-entropy of each box's class, as a mean over a candidate's boxes and then over
    /// the candidates.
    fn class_loss(&self, states: Tensor<B, 2>, sequences: &Sequences) -> Option<Tensor<B, 1>> {
        let ([hidden, output], labelled) = (self.class_head.as_ref()?, &sequences.labelled);
        let boxes = select_rows(states, labelled.iter().map(|found| found.0));
        let logs = log_softmax(linear(output, linear_gelu(hidden, boxes)), 1);
        let classes = labelled.iter().enumerate().map(|(row, found)| row * CLASSES + found.1);
        let logs = select_rows(logs.reshape([labelled.len() * CLASSES, 1]), classes).squeeze_dim(1);
        let shares: Vec<_> = labelled.iter().map(|found| found.2).collect();
        let shares = Tensor::<B, 1>::from_floats(&shares[..], &logs.device());
        Some((logs * shares).sum() * -self.class_loss)
    }
}

impl<B: Backend> Backbone<B> for VlBert<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let regions = self.regions(input);
        let sequences =
            Sequences::new(input, regions.dims()[0], [self.class_id, self.separator_id]);
        let is_training = B::ad_enabled(&input.device());
        let encoder = Encoder {
            layers: &self.layers,
            heads: self.heads,
            all_maps: self.all_maps,
            needs_every_token: is_training
                && self.class_head.is_some()
                && !sequences.labelled.is_empty(),
        };
        let encoded = encoder.forward(self.embed(regions, &sequences), &sequences.lengths, input);

        let pooled = dropout(&self.dropout, linear(&self.pooler, encoded.first).tanh());
        let scores = exact_linear(&self.output, pooled).reshape(input.dims());
        Prediction {
            log_odds: self.two_class.then(|| scores.clone()),
            auxiliary_loss: encoded
                .every_token
                .and_then(|states| self.class_loss(states, &sequences)),
            ..Prediction::new(scores).with_maps(encoded.maps)
        }
    }
}
