//! A GPU backend computes what the CPU does. A software Vulkan device is enough for WGPU.

use align_losses::RankConfig;
use burn::backend::Autodiff;
use burn::module::{ModuleVisitor, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{GradientsParams, Optimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_store::ModuleSnapshot;
use vcr_data::batch::Examples;
use vcr_models::{Backbone, Model};
use vcr_train::Settings;
use vcr_train::backend::Cpu;

use crate::alignment::alignment_loss;
use crate::pretrained::{TINY_VANILLA, with_tiny_encoders};
use crate::support::{PRESETS, Sandbox, assert_close, seeded};

struct Gradients<'a>(&'a GradientsParams, Vec<Vec<f64>>);

impl<B: AutodiffBackend> ModuleVisitor<B> for Gradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        // The last layer's key bias is never used: a softmax does not see it.
        let gradient = self.0.get::<B::InnerBackend, D>(param.id);
        self.1.push(gradient.map_or_else(Vec::new, |values| values.into_data().iter().collect()));
    }
}

/// For each of three steps, the logits and then every parameter's gradient.
fn steps<B: AutodiffBackend>(mut model: Model<B>, examples: &Examples) -> Vec<Vec<Vec<f64>>> {
    let (device, mut optimizer) = (Default::default(), SgdConfig::new().init());
    let batch = examples.batch::<B>(&[0, 3, 6], &device).unwrap();
    let mut steps = Vec::new();
    for _ in 0..3 {
        let logits = [&batch.answers, &batch.rationales].map(|task| model.forward(task).scores);
        let logits = Tensor::cat(logits.to_vec(), 0);
        let labels =
            Tensor::cat(vec![batch.answer_labels.clone(), batch.rationale_labels.clone()], 0);
        let mut loss = CrossEntropyLossConfig::new().init(&device).forward(logits.clone(), labels);
        if !matches!(model, Model::TabVcr(_)) {
            loss = loss + alignment_loss(&model, &batch, RankConfig::new().init());
        }
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        let mut values = Gradients(&gradients, vec![logits.into_data().iter().collect()]);
        model.visit(&mut values);
        steps.push(values.1);
        model = optimizer.step(0.01, model, gradients);
    }
    steps
}

fn matches_the_cpu<B: AutodiffBackend>(tolerance: f64) {
    let examples = Sandbox::new().examples();
    // VILLA's network is UNITER's.
    for preset in PRESETS.into_iter().filter(|&preset| preset != "scenes-villa") {
        let _turn = seeded::<Cpu>(&Default::default());
        let config = Settings::preset(preset).unwrap().model;
        let on_cpu =
            config.init::<Cpu>("".as_ref(), &examples.shape(), &Default::default()).unwrap();
        let mut on_gpu =
            config.init::<B>("".as_ref(), &examples.shape(), &Default::default()).unwrap();
        assert!(on_gpu.apply(on_cpu.collect(None, None, true), None, None, true).is_success());

        let (expected, found) = (steps(on_cpu, &examples), steps(on_gpu, &examples));
        for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            // A bias that shifts all of a softmax's inputs has a gradient of pure rounding.
            assert_close(found, expected, tolerance * (largest + 1e-3));
        }
    }
}

fn trains_runs_that_the_cpu_opens(backend: &str, tolerance: f64) {
    let sandbox = with_tiny_encoders();
    for (run, options) in [("vanilla", TINY_VANILLA), ("villa", "--preset scenes-villa --epochs 1")]
    {
        let on_gpu = sandbox.train(run, &format!("{options} --backend {backend}"));
        // Its own features, so that the encoders are compared too.
        let on_cpu = sandbox.json(&format!("eval {run} --features cpu-features"));
        let numbers = |scores: &serde_json::Value| {
            ["agreement", "entropy", "whole_image"].map(|key| scores[key].as_f64().unwrap())
        };
        assert_close(&numbers(&on_gpu), &numbers(&on_cpu), tolerance);
    }
}

#[test]
#[cfg(feature = "wgpu")]
fn wgpu_matches_the_cpu() {
    matches_the_cpu::<Autodiff<burn::backend::Wgpu>>(1e-3);
}

#[test]
#[cfg(feature = "wgpu")]
fn wgpu_trains_runs_that_the_cpu_opens() {
    trains_runs_that_the_cpu_opens("wgpu", 1e-3);
}

/// WGPU's default device and its software one stand in for two cards.
#[test]
#[cfg(feature = "wgpu")]
fn wgpu_replicas_make_the_update_of_one_device() {
    use burn::backend::wgpu::{Wgpu, WgpuDevice};

    let sandbox = Sandbox::new();
    let changes = [
        ("train.epochs", "1"),
        ("train.batch", "8"),
        ("optimizer.epsilon", "1"),
        ("model.dropout", "0"),
        ("model.object_dropout", "0"),
    ];
    let settings =
        changes.iter().fold(Settings::preset(PRESETS[0]).unwrap(), |all, (key, value)| {
            all.with(key, value).unwrap()
        });
    for (run, rate, replicas) in
        [("one", "0.5", &[][..]), ("two", "0.5", &[WgpuDevice::Cpu]), ("start", "1e-9", &[])]
    {
        let _turn = seeded::<Wgpu>(&Default::default());
        let settings = settings.clone().with("optimizer.learning_rate", rate).unwrap();
        vcr_train::Training::<Autodiff<Wgpu>>::new(
            sandbox.path("data"),
            sandbox.path(run),
            settings,
            &Default::default(),
        )
        .with_features(sandbox.path("features"))
        .with_replicas(replicas)
        .run()
        .unwrap();
    }
    assert!(sandbox.weight_gap("one", "two") < 1e-3 * sandbox.weight_gap("one", "start"));
}

/// CUDA's products may use TF32, which has ten bits of mantissa.
#[test]
#[cfg(feature = "cuda")]
fn cuda_matches_the_cpu() {
    matches_the_cpu::<Autodiff<burn::backend::Cuda>>(2e-2);
}

#[test]
#[cfg(feature = "cuda")]
fn cuda_trains_runs_that_the_cpu_opens() {
    trains_runs_that_the_cpu_opens("cuda", 2e-2);
}
