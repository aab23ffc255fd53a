//! `L = L_{Q→A} + L_{QA→R} + λ · L_align`

use align_losses::Similarity;
use anyhow::{Result, bail};
use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, log_softmax};
use vcr_data::batch::Batch;
use vcr_models::Prediction;

use super::attention::AttentionLoss;
use crate::run::Terms;
use crate::settings::AlignSettings;

pub struct Objective<B: Backend> {
    attention: Option<AttentionLoss<B>>,
}

/// Each is a mean over the batch, `[1]`.
pub struct Losses<B: Backend> {
    pub total: Tensor<B, 1>,
    /// The parts of `total` that are no task's loss: alignment, and any loss of the backbone's own.
    pub others: Vec<Tensor<B, 1>>,
    /// The [`Terms`], without gradient.
    pub terms: Tensor<B, 1>,
}

impl<B: Backend> Objective<B> {
    pub fn new(settings: &AlignSettings, custom: Option<Box<dyn Similarity<B>>>) -> Self {
        Self { attention: AttentionLoss::new(settings, custom) }
    }

    /// `predictions` has one for each of the batch's tasks.
    pub fn forward(
        &self,
        predictions: Vec<Prediction<B>>,
        batch: &Batch<B>,
        lambda: f64,
    ) -> Result<Losses<B>> {
        let device = batch.answer_labels.device();
        let (mut losses, mut accuracies, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (prediction, (_, _, labels)) in predictions.iter().zip(batch.tasks()) {
            let picks = prediction.scores.clone().detach().argmax(1).squeeze_dim(1);
            losses.push(task_loss(prediction, labels));
            accuracies.push(picks.equal(labels.clone()).float().mean());
            others.extend(prediction.auxiliary_loss.clone());
        }

        let align_loss = match (&self.attention, &predictions[..]) {
            (Some(attention), [answers, rationales]) => {
                let Some(maps) = answers.maps.clone().zip(rationales.maps.clone()) else {
                    bail!(
                        "this backbone returns no attention maps to align; train it with --align none"
                    );
                };
                attention.forward(maps.into(), batch)
            }
            _ => Tensor::zeros([1], &device),
        };
        // At λ = 0 it is only reported: adding zeros would reorder the gradient's sums.
        if lambda > 0.0 {
            others.push(align_loss.clone() * lambda);
        }
        let total =
            losses.iter().chain(&others).cloned().reduce(Tensor::add).expect("there is a task");
        let of_task = |all: &[Tensor<B, 1>], task: usize| {
            all.get(task).cloned().unwrap_or_else(|| Tensor::from_floats([f32::NAN], &device))
        };
        let terms = Terms {
            loss: total.clone(),
            answer_loss: of_task(&losses, 0),
            rationale_loss: of_task(&losses, 1),
            align_loss,
            q_a: of_task(&accuracies, 0),
            qa_r: of_task(&accuracies, 1),
        };
        Ok(Losses {
            total,
            others,
            terms: Tensor::cat(terms.into_array().map(Tensor::detach).into(), 0),
        })
    }
}

/// The mean cross-entropy of picking a choice or, given log-odds, of classing each candidate as
/// right or wrong.
pub fn task_loss<B: Backend>(
    prediction: &Prediction<B>,
    labels: &Tensor<B, 1, Int>,
) -> Tensor<B, 1> {
    let shape = prediction.scores.dims();
    let choices =
        Tensor::arange(0..shape[1] as i64, &labels.device()).unsqueeze::<2>().expand(shape);
    let is_wrong = labels.clone().unsqueeze_dim::<2>(1).expand(shape).not_equal(choices);
    match prediction.log_odds.clone() {
        Some(log_odds) => -log_sigmoid(log_odds * (is_wrong.float() * -2.0 + 1.0)).mean(),
        // Burn's cross-entropy gathers, and the gradient of that is a serial kernel on a GPU.
        None => {
            -log_softmax(prediction.scores.clone(), 1).mask_fill(is_wrong, 0.0).sum_dim(1).mean()
        }
    }
}
