//! GIST on a frozen SigLIP. Untrained, it is SigLIP's own zero-shot score.
//!
//! Zhai et al., 2023, [Sigmoid Loss for Language Image Pre-Training](https://arxiv.org/abs/2303.15343).
//!
//! ```text
//! c = softmax_k(50 cos(r, o_k) + u · cues_k + learnt match)
//! score = 50 cos(r, image) + w · cues + MLP([r; r ⊙ query; r ⊙ Σ_k c_k o_k])
//! ```
//!
//! `u`, `w` and the last layers of the match and of the MLP start at 0.

mod cues;

use burn::module::Param;
use burn::nn::{Dropout, DropoutConfig, Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use vcr_data::batch::{InputShape, TaskInput};

use crate::error::{require, require_dropout, require_size};
use crate::layers::{dropout, exact_linear, exact_product, linear, unrounded_product};
use crate::{Backbone, Needs, Prediction, Result, masked_softmax};
use cues::{OBJECT_CUES, TEXT_CUES};

/// From a cosine between a text and an image to a logit.
const SHARPNESS: f64 = 50.0;
/// The same between two texts, whose cosines vary far more.
const TEXT_SHARPNESS: f64 = 10.0;
/// The question, the given answer and the response.
const SENTENCES: usize = 3;
const VECTOR_CUES: usize = 7;

/// The settings of a [`Siglip`] head.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SiglipConfig {
    /// The width that SigLIP's vectors are projected to.
    pub width: usize,
    /// Dropout on SigLIP's vectors before they are projected.
    pub dropout: f64,
    /// Multiplies the cues, so that their few weights learn faster than the network's many.
    pub cue_gain: f64,
}

impl Default for SiglipConfig {
    fn default() -> Self {
        Self { width: 256, dropout: 0.3, cue_gain: 100.0 }
    }
}

impl super::BuiltIn for SiglipConfig {
    fn needs(&self) -> Needs {
        Needs {
            reads_text: true,
            reads_word_features: false,
            reads_sentences: true,
            is_zero_shot: true,
            ..Needs::default()
        }
    }
}

impl SiglipConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_size("width", self.width)?;
        require(
            self.cue_gain.is_finite() && self.cue_gain >= 0.0,
            "cue_gain",
            "must be 0 or more",
        )?;
        require_dropout("dropout", self.dropout)
    }

    /// Builds the head, whose scores are the zero-shot ones whatever its random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Siglip<B>> {
        self.validate()?;
        require(shape.sentence_width.is_some(), "kind", "needs `text.input` to be \"sentences\"")?;
        let (vectors, width) = (shape.sentence_width.unwrap_or_default(), self.width);
        let random = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        let zeros = |inputs, outputs| {
            LinearConfig::new(inputs, outputs)
                .with_bias(false)
                .with_initializer(Initializer::Zeros)
                .init(device)
        };
        Ok(Siglip {
            // Without a bias, a model that sees no image starts with equal scores.
            adapter: (shape.object_width != vectors).then(|| {
                LinearConfig::new(shape.object_width, vectors).with_bias(false).init(device)
            }),
            typical_image: Param::from_tensor(Tensor::zeros([1, shape.object_width], device))
                .set_require_grad(false),
            dropout: DropoutConfig::new(self.dropout).init(),
            response: random(vectors, width),
            query: random(2 * vectors, width),
            object: random(vectors, width),
            matcher: zeros(2 * width, width),
            object_cues: zeros(SENTENCES + OBJECT_CUES, 1),
            hidden: random(3 * width, width),
            output: zeros(width, 1),
            cues: zeros(VECTOR_CUES + TEXT_CUES, 1),
            cue_gain: self.cue_gain,
        })
    }
}

/// Scores a response by its cosine with the image. What it learns is added to that: attention over
/// the objects, a few cues from the query and the tags, and a network over all the vectors.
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
    cue_gain: f64,
}

impl<B: Backend> Siglip<B> {
    fn in_text_space(&self, features: Tensor<B, 2>) -> Tensor<B, 2> {
        match &self.adapter {
            Some(adapter) => unit(linear(adapter, features)),
            None => unit(features),
        }
    }
}

impl<B: Backend> Backbone<B> for Siglip<B> {
    fn calibrate(self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
        let images = inputs.map(|input| input.objects.features.narrow(1, 0, 1).flatten(0, 1));
        let typical_image = self.typical_image.map(|old| {
            images.fold(old.zeros_like(), |sum, images| sum + unit(images).sum_dim(0)).detach()
        });
        Self { typical_image, ..self }
    }

    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let ([batch, choices], count, device) =
            (input.dims(), input.objects.mask.dims()[1], input.device());
        let candidates = batch * choices;
        let sentences =
            unit(input.sentences.clone().expect("this backbone asks for sentences").flatten(0, 1));
        let objects = self.in_text_space(input.objects.features.clone().flatten(0, 1));
        let vectors = sentences.dims()[1];

        // `[candidates, sentences, objects]`, of which the response's come last.
        let by_question = |rows: Tensor<B, 2>| rows.reshape([batch as i32, -1, vectors as i32]);
        let cosines = unrounded_product(
            by_question(sentences.clone()),
            by_question(objects.clone()).transpose(),
        );
        let cosines = cosines.reshape([candidates, SENTENCES, count]) * SHARPNESS;
        let of_response = cosines.clone().narrow(1, 2, 1).reshape([batch, choices, count]);

        let sentences = sentences.reshape([candidates, SENTENCES * vectors]);
        let sentence = |index| sentences.clone().narrow(1, index * vectors, vectors);
        let project =
            |layer, rows| linear(layer, dropout(&self.dropout, rows * (vectors as f64).sqrt()));
        let response = project(&self.response, sentence(2));
        let query = project(&self.query, sentences.clone().narrow(1, 0, 2 * vectors));
        let width = query.dims()[1];
        let keys = project(&self.object, objects).reshape([batch, count, width]);

        let tags = input.candidates.iter().flat_map(|candidate| cues::of_objects(candidate, count));
        let tags = Tensor::from_data(
            TensorData::new(tags.collect(), [candidates, count, OBJECT_CUES]),
            &device,
        );
        let of_objects = Tensor::cat(vec![cosines.swap_dims(1, 2), tags.clone()], 2).flatten(0, 1)
            * self.cue_gain;
        let sought = linear(&self.matcher, Tensor::cat(vec![response.clone(), query.clone()], 1));
        let logits = of_response.clone()
            + exact_linear(&self.object_cues, of_objects).reshape([batch, choices, count])
            + exact_product(sought.reshape([batch, choices, width]), keys.clone().transpose())
                / (width as f64).sqrt();
        let maps = masked_softmax(logits, input.objects.mask.clone().unsqueeze_dim(1));

        let whole = of_response.clone().narrow(2, 0, 1).reshape([candidates, 1]);
        let attended = (maps.clone() * of_response.clone()).sum_dim(2).reshape([candidates, 1]);
        let real = input.objects.mask.clone().float().unsqueeze_dim(1);
        let mean =
            ((of_response * real.clone()).sum_dim(2) / real.sum_dim(2)).reshape([candidates, 1]);
        let anywhere =
            (sentence(2) * self.in_text_space(self.typical_image.val())).sum_dim(1) * SHARPNESS;
        let like = |index| (sentence(2) * sentence(index)).sum_dim(1) * TEXT_SHARPNESS;
        let of_text = input.candidates.iter().flat_map(cues::of_text).collect();
        let of_text = Tensor::from_data(TensorData::new(of_text, [candidates, TEXT_CUES]), &device);
        let cues = Tensor::cat(
            vec![
                whole.clone(),
                anywhere,
                attended - whole.clone(),
                mean - whole.clone(),
                like(0),
                like(1),
                cues::size_of_new_tags(tags, input.objects.boxes.clone()),
                of_text,
            ],
            1,
        );

        let seen = exact_product(maps.clone(), keys).reshape([candidates, width]);
        let joined =
            Tensor::cat(vec![response.clone(), response.clone() * query, response * seen], 1);
        let scores = whole
            + exact_linear(&self.cues, cues * self.cue_gain)
            + exact_linear(&self.output, relu(linear(&self.hidden, joined)));
        Prediction::new(scores.reshape([batch, choices])).with_maps(maps.unsqueeze_dim(2))
    }
}

/// Each row at length 1, unless it is all zeros.
fn unit<B: Backend>(rows: Tensor<B, 2>) -> Tensor<B, 2> {
    rows.clone() / (rows.square().sum_dim(1) + 1e-12).sqrt()
}
