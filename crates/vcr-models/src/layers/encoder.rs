//! What the single-stream transformers share: the pass through their layers, and their maps.
//!
//! Attention knows no order, so a region's place in a sequence is free. Here the regions follow
//! `[CLS]` directly, which makes the attention on them one slice.

use std::ops::Range;

use burn::prelude::*;
use vcr_data::batch::{Objects, TaskInput};

use super::{Packing, TransformerLayer, masked_softmax, narrow, widen};

/// The most text tokens in a sequence.
pub const MAX_POSITIONS: usize = 512;

/// Which of `[CLS]`'s attention maps a transformer returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Maps {
    /// One: the mean over the last layer's heads.
    Last,
    /// One for each layer and head.
    All,
}

/// How a transformer's scores are trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// A softmax over the choices.
    Softmax,
    /// Each candidate is classed as right or wrong on its own.
    TwoClass,
}

/// The places of a question's object list that its sequences hold.
pub fn present<B: Backend>(objects: &Objects<B>, question: usize) -> Range<usize> {
    let first = usize::from(!objects.has_whole_image);
    first..objects.counts[question]
}

pub struct Encoder<'a, B: Backend> {
    pub layers: &'a [TransformerLayer<B>],
    pub heads: usize,
    pub all_maps: bool,
    /// Whether anything but `[CLS]` is read from the last layer.
    pub needs_every_token: bool,
}

pub struct Encoded<B: Backend> {
    /// `[sequences, width]`
    pub first: Tensor<B, 2>,
    /// `[tokens, width]`, if they were asked for.
    pub every_token: Option<Tensor<B, 2>>,
    /// `[batch, choices, maps, objects]`: `[CLS]`'s attention, softmaxed over the regions alone.
    pub maps: Tensor<B, 4>,
}

impl<B: Backend> Encoder<'_, B> {
    /// `states` holds a sequence of each of `lengths` for the candidates of `input`.
    pub fn forward(
        &self,
        states: Tensor<B, 2>,
        lengths: &[usize],
        input: &TaskInput<B>,
    ) -> Encoded<B> {
        let ([batch, choices], objects) = (input.dims(), input.objects.mask.dims()[1]);
        let packing = Packing::new(lengths, 1 + objects, self.heads, input.padding);
        let (last, earlier) = self.layers.split_last().expect("the settings require a layer");
        let (mut states, mut scores) = (narrow(states), Vec::new());
        for layer in earlier {
            scores.extend(self.all_maps.then(|| layer.first_scores(states.clone(), &packing)));
            states = layer.forward(states, &packing);
        }
        let (first, every_token) = if self.needs_every_token {
            scores.push(last.first_scores(states.clone(), &packing));
            let states = widen(last.forward(states, &packing));
            (packing.first(states.clone()), Some(states))
        } else {
            let (first, last_scores) = last.forward_first(states, &packing);
            scores.push(last_scores);
            (first, None)
        };
        // Without a whole image, `[CLS]` itself falls into that place, which is masked.
        let start = usize::from(input.objects.has_whole_image);
        let on_regions = scores.into_iter().map(|scores| {
            scores.narrow(2, start, objects).reshape([batch, choices, self.heads, objects])
        });
        let mask = input.objects.mask.clone().reshape([batch, 1, 1, objects]);
        let maps = masked_softmax(Tensor::cat(on_regions.collect(), 2), mask);
        Encoded { first, every_token, maps: if self.all_maps { maps } else { maps.mean_dim(2) } }
    }
}
