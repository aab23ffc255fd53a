//! `L = L_{Q→A} + L_{QA→R} + λ · L_align`

use align_losses::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse,
    RankConfig, Similarity,
};
use anyhow::{Result, bail};
use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, log_softmax};
use vcr_data::batch::Batch;
use vcr_models::Prediction;

use crate::settings::{Align, AlignSettings, Criterion};

pub struct Objective<B: Backend> {
    alignment: Option<AlignmentLoss<Box<dyn Similarity<B>>>>,
}

/// Each is a mean over the batch, `[1]`.
pub struct Losses<B: Backend> {
    pub total: Tensor<B, 1>,
    /// What it holds beside the two tasks' losses.
    pub others: Vec<Tensor<B, 1>>,
    /// The terms of [`MeanLosses`](crate::run::MeanLosses), without gradient.
    pub terms: Tensor<B, 1>,
}

impl<B: Backend> Objective<B> {
    pub fn new(settings: &AlignSettings, custom: Option<Box<dyn Similarity<B>>>) -> Self {
        let rank = RankConfig::new()
            .with_alpha(settings.alpha)
            .with_scale_alpha(settings.scale_alpha)
            .with_gain(settings.gain);
        let similarity = custom.or_else(|| match settings.similarity {
            Align::None => None,
            Align::Dot => Some(Box::new(Dot)),
            Align::Rank => Some(Box::new(rank.init())),
            Align::Cosine => Some(Box::new(Cosine)),
            Align::Kl => Some(Box::new(NegativeKl)),
            Align::Mse => Some(Box::new(NegativeMse)),
        });
        let config = AlignmentLossConfig::new()
            .with_temperature(settings.temperature)
            .with_margin((settings.criterion == Criterion::Margin).then_some(settings.margin));
        Self { alignment: similarity.map(|similarity| config.init(similarity)) }
    }

    pub fn forward(
        &self,
        [answers, rationales]: [Prediction<B>; 2],
        batch: &Batch<B>,
        lambda: f64,
    ) -> Result<Losses<B>> {
        let device = answers.scores.device();
        let task = |prediction: &Prediction<B>, labels: &Tensor<B, 1, Int>| {
            let hits =
                prediction.scores.clone().detach().argmax(1).squeeze_dim(1).equal(labels.clone());
            (task_loss(prediction, labels), hits.float().mean())
        };
        let (answer_loss, q_a) = task(&answers, &batch.answer_labels);
        let (rationale_loss, qa_r) = task(&rationales, &batch.rationale_labels);
        let mut others: Vec<_> =
            answers.auxiliary_loss.into_iter().chain(rationales.auxiliary_loss).collect();

        let align_loss = match (&self.alignment, answers.maps.zip(rationales.maps)) {
            (None, _) => Tensor::zeros([1], &device),
            (Some(_), None) => bail!(
                "this backbone returns no attention maps to align; train it with --align none"
            ),
            (Some(alignment), Some((answer_maps, rationale_maps))) => alignment.forward(
                Candidates::new(answer_maps, batch.answer_labels.clone()),
                Candidates::new(rationale_maps, batch.rationale_labels.clone()),
                Some(batch.answers.objects.mask.clone()),
                Reduction::Mean,
            ),
        };
        // At λ = 0 it is only reported: adding zeros would reorder the gradient's sums.
        others.extend((lambda > 0.0).then(|| align_loss.clone() * lambda));
        let total =
            others.iter().cloned().fold(answer_loss.clone() + rationale_loss.clone(), Tensor::add);
        let terms = [total.clone(), answer_loss, rationale_loss, align_loss, q_a, qa_r];
        Ok(Losses { total, others, terms: Tensor::cat(terms.map(Tensor::detach).to_vec(), 0) })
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
