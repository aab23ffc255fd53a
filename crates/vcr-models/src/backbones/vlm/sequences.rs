//! How prompts and their replies lie in one pass.

use std::ops::Range;

use super::chat::Token;
use crate::decoder::Position;
use crate::kernels::Attention;
use crate::layers::product_type;

/// A prompt is there once, followed by all its replies. Each reply sees the prompt and itself, at
/// the positions that it would have alone.
#[derive(Default)]
pub struct Sequences {
    /// Each with its question.
    pub tokens: Vec<(usize, Token)>,
    /// One past the last token that sees each.
    pub ends: Vec<u32>,
    pub list: Vec<Sequence>,
}

#[derive(Clone)]
pub struct Sequence {
    pub prompt: Range<usize>,
    pub replies: Vec<Range<usize>>,
}

impl Sequence {
    pub fn rows(&self) -> Range<usize> {
        self.prompt.start..self.replies.last().unwrap_or(&self.prompt).end
    }
}

/// The state in `row` predicts `id`, which is part of a reply.
pub struct Target {
    pub reply: usize,
    pub row: usize,
    pub id: u32,
}

impl Sequences {
    pub fn push(&mut self, question: usize, prompt: &[Token], replies: &[Vec<Token>]) -> &Sequence {
        let end = self.tokens.len() + prompt.len() + replies.iter().map(Vec::len).sum::<usize>();
        let mut add = |tokens: &[Token], end: Option<usize>| {
            let rows = self.tokens.len()..self.tokens.len() + tokens.len();
            self.tokens.extend(tokens.iter().map(|&token| (question, token)));
            self.ends.resize(rows.end, end.unwrap_or(rows.end) as u32);
            rows
        };
        let prompt = add(prompt, Some(end));
        let replies = replies.iter().map(|reply| add(reply, None)).collect();
        self.list.push(Sequence { prompt, replies });
        &self.list[self.list.len() - 1]
    }

    /// Adds filler, which belongs to no sequence.
    pub fn pad(&mut self, rows: usize) {
        self.tokens.resize(rows, (0, Token::Id(0)));
    }

    /// Of every token. `of_prompt` gives those of a question's prompt, and each reply goes on from its last.
    pub fn positions(&self, of_prompt: impl Fn(usize, &[Token]) -> Vec<Position>) -> Vec<Position> {
        let mut positions = Vec::with_capacity(self.tokens.len());
        for Sequence { prompt, replies } in &self.list {
            let tokens = Vec::from_iter(self.tokens[prompt.clone()].iter().map(|token| token.1));
            positions.extend(of_prompt(self.tokens[prompt.start].0, &tokens));
            let last = positions[prompt.end - 1];
            let steps = replies.iter().flat_map(|reply| 1..=reply.len());
            positions.extend(steps.map(|step| last.map(|at| at + step)));
        }
        positions.resize(self.tokens.len(), [0; 3]);
        positions
    }

    /// What lets each token see its prompt, and its reply so far.
    pub fn attention(&self, heads: usize) -> Attention {
        Attention {
            lengths: self.list.iter().map(|sequence| sequence.rows().len()).collect(),
            heads,
            ends: Some(self.ends[..].into()),
            mask: None,
            factors: product_type(),
        }
    }

    /// Each sequence's first two tokens. The first's state grows to thousands of times any other's
    /// (arXiv 2402.17762), and the second's starts to. Rounding them changes the gradients by percents.
    pub fn first_rows(&self) -> Vec<usize> {
        self.list.iter().flat_map(|sequence| sequence.prompt.clone().take(2)).collect()
    }

    /// Each word of each reply, and then the token `end`.
    pub fn targets(&self, end: u32) -> Vec<Target> {
        let replies =
            self.list.iter().flat_map(|own| own.replies.iter().map(move |rows| (own, rows)));
        let mut targets = Vec::new();
        for (reply, (sequence, rows)) in replies.enumerate() {
            let before = [sequence.prompt.end - 1].into_iter().chain(rows.clone());
            let tokens =
                self.tokens[rows.clone()].iter().map(|token| token.1).chain([Token::Id(end)]);
            for (row, token) in before.zip(tokens) {
                if let Token::Id(id) = token {
                    targets.push(Target { reply, row, id });
                }
            }
        }
        targets
    }
}
