//! The head of stored runs of format 2, which compares only the response with the picture.
//!
//! ```text
//! c     = softmax_k(50 cos(r, o_k) + u · cues_k + learnt match)
//! score = 50 cos(r, image) + w · cues + MLP([r; r ⊙ query; r ⊙ Σ_k c_k o_k])
//! ```

use std::collections::HashSet;

use burn::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use super::cues::{pairs, tags};
use super::{Embedded, Siglip};
use crate::layers::exact_product;
use crate::masked_softmax;

const TEXT_CUES: usize = 8;
/// Six cosines, the size of what only the response tags, and those of its text.
pub const CUES: usize = 7 + TEXT_CUES;

impl<B: Backend> Siglip<B> {
    /// The scores, `[candidates, 1]`, and the maps, `[batch, choices, objects]`.
    pub(super) fn score_ungated(
        &self,
        embedded: Embedded<B>,
        input: &TaskInput<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 3>) {
        let Embedded { cosines, anywhere, response, query, keys, tags, .. } = &embedded;
        let mask = input.objects.mask.clone().unsqueeze_dim::<3>(1);
        let maps = masked_softmax(self.fits(&embedded, cosines.clone()), mask.clone());

        let of_response = cosines.clone().narrow(1, 2, 1).reshape(maps.shape());
        let whole = of_response.clone().narrow(2, 0, 1).flatten::<2>(0, 1);
        let attended = (maps.clone() * of_response.clone()).sum_dim(2).flatten(0, 1);
        let real = mask.float();
        let mean = ((of_response * real.clone()).sum_dim(2) / real.sum_dim(2)).flatten(0, 1);
        let of_text = input.candidates.iter().flat_map(text_cues).collect();
        let of_text = TensorData::new(of_text, [input.candidates.len(), TEXT_CUES]);
        let cues = vec![
            whole.clone(),
            anywhere.clone().narrow(1, 2, 1).flatten(1, 2),
            attended - whole.clone(),
            mean - whole.clone(),
            embedded.likeness(),
            size_of_new_tags(tags.clone(), input.objects.boxes.clone()),
            Tensor::from_data(of_text, &input.device()),
        ];
        let seen = exact_product(maps.clone(), keys.clone()).flatten(0, 1);
        let vectors =
            vec![response.clone(), response.clone() * query.clone(), response.clone() * seen];
        (whole + self.correction(cues, vectors), maps)
    }
}

/// How far the response repeats the query's words, pairs of words and tags, and how long it is.
fn text_cues(candidate: &Candidate) -> [f32; TEXT_CUES] {
    let text = candidate.text.as_ref().expect("this backbone asks for the text");
    let [question, answer, response] =
        [&text.question, &text.given_answer, &text.response].map(|text| words(text));
    let shared = |other: &HashSet<String>| (response.intersection(other).count() as f32).ln_1p();
    let (asked, named) = (tags(candidate.query()), tags(&candidate.response));
    let repeated = named.intersection(&asked).count() as f32;
    let pairs = |text: &str| pairs(text.split(' '));
    let echoed = &(&pairs(&text.question) | &pairs(&text.given_answer)) & &pairs(&text.response);
    [
        (echoed.len() as f32).ln_1p(),
        shared(&question),
        shared(&answer),
        (response.len() as f32).ln_1p(),
        repeated / asked.len().max(1) as f32,
        (named.len() as f32 - repeated).ln_1p(),
        f32::from(named.is_empty()),
        f32::from(named == asked),
    ]
}

/// The mean side of the boxes that only the response tags, as a share of the image's.
///
/// # Shapes
///
/// - tags: `[batch × choices, objects, 3]`, from [`of_objects`](super::cues::of_objects)
/// - boxes: `[batch, objects, 4]`
/// - output: `[batch × choices, 1]`
fn size_of_new_tags<B: Backend>(tags: Tensor<B, 3>, boxes: Tensor<B, 3>) -> Tensor<B, 2> {
    let [batch, objects, _] = boxes.dims();
    let span = |axis| boxes.clone().narrow(2, axis + 2, 1) - boxes.clone().narrow(2, axis, 1);
    let sides = (span(0) * span(1)).abs().sqrt().swap_dims(1, 2);
    let new = (tags.clone().narrow(2, 1, 1) - tags.narrow(2, 0, 1)).clamp_min(0.0);
    let new = new.reshape([batch as i32, -1, objects as i32]);
    ((new.clone() * sides).sum_dim(2) / new.sum_dim(2).clamp_min(1.0)).flatten(0, 1)
}

fn words(text: &str) -> HashSet<String> {
    text.split(' ')
        .filter(|word| word.chars().any(char::is_alphanumeric))
        .map(str::to_lowercase)
        .collect()
}
