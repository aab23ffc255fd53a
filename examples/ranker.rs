//! Trains a small ranker with the smoothed NDCG. It needs only `burn`, `burn-flex` and
//! `align-losses`, so it can be copied into a project of your own.
//!
//! ```sh
//! cargo run --release -p examples --example ranker
//! cargo run --release -p examples --example ranker --features wgpu
//! ```

use align_losses::{ApproxNdcgLossConfig, NdcgConfig};
use burn::backend::Autodiff;
use burn::nn::loss::Reduction;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use burn::tensor::backend::AutodiffBackend;

#[cfg(feature = "wgpu")]
type Chosen = Autodiff<burn::backend::Wgpu>;
#[cfg(not(feature = "wgpu"))]
type Chosen = Autodiff<burn_flex::Flex>;

const QUERIES: usize = 32;
const DOCUMENTS: usize = 24;
const FEATURES: usize = 4;

#[derive(Module, Debug)]
struct Ranker<B: Backend> {
    hidden: Linear<B>,
    output: Linear<B>,
}

impl<B: Backend> Ranker<B> {
    fn forward(&self, features: Tensor<B, 2>) -> Tensor<B, 2> {
        // Under `Fusion` with autotuning, Burn 0.21 can get a product with one column wrong.
        let terms = relu(self.hidden.forward(features)) * self.output.weight.val().transpose();
        terms.sum_dim(1).reshape([QUERIES, DOCUMENTS])
    }
}

/// Random documents with their relevance, from 0 to 4. About a fifth of them are padding.
fn batch<B: Backend>(device: &B::Device) -> (Tensor<B, 2>, Tensor<B, 2>, Tensor<B, 2, Bool>) {
    let features =
        Tensor::random([QUERIES * DOCUMENTS, FEATURES], Distribution::Normal(0.0, 1.0), device);
    let feature = |index| features.clone().narrow(1, index, 1).reshape([QUERIES, DOCUMENTS]);
    let labels = (feature(0).abs() * 2.0 - feature(1)).round().clamp(0.0, 4.0);
    let mask = feature(3).lower_elem(0.85);
    (features, labels, mask)
}

/// Returns the NDCG@5 of unseen queries before and after training.
fn train<B: AutodiffBackend>(device: &B::Device) -> [f32; 2] {
    B::seed(device, 0);
    let mut ranker = Ranker::<B> {
        hidden: LinearConfig::new(FEATURES, 16).init(device),
        output: LinearConfig::new(16, 1).with_bias(false).init(device),
    };
    let (features, labels, mask) = batch::<B>(device);
    let metric = NdcgConfig::new().with_top(Some(5)).init();
    let evaluate = |ranker: &Ranker<B>| {
        let scores = ranker.forward(features.clone());
        metric
            .forward(scores, labels.clone(), Some(mask.clone()), Reduction::Mean)
            .into_scalar()
            .elem()
    };

    let before = evaluate(&ranker);
    let (loss, mut optimizer) = (ApproxNdcgLossConfig::new().init(), AdamConfig::new().init());
    for _ in 0..100 {
        let (features, labels, mask) = batch::<B>(device);
        let value = loss.forward(ranker.forward(features), labels, Some(mask), Reduction::Mean);
        let gradients = GradientsParams::from_grads(value.backward(), &ranker);
        ranker = optimizer.step(0.02, ranker, gradients);
    }
    [before, evaluate(&ranker)]
}

fn main() {
    let [before, after] = train::<Chosen>(&Default::default());
    println!("{:?}: NDCG@5 rose from {before:.3} to {after:.3}", align_losses::path::<Chosen>());
}

#[test]
fn the_ranker_learns_on_wgpu_or_the_cpu() {
    let [before, after] = train::<Chosen>(&Default::default());
    assert!(before < 0.9 && after > 0.97, "{before} to {after}");
}
