//! A single-stream transformer in the style of UNITER (Chen et al., 2020).

mod pretrained;
mod regions;
mod sequences;

use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::error::{require, require_dropout, require_size};
use crate::layers::{
    BertConfig, LayerNorm, Packing, TextEmbeddings, TransformerLayer, dropout, indices, linear,
};
use crate::{Backbone, Prediction, Result, masked_softmax};
use regions::RegionEmbeddings;
use sequences::{REGION_TYPE, Sequences, TYPES};

/// The most text tokens in a sequence.
pub const MAX_POSITIONS: usize = 512;

/// Which of `[CLS]`'s attention maps a [`Uniter`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Maps {
    /// One: the mean over the last layer's heads.
    Last,
    /// One for each layer and head.
    All,
}

/// The settings of a [`Uniter`]. The default is UNITER-base.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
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
            maps: Maps::Last,
        }
    }
}

impl UniterConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_size("width", self.width)?;
        require_size("layers", self.layers)?;
        require_size("heads", self.heads)?;
        require(
            self.width.is_multiple_of(self.heads),
            "heads",
            format!("must divide the width, {}", self.width),
        )?;
        require_size("inner_width", self.inner_width)?;
        require(self.init_std > 0.0 && self.init_std.is_finite(), "init_std", "must be above 0")?;
        require_dropout("dropout", self.dropout)
    }

    fn as_bert(&self, shape: &InputShape) -> BertConfig {
        BertConfig {
            hidden_size: self.width,
            intermediate_size: self.inner_width,
            num_hidden_layers: self.layers,
            num_attention_heads: self.heads,
            vocab_size: shape.token_ids,
            max_position_embeddings: MAX_POSITIONS,
            type_vocab_size: TYPES,
            layer_norm_eps: 1e-12,
            initializer_range: self.init_std,
            dropout: self.dropout,
        }
    }

    /// Builds the model with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Uniter<B>> {
        self.validate()?;
        let (bert, width) = (self.as_bert(shape), self.width);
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
    all_maps: bool,
    class_id: u32,
    separator_id: u32,
}

impl<B: Backend> Uniter<B> {
    /// Returns the packed sequences, `[tokens, width]`.
    fn embed(&self, input: &TaskInput<B>, sequences: &Sequences) -> Tensor<B, 2> {
        let device = input.device();
        let region_type =
            self.embeddings.token_type_embeddings.weight.val().narrow(0, REGION_TYPE, 1);
        let regions = self.img_embeddings.forward(&input.objects, region_type);
        let words = self.embeddings.forward(&sequences.text);
        let mut text = words.clone();
        if self.tag_grounding {
            let nothing = Tensor::zeros([1, text.dims()[1]], &device);
            let grounds = sequences.tagged_regions.iter().map(|row| row.map_or(0, |row| row + 1));
            text = text
                + Tensor::cat(vec![nothing, regions.clone()], 0)
                    .select(0, indices(grounds, &device));
        }
        let order = indices(sequences.order.iter().copied(), &device);
        let mut packed = Tensor::cat(vec![regions, text], 0).select(0, order);
        if self.mark_regions && !sequences.marks.is_empty() {
            let tags = words.select(0, indices(sequences.marks.iter().map(|mark| mark.0), &device));
            let places = indices(sequences.marks.iter().map(|mark| mark.1), &device);
            packed = packed.select_assign(0, places, tags, IndexingUpdateOp::Add);
        }
        dropout(&self.dropout, packed)
    }
}

impl<B: Backend> Backbone<B> for Uniter<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let ([batch, choices], objects) = (input.dims(), input.objects.mask.dims()[1]);
        let sequences = Sequences::new(input, self.class_id, self.separator_id);
        let packing = Packing::new(
            &sequences.lengths,
            1 + objects,
            self.heads,
            input.padding,
            &input.device(),
        );

        let mut states = self.embed(input, &sequences);
        let (last, earlier) = self.layers.split_last().expect("the settings require a layer");
        let mut scores = Vec::new();
        for layer in earlier {
            scores.extend(self.all_maps.then(|| layer.first_scores(states.clone(), &packing)));
            states = layer.forward(states, &packing);
        }
        // Nothing reads the last layer's other tokens.
        let (states, last_scores) = last.forward_first(states, &packing);
        scores.push(last_scores);
        let on_regions = scores.into_iter().map(|scores| {
            scores.narrow(2, 1, objects).reshape([batch, choices, self.heads, objects])
        });
        let mask = input.objects.mask.clone().reshape([batch, 1, 1, objects]);
        let maps = masked_softmax(Tensor::cat(on_regions.collect(), 2), mask);

        let pooled = linear(&self.pooler, states).tanh();
        let hidden = self.head_norm.forward(relu(linear(&self.head_hidden, pooled)));
        let logits = self.head_output.forward(hidden);
        Prediction::new(logits.narrow(1, 1, 1).reshape([batch, choices]))
            .with_maps(if self.all_maps { maps } else { maps.mean_dim(2) })
    }
}
