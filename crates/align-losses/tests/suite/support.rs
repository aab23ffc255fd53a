//! Seeded lists, and each loss's value and gradient on them.

use align_losses::{
    ApproxMrrLossConfig, ApproxNdcgLossConfig, Gain, ListMleLossConfig, NdcgConfig,
    PairwiseHingeLossConfig, PairwiseLogisticLossConfig, RankingLoss, SoftmaxLossConfig,
};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

pub type Cpu = burn::backend::Autodiff<burn_flex::Flex>;

pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Those whose gradient is the derivative of their value.
pub fn differentiable_losses() -> Vec<RankingLoss> {
    let ndcg = NdcgConfig::new();
    vec![
        ApproxNdcgLossConfig::new().init(),
        ApproxNdcgLossConfig::new().with_alpha(1.0).with_gain(Gain::Exp).init(),
        ApproxMrrLossConfig::new().with_alpha(2.0).init(),
        ListMleLossConfig::new().init(),
        SoftmaxLossConfig::new().init(),
        PairwiseLogisticLossConfig::new().init(),
        PairwiseHingeLossConfig::new().init(),
        PairwiseLogisticLossConfig::new().with_lambda_rank(Some(ndcg.clone())).init(),
        PairwiseHingeLossConfig::new().with_lambda_rank(Some(ndcg.with_top(Some(3)))).init(),
    ]
}

pub fn all_losses() -> Vec<RankingLoss> {
    let top = ApproxNdcgLossConfig::new().with_alpha(2.0).with_top(Some(4)).init();
    [differentiable_losses(), vec![top]].concat()
}

/// Row-major `[lists, items]`.
#[derive(Clone, Debug)]
pub struct Lists {
    pub items: usize,
    pub scores: Vec<f32>,
    pub labels: Vec<f32>,
    pub mask: Vec<bool>,
}

impl Lists {
    pub fn one(scores: &[f32], labels: &[f32]) -> Self {
        let items = scores.len();
        Self { items, scores: scores.into(), labels: labels.into(), mask: vec![true; items] }
    }

    /// Four lists without ties: a full one, one padded at its end, one with gaps, and an empty one.
    pub fn random(seed: u64, items: usize, spread: f32) -> Self {
        let rng = &mut rng(seed);
        let (all, length) = (0..4 * items, rng.random_range(1..=items));
        let is_real =
            |at: usize| [true, at % items < length, rng.random_bool(0.7), false][at / items];
        Self {
            items,
            mask: all.clone().map(is_real).collect(),
            scores: all.clone().map(|_| rng.random_range(-spread..spread)).collect(),
            labels: all.map(|_| rng.random_range(-0.5..3.0)).collect(),
        }
    }

    /// Takes each list's items from these places, where `None` is padding that holds `filler`.
    pub fn rearranged(&self, places: &[Option<usize>], filler: f32) -> Self {
        Self {
            items: places.len(),
            scores: rearrange(&self.scores, self.items, places, filler),
            labels: rearrange(&self.labels, self.items, places, filler),
            mask: rearrange(&self.mask, self.items, places, false),
        }
    }

    pub fn tensors<B: Backend>(&self) -> (Tensor<B, 2>, Tensor<B, 2>, Option<Tensor<B, 2, Bool>>) {
        let shape = [self.mask.len() / self.items, self.items];
        let mask =
            Tensor::from_data(TensorData::new(self.mask.clone(), shape), &Default::default());
        (tensor(&self.scores, shape), tensor(&self.labels, shape), Some(mask))
    }

    pub fn outcome<B: AutodiffBackend>(&self, loss: &RankingLoss) -> Outcome {
        let (scores, labels, mask) = self.tensors::<B>();
        let scores = scores.require_grad();
        Outcome::of(loss.forward_no_reduction(scores.clone(), labels, mask), &[scores])
    }
}

pub fn rearrange<T: Copy>(rows: &[T], width: usize, places: &[Option<usize>], filler: T) -> Vec<T> {
    let row = |row: &[T]| -> Vec<_> {
        places.iter().map(|place| place.map_or(filler, |at| row[at])).collect()
    };
    rows.chunks(width).flat_map(row).collect()
}

pub fn tensor<B: Backend, const D: usize>(values: &[f32], shape: [usize; D]) -> Tensor<B, D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), &Default::default())
}

pub fn host<B: Backend, const D: usize>(values: Tensor<B, D>) -> Vec<f32> {
    values.into_data().iter().collect()
}

#[derive(Debug)]
pub struct Outcome {
    pub values: Vec<f32>,
    /// Of [`weighted_sum`], for one input after the other.
    pub gradient: Vec<f32>,
}

/// Unequal weights, so that a backward pass that ignores its upstream gradient is found out.
pub fn weighted_sum<B: Backend>(values: Tensor<B, 1>) -> Tensor<B, 1> {
    let count = values.dims()[0];
    let weights: Vec<_> = (0..count).map(|index| 1.0 + (index % 5) as f32).collect();
    (tensor::<B, 1>(&weights, [count]).cast(values.dtype()) * values).sum()
}

impl Outcome {
    pub fn of<B: AutodiffBackend, const D: usize>(
        values: Tensor<B, 1>,
        inputs: &[Tensor<B, D>],
    ) -> Self {
        let gradients = weighted_sum(values.clone()).backward();
        let gradient = inputs.iter().flat_map(|input| host(input.grad(&gradients).unwrap()));
        Self { values: host(values), gradient: gradient.collect() }
    }

    #[track_caller]
    pub fn assert_equals(&self, expected: &Self, context: impl std::fmt::Debug) {
        assert_close(&self.values, &expected.values, 1e-4, &context);
        assert_close(&self.gradient, &expected.gradient, 1e-3, &context);
    }
}

/// `tolerance` is a share of the largest expected magnitude.
#[track_caller]
pub fn assert_close(
    found: &[f32],
    expected: &[f32],
    tolerance: f32,
    context: impl std::fmt::Debug,
) {
    assert_eq!(found.len(), expected.len());
    let bound = 1e-6 + tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= bound,
            "{found} is not {expected} at {index}: {context:?}"
        );
    }
}

/// Compares `gradient` with the slope of `value` along `direction`, in f64 on the CPU.
#[track_caller]
pub fn assert_is_derivative<const D: usize>(
    gradient: &[f32],
    (point, direction): (Tensor<burn_flex::Flex, D>, &[f32]),
    value: impl Fn(Tensor<burn_flex::Flex, D>) -> Tensor<burn_flex::Flex, 1>,
    context: impl std::fmt::Debug,
) {
    const STEP: f64 = 1e-7;
    let step = tensor(direction, point.dims()).cast(burn::tensor::DType::F64) * STEP;
    let point = point.cast(burn::tensor::DType::F64);
    let change = weighted_sum(value(point.clone() + step.clone()) - value(point - step));
    let slope = host(change / (2.0 * STEP))[0];
    let terms = gradient.iter().zip(direction).map(|(gradient, direction)| gradient * direction);
    let (found, size) = (terms.clone().sum::<f32>(), terms.map(f32::abs).sum::<f32>());
    assert!(
        size > 0.0 && (found - slope).abs() <= 1e-4 * size,
        "{found} is not {slope}: {context:?}"
    );
}
