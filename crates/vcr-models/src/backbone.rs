//! The one trait between a model and its training.

use std::collections::BTreeMap;

use burn::prelude::*;
use vcr_data::batch::TaskInput;

/// A network that scores one task's candidates.
///
/// It never sees a label or the other task's choices. The objective, the scores and the
/// leaderboard file need nothing else from it, so it may live in any crate.
pub trait Backbone<B: Backend>: Module<B> {
    /// Scores each candidate on its own: no question or choice may affect another.
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B>;

    /// For one that [reads pixels](crate::Needs::with_pixels): what it makes of the images alone.
    /// That may then replace the [`image_inputs`](TaskInput::image_inputs) of several passes over the
    /// same questions, such as both tasks', so [`forward`](Self::forward) must take either.
    fn encode_images(&self, _input: &TaskInput<B>) -> Option<BTreeMap<String, Tensor<B, 3>>> {
        None
    }

    /// Lets it take statistics of the training data. Training calls this once, before the first
    /// step, with Q→A's inputs for a sample of the questions.
    fn calibrate(self, _inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
        self
    }

    /// For a language model: its own response to each question's query, whatever the choices.
    fn generate(&self, _input: &TaskInput<B>, _most_tokens: usize) -> Option<Vec<String>> {
        None
    }

    /// For adversarial training: zeros, `[candidates, places, width]`, for each input that can be
    /// shifted. A backbone with none cannot be trained that way.
    fn zero_shifts(&self, _input: &TaskInput<B>) -> Vec<Tensor<B, 3>> {
        Vec::new()
    }

    /// Scores the candidates with such shifts added to their inputs. Its maps are not used.
    fn forward_shifted(&self, input: &TaskInput<B>, _shifts: &[Tensor<B, 3>]) -> Prediction<B> {
        self.forward(input)
    }
}

/// What a [`Backbone`] makes of one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction<B: Backend> {
    /// `[batch, choices]`: a logit per choice.
    pub scores: Tensor<B, 2>,
    /// `[batch, choices, maps, objects]`: attention that sums to 1 over the real objects and is
    /// exactly 0 on padding. A model without attention cannot be aligned.
    pub maps: Option<Tensor<B, 4>>,
    /// `[batch, choices]`: the log-odds that each candidate is right. With these, training classes
    /// each on its own, in place of a softmax over the scores.
    pub log_odds: Option<Tensor<B, 2>>,
    /// `[1]`: a loss of the model's own, added to the objective.
    pub auxiliary_loss: Option<Tensor<B, 1>>,
    /// `[batch, choices]`: a language model's cross-entropy per token, for writing each choice.
    pub writing_losses: Option<Tensor<B, 2>>,
}

impl<B: Backend> Prediction<B> {
    /// Scores alone.
    pub fn new(scores: Tensor<B, 2>) -> Self {
        Self { scores, maps: None, log_odds: None, auxiliary_loss: None, writing_losses: None }
    }

    /// Adds attention maps.
    pub fn with_maps(self, maps: Tensor<B, 4>) -> Self {
        Self { maps: Some(maps), ..self }
    }

    /// Asks for the two-class loss.
    pub fn with_log_odds(self, log_odds: Tensor<B, 2>) -> Self {
        Self { log_odds: Some(log_odds), ..self }
    }

    /// Lets training teach it to write the correct rationale.
    pub fn with_writing_losses(self, losses: Tensor<B, 2>) -> Self {
        Self { writing_losses: Some(losses), ..self }
    }

    /// Adds a loss, which must be a mean over the batch.
    pub fn with_auxiliary_loss(self, loss: Tensor<B, 1>) -> Self {
        Self { auxiliary_loss: Some(loss), ..self }
    }
}
