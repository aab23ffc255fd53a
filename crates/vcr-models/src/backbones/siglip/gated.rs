//! The head whose map is each object's share of the score.
//!
//! ```text
//! e_k   = Σ_s g_s(r) · cos(s, o_k) + u · tags_k + learnt match        s: question, given answer, response
//! c     = softmax_k(e_k)
//! score = ½ log Σ_k exp(e_k) + Σ_s h_s(r) · cos(s, image) + w · cues + MLP([r; r ⊙ query]) + support
//! ```
//!
//! The gates `g` and `h` let "Yes" gain from a question that fits the picture, and "No" lose.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::{Embedded, SENTENCES, Siglip, cues, unit};
use crate::layers::exact_linear;

/// Each sentence's cosine with the image, the response's with the typical image and with the query's
/// two sentences, and the two of its text.
pub const CUES: usize = SENTENCES + 5;
/// Of a rationale's support for the given answer. Training shows only right answers, so it cannot learn
/// that another answer needs another reason.
const SUPPORT_WEIGHT: f64 = 9.0;

/// What this head has beyond the ungated one.
#[derive(Module, Debug)]
pub struct Gates<B: Backend> {
    /// From a response to the weight of each sentence's cosines with an object, and then with the whole image.
    pub linear: Linear<B>,
    /// The mean training question and answer; zeros before training.
    pub typical_sentence: Param<Tensor<B, 2>>,
}

impl<B: Backend> Gates<B> {
    /// `[candidates, 1]`: the cosine between the response and the given answer, in what sets them apart
    /// from the typical sentence and from the question. It is 0 before training.
    fn support(&self, [question, answer, response]: [Tensor<B, 2>; SENTENCES]) -> Tensor<B, 2> {
        let typical = self.typical_sentence.val();
        let is_trained = unit(typical.clone()).square().sum_dim(1);
        let question = unit(question - typical.clone());
        let [answer, response] = [answer, response].map(|own| {
            let own = unit(own - typical.clone());
            unit(own.clone() - (own * question.clone()).sum_dim(1) * question.clone())
        });
        (answer * response).sum_dim(1) * is_trained
    }
}

impl<B: Backend> Siglip<B> {
    /// The scores, `[candidates, 1]`, and the maps, `[batch, choices, objects]`.
    pub(super) fn score_gated(
        &self,
        gates: &Gates<B>,
        embedded: Embedded<B>,
        input: &TaskInput<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 3>) {
        let Embedded { cosines, anywhere, response, query, .. } = &embedded;
        let of_response = |all: Tensor<B, 2>| all.narrow(1, 2, 1);
        // Some sentences resemble any picture, which says nothing about this one.
        let cosines = cosines.clone() - anywhere.clone();
        let has_answer = input.candidates.iter().any(|own| !own.given_answer.is_empty());
        let support =
            has_answer.then(|| gates.support(embedded.sentences.clone()) * SUPPORT_WEIGHT);
        let gates = exact_linear(&gates.linear, response.clone());
        let [of_objects, of_image] =
            [0, SENTENCES].map(|at| gates.clone().narrow(1, at, SENTENCES));

        let fits = self.fits(&embedded, cosines.clone());
        let shape = fits.shape();
        let gated =
            (cosines.clone() * of_objects.unsqueeze_dim(2)).sum_dim(1).reshape(shape.clone());
        let is_padding = input.objects.mask.clone().bool_not().unsqueeze_dim::<3>(1).expand(shape);
        let logits = (fits + gated).mask_fill(is_padding, f32::NEG_INFINITY);
        let largest = logits.clone().detach().max_dim(2);
        let weights = (logits - largest.clone()).exp();
        let total = weights.clone().sum_dim(2);
        let seen = (total.clone().log() + largest).flatten(0, 1);

        let whole = cosines.narrow(2, 0, 1).flatten::<2>(1, 2);
        let anywhere = of_response(anywhere.clone().flatten(1, 2));
        let of_text = input.candidates.iter().flat_map(cues::of_novelty).collect();
        let of_text = TensorData::new(of_text, [input.candidates.len(), 2]);
        let of_text = Tensor::from_data(of_text, &input.device());
        let correction = self.correction(
            vec![whole.clone(), anywhere.clone(), embedded.likeness(), of_text],
            vec![response.clone(), response.clone() * query.clone()],
        );
        let scores = (seen + of_response(whole.clone()) + anywhere) / 2.0
            + (whole * of_image).sum_dim(1)
            + correction;
        (support.into_iter().fold(scores, Tensor::add), weights / total)
    }
}
