//! What a candidate's words and tags say, beside its vectors.

use std::collections::HashSet;

use burn::prelude::*;
use vcr_data::batch::{Candidate, Piece};

pub const TEXT_CUES: usize = 8;
pub const OBJECT_CUES: usize = 3;

/// How many of the query's pairs of words the response repeats, and how many other objects it tags.
pub fn of_novelty(candidate: &Candidate) -> [f32; 2] {
    let text = candidate.text.as_ref().expect("this backbone asks for the text");
    let [question, answer, response] =
        [&text.question, &text.given_answer, &text.response].map(|text| {
            let words = text.split(|letter: char| !letter.is_alphanumeric());
            pairs(words.filter(|word| !word.is_empty()))
        });
    let echoed = &(&question | &answer) & &response;
    let new = &tags(&candidate.response) - &tags(candidate.query());
    [echoed.len(), new.len()].map(|count| (count as f32).ln_1p())
}

/// For the ungated head: how far the response repeats the query's words, pairs of words and tags, and how long it is.
pub fn of_text(candidate: &Candidate) -> [f32; TEXT_CUES] {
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

/// For each of `objects`: whether the query tags it, whether the response does, and whether it is
/// the whole image.
pub fn of_objects(candidate: &Candidate, objects: usize) -> impl Iterator<Item = f32> {
    let (asked, named) = (tags(candidate.query()), tags(&candidate.response));
    (0..objects).flat_map(move |object| {
        [asked.contains(&object), named.contains(&object), object == 0].map(f32::from)
    })
}

/// The mean side of the boxes that only the response tags, as a share of the image's.
///
/// # Shapes
///
/// - tags: `[batch × choices, objects, 3]`, from [`of_objects`]
/// - boxes: `[batch, objects, 4]`
/// - output: `[batch × choices, 1]`
pub fn size_of_new_tags<B: Backend>(tags: Tensor<B, 3>, boxes: Tensor<B, 3>) -> Tensor<B, 2> {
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

fn pairs<'a>(words: impl Iterator<Item = &'a str> + Clone) -> HashSet<(String, String)> {
    let words = words.map(str::to_lowercase);
    words.clone().zip(words.skip(1)).collect()
}

fn tags<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> HashSet<usize> {
    pieces.into_iter().map(|piece| piece.region).filter(|&region| region > 0).collect()
}
