//! UNITER, a transformer over the text and the regions together. VILLA trains the same network.
//!
//! Chen et al., 2020, [UNITER](https://arxiv.org/abs/1909.11740), and Gan et al., 2020,
//! [Large-Scale Adversarial Training](https://arxiv.org/abs/2006.06195).

mod checkpoint;
mod regions;
mod sequences;

use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::layers::{
    BertConfig, Encoder, LayerNorm, TextEmbeddings, TransformerLayer, dropout, exact_linear,
    linear, select_rows, sum_rows,
};
pub use crate::layers::{Loss, MAX_POSITIONS, Maps};
use crate::{Backbone, Prediction, Result};
use regions::RegionEmbeddings;
use sequences::{REGION_TYPE, SPECIALS, Sequences, TYPES};

/// The settings of a [`Uniter`]. The default is UNITER-base.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UniterConfig {
    /// The width of a token's state.
    pub width: usize,
    /// Transformer layers.
    pub layers: usize,
    /// Attention heads, which must divide the width.
    pub heads: usize,
    /// The width inside each feed-forward block.
    pub inner_width: usize,
    /// Dropout on embeddings, attention weights and each block's output.
    pub dropout: f64,
    /// The standard deviation of the initial weights.
    pub init_std: f64,
    /// Adds a region's embedding to the tokens of each tag that points at it.
    pub tag_grounding: bool,
    /// The reverse: adds the embedding of each tag's tokens to its region. A model can then answer
    /// about a tag by looking at the region, and not only at the tag.
    pub mark_regions: bool,
    /// How the scores are trained.
    pub loss: Loss,
    /// Which attention maps to return.
    pub maps: Maps,
}

impl Default for UniterConfig {
    fn default() -> Self {
        Self {
            width: 768,
            layers: 12,
            heads: 12,
            inner_width: 3072,
            dropout: 0.1,
            init_std: 0.02,
            tag_grounding: true,
            mark_regions: false,
            loss: Loss::Softmax,
            maps: Maps::Last,
        }
    }
}

impl UniterConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        self.as_bert(0).validate()
    }

    fn as_bert(&self, token_ids: usize) -> BertConfig {
        let sizes = [self.width, self.layers, self.heads, self.inner_width];
        BertConfig::new(sizes, [token_ids, TYPES], self.init_std, self.dropout)
    }

    /// Builds the model with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Uniter<B>> {
        self.validate()?;
        let (bert, width) = (self.as_bert(shape.token_ids), self.width);
        Ok(Uniter {
            embeddings: TextEmbeddings::new(&bert, device),
            img_embeddings: RegionEmbeddings::new(&bert, shape.object_width, device),
            dropout: bert.dropout(),
            layers: (0..self.layers).map(|_| TransformerLayer::new(&bert, device)).collect(),
            pooler: bert.linear(width, width, device),
            head_hidden: bert.linear(width, 2 * width, device),
            head_norm: bert.layer_norm(2 * width, device),
            head_output: bert.linear(2 * width, 2, device),
            heads: self.heads,
            tag_grounding: self.tag_grounding,
            mark_regions: self.mark_regions,
            two_class: self.loss == Loss::TwoClass,
            all_maps: self.maps == Maps::All,
            class_id: shape.class_id,
            separator_id: shape.separator_id,
        })
    }
}

/// Reads a candidate's text and the image's regions as one sequence. Its map is the attention of
/// `[CLS]`, softmaxed over the regions alone.
#[derive(Module, Debug)]
pub struct Uniter<B: Backend> {
    embeddings: TextEmbeddings<B>,
    img_embeddings: RegionEmbeddings<B>,
    dropout: Dropout,
    layers: Vec<TransformerLayer<B>>,
    pooler: Linear<B>,
    head_hidden: Linear<B>,
    head_norm: LayerNorm<B>,
    /// UNITER's two classes, wrong and correct; the second is the score.
    head_output: Linear<B>,
    heads: usize,
    tag_grounding: bool,
    mark_regions: bool,
    two_class: bool,
    all_maps: bool,
    class_id: u32,
    separator_id: u32,
}

impl<B: Backend> Uniter<B> {
    /// Returns the packed sequences, `[tokens, width]`.
    fn embed(
        &self,
        input: &TaskInput<B>,
        sequences: &Sequences,
        shift: Option<Tensor<B, 2>>,
    ) -> Tensor<B, 2> {
        let [batch, objects] = input.objects.mask.dims();
        let types = self.embeddings.token_type_embeddings.weight.val();
        let region_type = select_rows(types, std::iter::repeat_n(REGION_TYPE, batch * objects));
        let regions = self.img_embeddings.forward(&input.objects, region_type);
        let words = self.embeddings.forward(&sequences.text, shift);
        let mut text = words.clone();
        if self.tag_grounding {
            let tags = sequences.tagged_regions.iter().enumerate();
            let tags = tags.filter_map(|(token, &region)| Some((token, region?)));
            text = text + sum_rows(regions.clone(), words.dims()[0], tags);
        }
        let mut packed =
            select_rows(Tensor::cat(vec![regions, text], 0), sequences.order.iter().copied());
        if self.mark_regions {
            let marks = sequences.marks.iter().map(|&(token, place)| (place, token));
            packed = packed + sum_rows(words, sequences.order.len(), marks);
        }
        dropout(&self.dropout, packed)
    }

    /// `word_shifts` is `[candidates, tokens, width]`.
    fn score(&self, input: &TaskInput<B>, word_shifts: Option<Tensor<B, 3>>) -> Prediction<B> {
        let sequences = Sequences::new(input, self.class_id, self.separator_id);
        let shift = word_shifts.map(|shifts| {
            let rows = sequences.padded_text(shifts.dims()[1]);
            select_rows(shifts.flatten(0, 1), rows)
        });
        let Self { layers, heads, all_maps, .. } = self;
        let encoder =
            Encoder { layers, heads: *heads, all_maps: *all_maps, needs_every_token: false };
        let encoded =
            encoder.forward(self.embed(input, &sequences, shift), &sequences.lengths, input);

        let pooled = linear(&self.pooler, encoded.first).tanh();
        let hidden = self.head_norm.forward(relu(linear(&self.head_hidden, pooled)));
        let logits = exact_linear(&self.head_output, hidden);
        let class = |class| logits.clone().narrow(1, class, 1).reshape(input.dims());
        Prediction {
            log_odds: self.two_class.then(|| class(1) - class(0)),
            ..Prediction::new(class(1)).with_maps(encoded.maps)
        }
    }
}

impl<B: Backend> Backbone<B> for Uniter<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        self.score(input, None)
    }

    /// Of the word embeddings and of the regions' features, as in VILLA.
    fn zero_shifts(&self, input: &TaskInput<B>) -> Vec<Tensor<B, 3>> {
        let tokens = input.candidates.iter().map(|candidate| candidate.tokens().count());
        let longest = input.padding.round(tokens.fold(0, usize::max) + SPECIALS);
        let (width, [_, objects, features]) =
            (self.pooler.weight.dims()[0], input.objects.features.dims());
        [[longest, width], [objects, features]]
            .map(|[places, width]| {
                Tensor::zeros([input.candidates.len(), places, width], &input.device())
            })
            .into()
    }

    fn forward_shifted(&self, input: &TaskInput<B>, shifts: &[Tensor<B, 3>]) -> Prediction<B> {
        // Each candidate has regions of its own now, so it is scored as a question of its own.
        let ([batch, choices], mut apart) = (input.dims(), input.clone());
        apart.objects = input.objects.repeated(choices);
        apart.objects.features = apart.objects.features + shifts[1].clone();
        let Prediction { scores, log_odds, .. } = self.score(&apart, Some(shifts[0].clone()));
        Prediction {
            log_odds: log_odds.map(|odds| odds.reshape([batch, choices])),
            ..Prediction::new(scores.reshape([batch, choices]))
        }
    }
}
