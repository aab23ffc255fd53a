//! Scoring a choice by how much likelier the image and the query make it as the assistant's reply.
//!
//! ```text
//! score = log p(choice | image, query) − log p(choice)
//! ```

use std::ops::Range;

use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::sequences::{Sequences, Target};
use super::{Question, Scoring, Vlm};
use crate::Prediction;
use crate::layers::{select_rows, sum_rows};

impl<B: Backend> Vlm<B> {
    pub(super) fn score_by_likelihood(&self, input: &TaskInput<B>) -> Prediction<B> {
        let (targets, log_likelihoods, maps) = self.read_replies(input);
        let ([batch, choices], count) = (input.dims(), input.candidates.len());
        let terms = targets.iter().enumerate().map(|(index, target)| (target.reply, index));
        let sums = sum_rows(log_likelihoods, 2 * count, terms);
        let (asked, blank) = (sums.clone().narrow(0, 0, count), sums.narrow(0, count, count));
        let mut scores = (asked.clone() - blank).reshape([batch, choices]);
        let lengths = reply_lengths(&targets);
        if self.config.scoring != Scoring::Likelihood {
            // All choices of a question get one divisor, which keeps their order. The end is no word.
            let mean = |own: &[f32]| (own.iter().sum::<f32>() / choices as f32 - 1.0).max(1.0);
            let means = lengths[..count].chunks(choices).map(mean).collect();
            scores =
                scores / Tensor::from_data(TensorData::new(means, [batch, 1]), &input.device());
        }
        let prediction = Prediction::new(scores / self.config.temperature).with_maps(maps);
        if !B::ad_enabled(&input.device()) {
            return prediction;
        }
        prediction.with_writing_losses(writing_losses(asked, &lengths[..count], input.dims()))
    }

    /// For each candidate, the log-probability of each of its response's tokens, and of its end.
    pub fn log_likelihoods(&self, input: &TaskInput<B>) -> Vec<Vec<f32>> {
        let (targets, log_likelihoods, _) = self.read_replies(input);
        let mut replies = vec![Vec::new(); 2 * input.candidates.len()];
        for (target, value) in targets.iter().zip(log_likelihoods.into_data().iter()) {
            replies[target.reply].push(value);
        }
        replies.truncate(input.candidates.len());
        replies
    }

    /// For each candidate, the ids of its prompt and its response, with none for the image's tokens;
    /// and the logits before each of the response's tokens, and after its last.
    pub fn logits(&self, input: &TaskInput<B>) -> Vec<(Vec<Option<u32>>, Tensor<B, 2>)> {
        let (asked, mut sequences) =
            (Question::as_replies(&self.questions(input), &self.frozen.chat), Sequences::default());
        for (question, (prompt, replies)) in asked.iter().enumerate() {
            sequences.push(question, prompt, replies);
        }
        let (list, tokens) = (sequences.list.clone(), sequences.tokens.clone());
        let (states, _) = self.pass(input, sequences, &list, self.heads(input));
        let replies = list
            .iter()
            .flat_map(|own| own.replies.iter().map(|rows| (own.prompt.clone(), rows.clone())));
        let read = |(prompt, reply): (Range<usize>, Range<usize>)| {
            let before =
                select_rows(states.clone(), [prompt.end - 1].into_iter().chain(reply.clone()));
            (
                prompt.chain(reply).map(|row| tokens[row].1.id()).collect(),
                self.frozen.decoder.logits(before, false),
            )
        };
        replies.map(read).collect()
    }

    /// The targets of all candidates, and then of all of them again after an empty prompt; their
    /// log-likelihoods; and the maps.
    fn read_replies(&self, input: &TaskInput<B>) -> (Vec<Target>, Tensor<B, 2>, Tensor<B, 4>) {
        let (chat, questions) = (&self.frozen.chat, self.questions(input));
        let (mut sequences, blank) = (Sequences::default(), chat.prompt([1, 1], &[]));
        let asked = Question::as_replies(&questions, chat);
        for is_blank in [false, true] {
            for (question, (prompt, replies)) in asked.iter().enumerate() {
                sequences.push(question, if is_blank { &blank } else { prompt }, replies);
            }
        }
        let (targets, looking) =
            (sequences.targets(chat.end), sequences.list[..asked.len()].to_vec());
        let (states, maps) = self.pass(input, sequences, &looking, self.heads(input));
        let log_likelihoods = self.read_targets(states, &targets);
        (targets, log_likelihoods, maps)
    }

    /// `[targets, 1]`: their log-likelihoods, from the last layer's `states`.
    pub(super) fn read_targets(&self, states: Tensor<B, 2>, targets: &[Target]) -> Tensor<B, 2> {
        self.frozen.decoder.log_likelihoods(states, targets.iter().map(|own| (own.row, own.id)))
    }
}

/// The number of `targets` of each reply.
pub fn reply_lengths(targets: &[Target]) -> Vec<f32> {
    targets.chunk_by(|a, b| a.reply == b.reply).map(|reply| reply.len() as f32).collect()
}

/// The cross-entropy per token, from each reply's log-likelihood.
pub fn writing_losses<B: Backend>(
    sums: Tensor<B, 2>,
    lengths: &[f32],
    dims: [usize; 2],
) -> Tensor<B, 2> {
    let factors = lengths.iter().map(|length| -1.0 / length).collect();
    let factors = Tensor::from_data(TensorData::new(factors, dims), &sums.device());
    sums.reshape(dims) * factors
}
