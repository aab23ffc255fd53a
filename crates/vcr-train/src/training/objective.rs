//! `L = L_{Q→A} + L_{QA→R} + λ · L_align + w · L_writing`

use align_losses::Similarity;
use anyhow::{Result, bail};
use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, log_softmax};
use vcr_data::batch::Batch;
use vcr_models::Prediction;

use super::attention::AttentionLoss;
use crate::Settings;
use crate::run::Terms;

pub struct Objective<B: Backend> {
    attention: Option<AttentionLoss<B>>,
    writing_weight: f64,
}

/// Each is a mean over the batch, `[1]`.
pub struct Losses<B: Backend> {
    pub total: Tensor<B, 1>,
    /// The parts of `total` that are no task's loss: alignment, writing, and any loss of the backbone's own.
    pub others: Vec<Tensor<B, 1>>,
    /// The [`Terms`], without gradient. Those of a task that the batch lacks are 0.
    pub terms: Tensor<B, 1>,
}

impl<B: Backend> Objective<B> {
    pub fn new(settings: &Settings, custom: Option<Box<dyn Similarity<B>>>) -> Self {
        Self {
            attention: AttentionLoss::new(&settings.align, custom),
            writing_weight: settings.train.writing_weight,
        }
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

        let writing = predictions.get(1).and_then(|rationales| rationales.writing_losses.clone());
        if let Some(losses) = writing.filter(|_| self.writing_weight > 0.0) {
            others.push(mean_of_correct(losses, &batch.rationale_labels) * self.writing_weight);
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
            all.get(task).cloned().unwrap_or_else(|| Tensor::zeros([1], &device))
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
    match prediction.log_odds.clone() {
        Some(log_odds) => {
            let signs = is_wrong(labels, log_odds.dims()).float() * -2.0 + 1.0;
            -log_sigmoid(log_odds * signs).mean()
        }
        None => -mean_of_correct(log_softmax(prediction.scores.clone(), 1), labels),
    }
}

/// Burn's cross-entropy gathers, and the gradient of that is a serial kernel on a GPU.
fn mean_of_correct<B: Backend>(values: Tensor<B, 2>, labels: &Tensor<B, 1, Int>) -> Tensor<B, 1> {
    let is_wrong = is_wrong(labels, values.dims());
    values.mask_fill(is_wrong, 0.0).sum_dim(1).mean()
}

fn is_wrong<B: Backend>(labels: &Tensor<B, 1, Int>, shape: [usize; 2]) -> Tensor<B, 2, Bool> {
    let choices =
        Tensor::arange(0..shape[1] as i64, &labels.device()).unsqueeze::<2>().expand(shape);
    labels.clone().unsqueeze_dim::<2>(1).expand(shape).not_equal(choices)
}
