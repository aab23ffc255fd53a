//! The layout of the sentences that the LSTM reads.

use std::ops::Range;

use burn::prelude::*;
use vcr_data::batch::{Padding, Piece, TaskInput};

use super::{exact_product, padded_rows, select_rows, starts};

/// Each candidate's query and response, packed question by question and followed by any filler.
#[derive(Default)]
pub struct Sentences {
    pub lengths: Vec<usize>,
    pub ids: Vec<usize>,
    /// Each token's sentence.
    pub owners: Vec<usize>,
    pub link_of_token: Vec<usize>,
    pub links: ObjectLinks,
    /// How many tokens each question has.
    questions: Vec<usize>,
    /// The tokens of each candidate's query and response, counted from its question's first.
    candidates: Vec<[Range<usize>; 2]>,
    padding: Padding,
}

/// The distinct objects that each sentence's tokens are tied to.
#[derive(Default)]
pub struct ObjectLinks {
    /// Each as a row of the real objects.
    pub objects: Vec<usize>,
    /// Its sentence.
    pub owners: Vec<usize>,
    /// 1 for a tag, and 0 for the whole image, which ordinary words are tied to.
    pub tags: Vec<f32>,
}

/// Token states, padded per question, and which candidate each belongs to.
pub struct Text<B: Backend> {
    /// `[batch, tokens, width]`
    pub states: Tensor<B, 3>,
    /// `[batch, choices, 2, tokens]`: 1 for a token of the query, and then of the response.
    sides: Tensor<B, 4>,
}

impl Sentences {
    /// Learnt word vectors do not depend on the response, so with `share_queries` a query is
    /// read once for all the choices that have it.
    pub fn new<B: Backend>(input: &TaskInput<B>, share_queries: bool) -> Self {
        let mut sentences = Self { padding: input.padding, ..Self::default() };
        let questions = input.candidates.chunks(input.dims()[1]);
        for (candidates, first_object) in questions.zip(starts(&input.objects.counts)) {
            let (start, mut query) = (sentences.ids.len(), 0..0);
            for (choice, candidate) in candidates.iter().enumerate() {
                let is_repeated =
                    choice > 0 && candidate.query().eq(candidates[choice - 1].query());
                if !(share_queries && is_repeated) {
                    query = sentences.push(candidate.query(), first_object);
                }
                let sides = [query.clone(), sentences.push(&candidate.response, first_object)];
                sentences.candidates.push(sides.map(|side| side.start - start..side.end - start));
            }
            sentences.questions.push(sentences.ids.len() - start);
        }

        let Self { ids, owners, link_of_token, links, padding, .. } = &mut sentences;
        for column in [ids, owners, link_of_token, &mut links.objects, &mut links.owners] {
            column.resize(padding.round(column.len()), 0);
        }
        links.tags.resize(links.objects.len(), 0.0);
        sentences
    }

    fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = &'a Piece>,
        first_object: usize,
    ) -> Range<usize> {
        let Self { lengths, ids, owners, link_of_token, links, .. } = self;
        let (start, first_link) = (ids.len(), links.objects.len());
        for token in tokens {
            let object = first_object + token.region;
            let known =
                (first_link..links.objects.len()).find(|&link| links.objects[link] == object);
            link_of_token.push(known.unwrap_or(links.objects.len()));
            if known.is_none() {
                links.objects.push(object);
                links.owners.push(lengths.len());
                links.tags.push(f32::from(token.region > 0));
            }
            ids.push(token.id as usize);
            owners.push(lengths.len());
        }
        lengths.push(ids.len() - start);
        start..ids.len()
    }

    /// The tokens of each candidate's query, and of its response.
    pub fn spans(&self) -> [Vec<Range<usize>>; 2] {
        let questions = self.candidates.chunks(self.candidates.len() / self.questions.len());
        [0, 1].map(|side| {
            (questions.clone().zip(starts(&self.questions)))
                .flat_map(|(candidates, first)| {
                    candidates
                        .iter()
                        .map(move |sides| first + sides[side].start..first + sides[side].end)
                })
                .collect()
        })
    }

    /// From the layout of [`Text::states`] back to a row per token.
    pub fn pack<B: Backend>(&self, padded: Tensor<B, 3>) -> Tensor<B, 2> {
        let firsts = (0..).step_by(padded.dims()[1]).zip(&self.questions);
        let rows =
            firsts.flat_map(|(first, tokens)| first..first + tokens).chain(std::iter::repeat(0));
        select_rows(padded.flatten(0, 1), rows.take(self.ids.len()))
    }

    pub fn by_question<B: Backend>(&self, states: Tensor<B, 2>) -> Text<B> {
        let (batch, width, device) = (self.questions.len(), states.dims()[1], states.device());
        let longest = self.padding.round(self.questions.iter().copied().max().unwrap_or(0));
        let mut sides = vec![0.0_f32; 2 * self.candidates.len() * longest];
        for (row, tokens) in sides.chunks_mut(longest).zip(self.candidates.as_flattened()) {
            row[tokens.clone()].fill(1.0);
        }
        let shape = [batch, self.candidates.len() / batch, 2, longest];
        let rows = padded_rows(&self.questions, longest).flatten();
        Text {
            states: select_rows(states, rows).reshape([batch, longest, width]),
            sides: Tensor::from_data(TensorData::new(sides, shape), &device),
        }
    }
}

impl<B: Backend> Text<B> {
    /// `[batch, choices, tokens]`: 1 for a candidate's own tokens, and otherwise 0.
    pub fn members(&self) -> Tensor<B, 3> {
        self.sides.clone().sum_dim(2).squeeze_dim(2)
    }

    /// The mean states of each candidate's query and response, `[batch, choices, width]`.
    pub fn means(&self) -> [Tensor<B, 3>; 2] {
        let ([batch, choices, ..], width) = (self.sides.dims(), self.states.dims()[2]);
        let shares = (self.sides.clone() / self.sides.clone().sum_dim(3)).flatten::<3>(1, 2);
        let means = exact_product(shares, self.states.clone()).reshape([batch, choices, 2 * width]);
        [0, width].map(|start| means.clone().narrow(2, start, width))
    }
}
