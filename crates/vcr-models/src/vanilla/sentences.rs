//! The layout of the sentences that the LSTM reads.

use std::ops::Range;

use burn::prelude::*;
use vcr_data::batch::{Piece, TaskInput};

use crate::layers::indices;

/// Each candidate's query and response, packed question by question.
#[derive(Default)]
pub struct Sentences {
    pub lengths: Vec<usize>,
    pub ids: Vec<usize>,
    /// Each token's object, as a row of `[batch × objects, width]`.
    pub object_rows: Vec<usize>,
    /// 1 for a token that comes from a tag, and 0 for an ordinary word.
    pub tags: Vec<f32>,
    /// The tokens of each question.
    questions: Vec<Range<usize>>,
    /// The tokens of each candidate's query and response.
    candidates: Vec<[Range<usize>; 2]>,
}

/// Token states, padded per question, and which candidate each belongs to.
pub struct Text<B: Backend> {
    /// `[batch, tokens, width]`
    pub states: Tensor<B, 3>,
    /// `[batch, choices, tokens]`: 1 or 0.
    pub in_query: Tensor<B, 3>,
    /// `[batch, choices, tokens]`: 1 or 0.
    pub in_response: Tensor<B, 3>,
}

impl Sentences {
    /// Learnt word vectors do not depend on the response, so with `share_queries` a query is
    /// read once for all the choices that have it.
    pub fn new<B: Backend>(input: &TaskInput<B>, share_queries: bool) -> Self {
        let objects = input.objects.mask.dims()[1];
        let mut sentences = Self::default();
        for (question, candidates) in input.candidates.chunks(input.dims()[1]).enumerate() {
            let start = sentences.ids.len();
            let mut query = 0..0;
            for (choice, candidate) in candidates.iter().enumerate() {
                if !(share_queries
                    && choice > 0
                    && candidate.query().eq(candidates[choice - 1].query()))
                {
                    query = sentences.push(candidate.query(), question * objects);
                }
                let response = sentences.push(&candidate.response, question * objects);
                sentences.candidates.push([query.clone(), response]);
            }
            sentences.questions.push(start..sentences.ids.len());
        }
        sentences
    }

    fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = &'a Piece>,
        first_object: usize,
    ) -> Range<usize> {
        let start = self.ids.len();
        for token in tokens {
            self.ids.push(token.id as usize);
            self.object_rows.push(first_object + token.region);
            self.tags.push(f32::from(token.region > 0));
        }
        self.lengths.push(self.ids.len() - start);
        start..self.ids.len()
    }

    pub fn sentence_of_each_token(&self) -> impl Iterator<Item = usize> {
        self.lengths
            .iter()
            .enumerate()
            .flat_map(|(sentence, &length)| std::iter::repeat_n(sentence, length))
    }

    pub fn by_question<B: Backend>(&self, states: Tensor<B, 2>) -> Text<B> {
        let (batch, width, device) = (self.questions.len(), states.dims()[1], states.device());
        let choices = self.candidates.len() / batch;
        let longest = self.questions.iter().map(Range::len).max().unwrap_or(0);
        let rows = (self.questions.iter()).flat_map(|tokens| {
            (0..longest).map(|place| (tokens.start + place).min(tokens.end - 1))
        });
        let [in_query, in_response] = [0, 1].map(|side| {
            let mut members = vec![0.0_f32; self.candidates.len() * longest];
            for (index, (row, candidate)) in
                members.chunks_mut(longest).zip(&self.candidates).enumerate()
            {
                let first = self.questions[index / choices].start;
                row[candidate[side].start - first..candidate[side].end - first].fill(1.0);
            }
            Tensor::from_data(TensorData::new(members, [batch, choices, longest]), &device)
        });
        let states = states.select(0, indices(rows, &device)).reshape([batch, longest, width]);
        Text { states, in_query, in_response }
    }
}

impl<B: Backend> Text<B> {
    /// The mean state of each candidate's `members`, `[batch, choices, width]`.
    pub fn mean_of(&self, members: &Tensor<B, 3>) -> Tensor<B, 3> {
        (members.clone() / members.clone().sum_dim(2)).matmul(self.states.clone())
    }
}
