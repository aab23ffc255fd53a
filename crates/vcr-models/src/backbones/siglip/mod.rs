//! GIST on a frozen SigLIP. Untrained, it scores a response by its cosines with the picture.
//!
//! Zhai et al., 2023, [Sigmoid Loss for Language Image Pre-Training](https://arxiv.org/abs/2303.15343).

mod config;
mod cues;
mod gated;
mod ungated;

use burn::module::Param;
use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::TaskInput;

use crate::layers::{dropout, exact_linear, exact_product, linear, select_rows, unrounded_product};
use crate::{Backbone, Prediction};
pub use config::SiglipConfig;
use cues::OBJECT_CUES;
use gated::Gates;

/// From a cosine between a text and an image to a logit.
const SHARPNESS: f64 = 50.0;
/// The same between two texts, whose cosines vary far more.
const TEXT_SHARPNESS: f64 = 10.0;
/// The question, the given answer and the response.
const SENTENCES: usize = 3;

/// Scores a response by its cosines with the picture. What it learns is added to that: attention over
/// the objects, a few cues from the query and the tags, and a network over the sentences.
#[derive(Module, Debug)]
pub struct Siglip<B: Backend> {
    /// Only for the features of another encoder, whose width is not the text's.
    adapter: Option<Linear<B>>,
    /// The sum of the training images. A response that resembles it resembles any picture.
    typical_image: Param<Tensor<B, 2>>,
    dropout: Dropout,
    response: Linear<B>,
    query: Linear<B>,
    object: Linear<B>,
    matcher: Linear<B>,
    object_cues: Linear<B>,
    hidden: Linear<B>,
    output: Linear<B>,
    cues: Linear<B>,
    gates: Option<Gates<B>>,
    cue_gain: f64,
}

/// One task's sentences and objects, as both kinds of head see them.
struct Embedded<B: Backend> {
    /// Each `[candidates, vector width]`, at length 1.
    sentences: [Tensor<B, 2>; SENTENCES],
    /// `[candidates, sentences, objects]`, times the sharpness.
    cosines: Tensor<B, 3>,
    /// `[candidates, sentences, 1]`: the same with the typical image.
    anywhere: Tensor<B, 3>,
    /// `[candidates, width]`
    response: Tensor<B, 2>,
    /// `[candidates, width]`
    query: Tensor<B, 2>,
    /// `[batch, objects, width]`
    keys: Tensor<B, 3>,
    /// `[candidates, objects, cues]`
    tags: Tensor<B, 3>,
}

impl<B: Backend> Embedded<B> {
    /// `[candidates, 2]`: the response's cosines with the question and the given answer.
    fn likeness(&self) -> Tensor<B, 2> {
        let [question, answer, response] = self.sentences.clone();
        let cosines = [question, answer].map(|own| (own * response.clone()).sum_dim(1));
        Tensor::cat(cosines.into(), 1) * TEXT_SHARPNESS
    }
}

impl<B: Backend> Siglip<B> {
    fn in_text_space(&self, features: Tensor<B, 2>) -> Tensor<B, 2> {
        match &self.adapter {
            Some(adapter) => unit(linear(adapter, features)),
            None => unit(features),
        }
    }

    fn embed(&self, input: &TaskInput<B>) -> Embedded<B> {
        let ([batch, count], candidates) = (input.objects.mask.dims(), input.candidates.len());
        let sentences =
            unit(input.sentences.clone().expect("this backbone asks for sentences").flatten(0, 1));
        let objects = self.in_text_space(input.objects.features.clone().flatten(0, 1));
        let vectors = sentences.dims()[1];
        let by_question = |rows: Tensor<B, 2>| rows.reshape([batch as i32, -1, vectors as i32]);
        let cosines = unrounded_product(
            by_question(sentences.clone()),
            by_question(objects.clone()).transpose(),
        );
        let anywhere =
            (sentences.clone() * self.in_text_space(self.typical_image.val())).sum_dim(1);

        // Copies, since the CPU is slow on views with gaps.
        let sentences = [0, 1, 2].map(|at| {
            select_rows(sentences.clone(), (0..candidates).map(|own| SENTENCES * own + at))
        });
        let project =
            |layer, rows| linear(layer, dropout(&self.dropout, rows * (vectors as f64).sqrt()));
        let tags = input.candidates.iter().flat_map(|candidate| cues::of_objects(candidate, count));
        let tags = TensorData::new(tags.collect(), [candidates, count, OBJECT_CUES]);
        Embedded {
            cosines: cosines.reshape([candidates, SENTENCES, count]) * SHARPNESS,
            anywhere: anywhere.reshape([candidates, SENTENCES, 1]) * SHARPNESS,
            response: project(&self.response, sentences[2].clone()),
            query: project(&self.query, Tensor::cat(sentences[..2].into(), 1)),
            keys: project(&self.object, objects).reshape([batch as i32, count as i32, -1]),
            tags: Tensor::from_data(tags, &input.device()),
            sentences,
        }
    }

    /// `[batch, choices, objects]`: how well each object fits each candidate, by these `cosines`,
    /// the tags and a learnt match.
    fn fits(&self, embedded: &Embedded<B>, cosines: Tensor<B, 3>) -> Tensor<B, 3> {
        let Embedded { response, query, keys, tags, .. } = embedded;
        let [batch, count, width] = keys.dims();
        let shape = [batch, response.dims()[0] / batch, count];
        let cues = Tensor::cat(vec![cosines.clone().swap_dims(1, 2), tags.clone()], 2);
        let sought = linear(&self.matcher, Tensor::cat(vec![response.clone(), query.clone()], 1));
        cosines.narrow(1, 2, 1).reshape(shape)
            + exact_linear(&self.object_cues, cues.flatten(0, 1) * self.cue_gain).reshape(shape)
            + exact_product(sought.reshape([batch, shape[1], width]), keys.clone().transpose())
                / (width as f64).sqrt()
    }

    /// `[candidates, 1]`: what the `cues` and the network over the `vectors` add to a score.
    fn correction(&self, cues: Vec<Tensor<B, 2>>, vectors: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        exact_linear(&self.cues, Tensor::cat(cues, 1) * self.cue_gain)
            + exact_linear(&self.output, relu(linear(&self.hidden, Tensor::cat(vectors, 1))))
    }
}

impl<B: Backend> Backbone<B> for Siglip<B> {
    fn calibrate(mut self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
        let (mut images, mut sentences, mut count) = (Vec::new(), Vec::new(), 0);
        for input in inputs {
            images.push(unit(input.objects.features.narrow(1, 0, 1).flatten(0, 1)).sum_dim(0));
            // Q→A has no given answer, whose vector is zeros.
            sentences.extend(input.sentences.map(|own| unit(own.flatten(0, 1)).sum_dim(0)));
            count += (SENTENCES - 1) * input.candidates.len();
        }
        let sum = |old: Tensor<B, 2>, parts: Vec<_>| {
            parts.into_iter().fold(old.zeros_like(), Tensor::add).detach()
        };
        self.typical_image = self.typical_image.map(|old| sum(old, images));
        self.gates = self.gates.map(|gates| Gates {
            typical_sentence: gates
                .typical_sentence
                .map(|old| sum(old, sentences) / count.max(1) as f64),
            ..gates
        });
        self
    }

    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let embedded = self.embed(input);
        let (scores, maps) = match &self.gates {
            Some(gates) => self.score_gated(gates, embedded, input),
            None => self.score_ungated(embedded, input),
        };
        Prediction::new(scores.reshape(input.dims())).with_maps(maps.unsqueeze_dim(2))
    }
}

/// Each row at length 1, unless it is all zeros.
fn unit<B: Backend>(rows: Tensor<B, 2>) -> Tensor<B, 2> {
    rows.clone() / (rows.square().sum_dim(1) + 1e-12).sqrt()
}
