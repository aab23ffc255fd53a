//! The loss on the attention maps: alignment, or a control in its place.

use align_losses::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse,
    RankConfig, Similarity,
};
use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::BasicOps;
use vcr_data::batch::Batch;

use crate::settings::{Align, AlignSettings, Criterion};

/// Keeps the logarithm of a weight of 0 finite.
const FLOOR: f64 = 1e-8;

pub enum AttentionLoss<B: Backend> {
    Alignment(AlignmentLoss<Box<dyn Similarity<B>>>, AlignSettings),
    Entropy,
    Evidence,
}

impl<B: Backend> AttentionLoss<B> {
    pub fn new(settings: &AlignSettings, custom: Option<Box<dyn Similarity<B>>>) -> Option<Self> {
        let rank = RankConfig::new()
            .with_alpha(settings.alpha)
            .with_scale_alpha(settings.scale_alpha)
            .with_gain(settings.gain);
        let similarity: Box<dyn Similarity<B>> = match (custom, settings.similarity) {
            (Some(custom), _) => custom,
            (_, Align::None) => return None,
            (_, Align::Entropy) => return Some(Self::Entropy),
            (_, Align::Evidence) => return Some(Self::Evidence),
            (_, Align::Dot) => Box::new(Dot),
            (_, Align::Rank) => Box::new(rank.init()),
            (_, Align::Cosine) => Box::new(Cosine),
            (_, Align::Kl) => Box::new(NegativeKl),
            (_, Align::Mse) => Box::new(NegativeMse),
        };
        let config = AlignmentLossConfig::new()
            .with_temperature(settings.temperature)
            .with_margin((settings.criterion == Criterion::Margin).then_some(settings.margin));
        Some(Self::Alignment(config.init(similarity), settings.clone()))
    }

    /// # Shapes
    ///
    /// - maps: `[batch, choices, maps, objects]`, of the answers and of the rationales
    /// - output: `[1]`
    pub fn forward(&self, maps: [Tensor<B, 4>; 2], batch: &Batch<B>) -> Tensor<B, 1> {
        let [answers, rationales] = maps;
        match self {
            Self::Entropy => (entropy(answers) + entropy(rationales)) / 2.0,
            Self::Evidence => {
                let of_answers = cross_entropy(answers, &batch.answer_labels, &batch.evidence);
                (of_answers + cross_entropy(rationales, &batch.rationale_labels, &batch.evidence))
                    / 2.0
            }
            Self::Alignment(loss, settings) => {
                let mut mask = batch.answers.objects.mask.clone();
                let (mut rationales, mut labels) = (rationales, batch.rationale_labels.clone());
                if settings.shuffle_partner {
                    if mask.dims()[0] == 1 {
                        return Tensor::zeros([1], &mask.device());
                    }
                    mask = mask.clone().bool_and(partners(mask));
                    (rationales, labels) = (partners(rationales), partners(labels));
                }
                if !settings.whole_image {
                    let places = Tensor::arange(0..mask.dims()[1] as i64, &mask.device());
                    mask = mask
                        .clone()
                        .bool_and(places.unsqueeze::<2>().expand(mask.dims()).greater_elem(0));
                }
                let answers = Candidates::new(answers, batch.answer_labels.clone());
                let rationales = Candidates::new(rationales, labels);
                loss.forward(answers, rationales, Some(mask), Reduction::Mean)
            }
        }
    }
}

/// Gives each question the row of the one half a batch further.
fn partners<B: Backend, const D: usize, K: BasicOps<B>>(rows: Tensor<B, D, K>) -> Tensor<B, D, K> {
    let count = rows.dims()[0];
    let half = count / 2;
    Tensor::cat(vec![rows.clone().narrow(0, half, count - half), rows.narrow(0, 0, half)], 0)
}

/// The mean over all choices, so that it knows nothing of the labels.
fn entropy<B: Backend>(maps: Tensor<B, 4>) -> Tensor<B, 1> {
    -(maps.clone() * (maps + FLOOR).log()).sum_dim(3).mean()
}

/// The mean of `−ln Σ c⁺[evidence]`. A question without evidence counts as 0.
fn cross_entropy<B: Backend>(
    maps: Tensor<B, 4>,
    labels: &Tensor<B, 1, Int>,
    evidence: &[Vec<usize>],
) -> Tensor<B, 1> {
    let ([batch, choices, heads, objects], device) = (maps.dims(), maps.device());
    let is_evidence =
        evidence.iter().flat_map(|places| (0..objects).map(|at| f32::from(places.contains(&at))));
    let is_evidence = Tensor::<B, 4>::from_data(
        TensorData::new(is_evidence.collect(), [batch, 1, 1, objects]),
        &device,
    );
    let shape = [batch, choices, 1, 1];
    let places =
        Tensor::arange(0..choices as i64, &device).reshape([1, choices, 1, 1]).expand(shape);
    let is_correct = places.equal(labels.clone().reshape([batch, 1, 1, 1]).expand(shape)).float();
    let has_evidence = is_evidence.clone().sum_dim(3).clamp_max(1.0);
    let on_evidence = (maps * is_evidence).sum_dim(3);
    -((on_evidence + FLOOR).log() * has_evidence * is_correct).sum() / (batch * heads) as f64
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;

    use super::*;

    #[test]
    fn the_controls_follow_their_definitions() {
        let device = Default::default();
        let maps =
            [[[[0.5, 0.5, 0.0]], [[0.0, 0.25, 0.75]]], [[[1.0, 0.0, 0.0]], [[0.0, 1.0, 0.0]]]];
        let maps = Tensor::<Flex, 4>::from_floats(maps, &device);
        let nats = (2_f32.ln() - 0.25 * 0.25_f32.ln() - 0.75 * 0.75_f32.ln()) / 4.0;
        assert!((entropy(maps.clone()).into_scalar() - nats).abs() < 1e-6);
        for (evidence, expected) in [(vec![1], 4_f32.ln() / 2.0), (vec![1, 2], 0.0)] {
            let labels = Tensor::from_ints([1, 0], &device);
            let taught = cross_entropy(maps.clone(), &labels, &[evidence, Vec::new()]);
            assert!((taught.into_scalar() - expected).abs() < 1e-6);
        }
    }

    #[test]
    fn no_question_is_its_own_partner() {
        for count in 2..6 {
            let rows = partners(Tensor::<Flex, 1, Int>::arange(0..count, &Default::default()));
            let mut rows: Vec<i64> = rows.into_data().iter().collect();
            assert!(rows.iter().zip(0..).all(|(&partner, own)| partner != own));
            rows.sort();
            assert_eq!(rows, Vec::from_iter(0..count));
        }
    }
}
