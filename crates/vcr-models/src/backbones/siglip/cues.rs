//! What a candidate's words and tags say, beside its vectors.

use std::collections::HashSet;

use vcr_data::batch::{Candidate, Piece};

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

/// For each of `objects`: whether the query tags it, whether the response does, and whether it is
/// the whole image.
pub fn of_objects(candidate: &Candidate, objects: usize) -> impl Iterator<Item = f32> {
    let (asked, named) = (tags(candidate.query()), tags(&candidate.response));
    (0..objects).flat_map(move |object| {
        [asked.contains(&object), named.contains(&object), object == 0].map(f32::from)
    })
}

pub fn pairs<'a>(words: impl Iterator<Item = &'a str> + Clone) -> HashSet<(String, String)> {
    let words = words.map(str::to_lowercase);
    words.clone().zip(words.skip(1)).collect()
}

pub fn tags<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> HashSet<usize> {
    pieces.into_iter().map(|piece| piece.region).filter(|&region| region > 0).collect()
}
