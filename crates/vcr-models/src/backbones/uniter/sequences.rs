//! UNITER's layout of a candidate.
//!
//! ```text
//! Q→A    [CLS] q… [SEP] a… [SEP]               types 0 0 2 2 2
//! QA→R   [CLS] q… [SEP] a… [SEP] r… [SEP]      types 0 0 2 2 3 3 3
//! ```

use burn::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use crate::layers::{TextTokens, present};

/// `[CLS]` and up to three `[SEP]`.
pub const SPECIALS: usize = 4;
pub const TYPES: usize = 4;
pub const REGION_TYPE: usize = 1;
const QUESTION_TYPE: usize = 0;
const ANSWER_TYPE: usize = 2;
const RATIONALE_TYPE: usize = 3;

#[derive(Default)]
pub struct Sequences {
    pub text: TextTokens,
    /// For each text token from a tag, its region as a row of `[batch × objects, width]`.
    pub tagged_regions: Vec<Option<usize>>,
    /// Each text token from a tag, with the place of its region in the packed sequences.
    pub marks: Vec<(usize, usize)>,
    /// The packed sequences, as rows of all regions followed by all text.
    pub order: Vec<usize>,
    pub lengths: Vec<usize>,
    text_lengths: Vec<usize>,
}

struct Token {
    id: u32,
    token_type: usize,
    region: usize,
}

impl Sequences {
    pub fn new<B: Backend>(input: &TaskInput<B>, class_id: u32, separator_id: u32) -> Self {
        let ([batch, objects], choices) = (input.objects.mask.dims(), input.dims()[1]);
        let mut sequences = Self::default();
        for (index, candidate) in input.candidates.iter().enumerate() {
            let tokens = lay_out(candidate, class_id, separator_id);
            let first_region = index / choices * objects;
            let regions = present(&input.objects, index / choices);
            let first_token = batch * objects + sequences.text.count();

            sequences.order.push(first_token);
            let tags =
                (sequences.text.count()..).zip(&tokens).filter(|(_, token)| token.region > 0);
            sequences.marks.extend(
                tags.map(|(at, token)| (at, sequences.order.len() + token.region - regions.start)),
            );
            sequences.order.extend(regions.clone().map(|region| first_region + region));
            sequences.order.extend(first_token + 1..first_token + tokens.len());
            sequences.lengths.push(tokens.len() + regions.len());
            sequences.text_lengths.push(tokens.len());
            sequences.text.push_sequence(tokens.iter().map(|token| (token.id, token.token_type)));
            (sequences.tagged_regions).extend(
                tokens
                    .iter()
                    .map(|token| (token.region > 0).then_some(first_region + token.region)),
            );
        }
        let text = input.padding.round(sequences.text.count());
        sequences.text.fill_to(text);
        sequences.tagged_regions.resize(text, None);
        sequences.order.resize(input.padding.round(sequences.order.len()), 0);
        sequences
    }

    /// Each text token as a row of `[candidates × longest, width]`.
    pub fn padded_text(&self, longest: usize) -> impl Iterator<Item = usize> {
        let firsts = (0..).step_by(longest).zip(&self.text_lengths);
        let rows = firsts.flat_map(|(first, length)| first..first + length);
        rows.chain(std::iter::repeat(0)).take(self.text.count())
    }
}

fn lay_out(candidate: &Candidate, class_id: u32, separator_id: u32) -> Vec<Token> {
    let mut segments = vec![(class_id, &candidate.question, QUESTION_TYPE)];
    let mut last_type = ANSWER_TYPE;
    if !candidate.given_answer.is_empty() {
        segments.push((separator_id, &candidate.given_answer, ANSWER_TYPE));
        last_type = RATIONALE_TYPE;
    }
    segments.push((separator_id, &candidate.response, last_type));

    let mut tokens = Vec::new();
    for (opener, pieces, token_type) in segments {
        tokens.push(Token { id: opener, token_type, region: 0 });
        tokens.extend(pieces.iter().map(|piece| Token {
            id: piece.id,
            token_type,
            region: piece.region,
        }));
    }
    tokens.push(Token { id: separator_id, token_type: last_type, region: 0 });
    tokens
}
