//! VL-BERT's layout of a candidate, for a text of T tokens.
//!
//! ```text
//!            [CLS]  boxes…  query… [SEP]  response… [SEP]  [END]
//! type         0      2       0      0        1       1      2
//! position     0      T      1 …                    T − 1  T + 1
//! ```

use burn::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use crate::layers::{present, starts};

pub const TYPES: usize = 3;
const REGION_TYPE: usize = 2;

#[derive(Clone, Copy, Default)]
pub struct Token {
    /// A row of: the boxes' one embedding, `[END]`'s, and then one for each of `ids`.
    pub linguistic: usize,
    /// A row of: nothing, the real objects as words see them, and the same as boxes.
    pub visual: usize,
    pub position: usize,
    pub token_type: usize,
}

#[derive(Default)]
pub struct Sequences {
    pub ids: Vec<usize>,
    pub tokens: Vec<Token>,
    pub lengths: Vec<usize>,
    /// Each word from a tag as a row of `ids`, with the place of its box in `tokens`.
    pub marks: Vec<(usize, usize)>,
    /// Each box of a known class: its place in `tokens`, that class, and its share of the loss.
    pub labelled: Vec<(usize, usize, f32)>,
}

impl Sequences {
    /// The objects' vectors have `object_rows` rows.
    pub fn new<B: Backend>(input: &TaskInput<B>, object_rows: usize, specials: [u32; 2]) -> Self {
        let (objects, mut sequences) = (&input.objects, Self::default());
        let (firsts, Self { ids, tokens, lengths, marks, labelled }) =
            (starts(&objects.counts), &mut sequences);
        for (index, candidate) in input.candidates.iter().enumerate() {
            let question = index / input.dims()[1];
            let (boxes, start, text) =
                (present(objects, question), tokens.len(), lay_out(candidate, specials));
            let place_of = |object: usize| start + 1 + object - boxes.start;
            for (position, &(id, region, token_type)) in text.iter().enumerate() {
                marks.extend((region > 0).then(|| (ids.len(), place_of(region))));
                let (linguistic, visual) = (2 + ids.len(), 1 + firsts[question] + region);
                tokens.push(Token { linguistic, visual, position, token_type });
                ids.push(id as usize);
            }
            let region =
                Token { position: text.len(), token_type: REGION_TYPE, ..Token::default() };
            let visual = |object| 1 + object_rows + firsts[question] + object;
            tokens.splice(
                start + 1..start + 1,
                boxes.clone().map(|object| Token { visual: visual(object), ..region }),
            );
            tokens.push(Token { linguistic: 1, position: text.len() + 1, ..region });
            lengths.push(tokens.len() - start);

            let known = (boxes.clone())
                .filter_map(|object| Some((place_of(object), objects.class(question, object)?)));
            let share = ((known.clone().count() * input.candidates.len()) as f32).recip();
            labelled.extend(known.map(|(place, class)| (place, class, share)));
        }
        ids.resize(input.padding.round(ids.len()), 0);
        tokens.resize(input.padding.round(tokens.len()), Token::default());
        labelled.resize(input.padding.round(labelled.len()), (0, 0, 0.0));
        sequences
    }
}

/// Each text token's id, region and type.
fn lay_out(candidate: &Candidate, [class_id, separator_id]: [u32; 2]) -> Vec<(u32, usize, usize)> {
    let mut text = vec![(class_id, 0, 0)];
    text.extend(candidate.query().map(|piece| (piece.id, piece.region, 0)));
    text.push((separator_id, 0, 0));
    text.extend(candidate.response.iter().map(|piece| (piece.id, piece.region, 1)));
    text.push((separator_id, 0, 1));
    text
}
