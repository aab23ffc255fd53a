//! Scoring a choice by the probability of its letter, with all choices listed as in an exam.
//!
//! A model prefers some letters, and a file's order must not matter. So the choices are sorted, and
//! listed once in each rotation of that order. A choice's score is the mean over those lists, and its
//! map is from the one that it heads, where it sees no other.

use std::ops::RangeInclusive;

use burn::prelude::*;
use rayon::prelude::*;
use vcr_data::batch::TaskInput;

use super::chat::{Chat, Part, Token, stripped};
use super::likelihood::{reply_lengths, writing_losses};
use super::sequences::{Sequence, Sequences, Target};
use super::{Question, Vlm};
use crate::Prediction;
use crate::layers::sum_rows;

/// How many choices are listed. Under letters, "No" wins too often against "Yes", and the lists together
/// grow with the square of their length.
pub const CHOICES: RangeInclusive<usize> = 3..=8;
/// The model is too sure of its letters. This makes them about as sure as scores per token.
const TEMPERATURE: f64 = 2.0;
const LETTERS: [char; *CHOICES.end()] = ['A', 'B', 'C', 'D', 'E', 'F', 'G', 'H'];
const ANSWER: &str = "Answer:";

/// One question's lists.
struct Lists {
    /// What they share, up to the first letter.
    prompt: Vec<Token>,
    /// For each choice, the list that it heads, up to where the assistant names a letter.
    rotations: Vec<Vec<Token>>,
    /// For each of those, the choice under each letter.
    orders: Vec<Vec<usize>>,
    choices: Vec<Vec<Token>>,
}

impl Lists {
    fn new(question: &Question, chat: &Chat) -> Self {
        let text = |text: &str| Part::Text(text.into());
        let mut turns = question.turns();
        let titled = [&[text("Question: ")], &stripped(turns[0], true)[..]].concat();
        turns[0] = &titled;
        let [before, after] = chat.around_the_last_turns_end(question.grid, &turns);
        let closing =
            [&[text("\nAnswer with the letter.")], &after[..], &[chat.opening(ANSWER)]].concat();
        let texts = Vec::from_iter(
            question.choices.iter().map(|own| [vec![text(" ")], stripped(own, true)].concat()),
        );
        let choices = Vec::from_iter(texts.iter().map(|own| chat.encode(own.iter())));

        let mut sorted = Vec::from_iter(0..choices.len());
        sorted.sort_by_key(|&choice| &choices[choice]);
        let mut orders =
            Vec::from_iter((0..sorted.len()).map(|at| [&sorted[at..], &sorted[..at]].concat()));
        orders.sort_by_key(|order| order[0]);
        let labels = LETTERS.map(|letter| vec![text(&format!("\n{letter}."))]);
        // A list is encoded whole, since Qwen has one token for a full stop and the end of its line.
        let rotation = |order: &Vec<usize>| {
            let lines = order.iter().zip(&labels).flat_map(|(&at, label)| [label, &texts[at]]);
            chat.encode(lines.skip(1).chain([&closing]).flatten())
        };
        Self {
            prompt: chat.encode(before.iter().chain([&text("\nChoices:")]).chain(&labels[0])),
            rotations: orders.iter().map(rotation).collect(),
            orders,
            choices,
        }
    }
}

impl<B: Backend> Vlm<B> {
    pub(super) fn score_by_letters(&self, input: &TaskInput<B>) -> Prediction<B> {
        let (chat, questions) = (&self.frozen.chat, self.questions(input));
        let (choices, count) = (input.dims()[1], input.candidates.len());
        let mut sequences = Sequences::default();
        // Only rationales are learnt as text, and for that they must be replies too.
        let learns_writing = B::ad_enabled(&input.device()) && questions[0].query.len() > 1;
        if learns_writing {
            for (question, (prompt, replies)) in
                Question::as_replies(&questions, chat).iter().enumerate()
            {
                sequences.push(question, prompt, replies);
            }
        }
        let mut targets = sequences.targets(chat.end);
        let lengths = reply_lengths(&targets);
        // Each candidate has two sums: of its letters, and of its tokens as a reply.
        let mut terms =
            Vec::from_iter(targets.iter().enumerate().map(|(at, own)| (count + own.reply, at)));
        let (mut looking, mut shares, ids) = (Vec::new(), vec![0.0_f32; count], letter_ids(chat));
        let lists: Vec<_> = questions.par_iter().map(|own| Lists::new(own, chat)).collect();
        for (question, lists) in lists.iter().enumerate() {
            let Sequence { prompt, replies } =
                sequences.push(question, &lists.prompt, &lists.rotations).clone();
            for (rows, order) in replies.iter().zip(&lists.orders) {
                for (&listed, id) in order.iter().zip(ids) {
                    // Choices with the same text share their letters, and so tie.
                    for same in
                        (0..choices).filter(|&at| lists.choices[at] == lists.choices[listed])
                    {
                        terms.push((question * choices + same, targets.len()));
                        shares[question * choices + same] += 1.0;
                    }
                    targets.push(Target {
                        reply: question * choices + listed,
                        row: rows.end - 1,
                        id,
                    });
                }
            }
            let heading = replies
                .iter()
                .zip(&lists.choices)
                .map(|(rows, own)| rows.start..rows.start + own.len());
            looking.push(Sequence { prompt, replies: heading.collect() });
        }

        let (states, maps) = self.pass(input, sequences, &looking, self.heads(input));
        let log_likelihoods = self.read_targets(states, &targets);
        let sums = sum_rows(log_likelihoods, 2 * count, terms.into_iter());
        let shares = Tensor::from_data(TensorData::new(shares, input.dims()), &input.device());
        let scores = sums.clone().narrow(0, 0, count).reshape(input.dims()) / shares;
        let prediction =
            Prediction::new(scores / (TEMPERATURE * self.config.temperature)).with_maps(maps);
        if !learns_writing {
            return prediction;
        }
        prediction.with_writing_losses(writing_losses(
            sums.narrow(0, count, count),
            &lengths,
            input.dims(),
        ))
    }
}

fn letter_ids(chat: &Chat) -> [u32; LETTERS.len()] {
    LETTERS.map(|letter| {
        let tokens = chat.encode([&chat.opening(&format!("{ANSWER} {letter}"))].into_iter());
        tokens.last().and_then(Token::id).unwrap_or_default()
    })
}
