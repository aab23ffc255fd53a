//! What a candidate's words and tags say, beside its vectors.

use std::collections::HashSet;

use vcr_data::batch::{Candidate, Piece};

pub const TEXT_CUES: usize = 7;
pub const OBJECT_CUES: usize = 3;

/// How far the response repeats the query's words and tags, and how long it is.
pub fn of_text(candidate: &Candidate) -> [f32; TEXT_CUES] {
    let text = candidate.text.as_ref().expect("this backbone asks for the text");
    let [question, answer, response] =
        [&text.question, &text.given_answer, &text.response].map(|text| words(text));
    let shared = |other: &HashSet<String>| (response.intersection(other).count() as f32).ln_1p();
    let (asked, named) = (tags(candidate.query()), tags(&candidate.response));
    let repeated = named.intersection(&asked).count() as f32;
    [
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

fn words(text: &str) -> HashSet<String> {
    text.split(' ')
        .filter(|word| word.chars().any(char::is_alphanumeric))
        .map(str::to_lowercase)
        .collect()
}

fn tags<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> HashSet<usize> {
    pieces.into_iter().map(|piece| piece.region).filter(|&region| region > 0).collect()
}
