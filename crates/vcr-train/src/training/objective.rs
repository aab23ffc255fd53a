//! `L = L_{Q→A} + L_{QA→R} + λ · L_align`

use align_losses::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse,
    RankConfig, Similarity,
};
use anyhow::{Result, bail};
use burn::nn::loss::{CrossEntropyLossConfig, Reduction};
use burn::prelude::*;
use vcr_data::batch::Batch;
use vcr_models::Prediction;

use crate::settings::{Align, AlignSettings, Criterion};

pub struct Objective<B: Backend> {
    alignment: Option<AlignmentLoss<Box<dyn Similarity<B>>>>,
}

/// Means over the questions of an epoch.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Tally {
    pub loss: f64,
    pub answer_loss: f64,
    pub rationale_loss: f64,
    /// Before λ; 0 without alignment.
    pub align_loss: f64,
    pub q_a: f64,
    pub qa_r: f64,
}

impl Tally {
    pub const TERMS: usize = 6;

    /// `terms` is a mean of what [`Objective::forward`] returns.
    pub fn new(terms: [f64; Self::TERMS]) -> Self {
        let [loss, answer_loss, rationale_loss, align_loss, q_a, qa_r] = terms;
        Self { loss, answer_loss, rationale_loss, align_loss, q_a, qa_r }
    }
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

    /// Returns the loss `[1]`, and the terms of a [`Tally`] without gradient.
    pub fn forward(
        &self,
        [answers, rationales]: [Prediction<B>; 2],
        batch: &Batch<B>,
        lambda: f64,
    ) -> Result<(Tensor<B, 1>, Tensor<B, 1>)> {
        let device = answers.scores.device();
        let cross_entropy = CrossEntropyLossConfig::new().init(&device);
        let task = |prediction: &Prediction<B>, labels: &Tensor<B, 1, Int>| {
            let hits =
                prediction.scores.clone().detach().argmax(1).squeeze_dim(1).equal(labels.clone());
            (cross_entropy.forward(prediction.scores.clone(), labels.clone()), hits.float().mean())
        };
        let (answer_loss, q_a) = task(&answers, &batch.answer_labels);
        let (rationale_loss, qa_r) = task(&rationales, &batch.rationale_labels);
        let mut loss = answer_loss.clone() + rationale_loss.clone();
        for auxiliary in [answers.auxiliary_loss, rationales.auxiliary_loss].into_iter().flatten() {
            loss = loss + auxiliary;
        }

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
        if lambda > 0.0 {
            loss = loss + align_loss.clone() * lambda;
        }
        let terms = [loss.clone(), answer_loss, rationale_loss, align_loss, q_a, qa_r];
        Ok((loss, Tensor::cat(terms.map(Tensor::detach).to_vec(), 0)))
    }
}
