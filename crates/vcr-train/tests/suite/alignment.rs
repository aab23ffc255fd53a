//! The alignment loss really trains each model's attention.

use align_losses::{AlignmentLossConfig, Candidates, Dot, RankConfig, Similarity};
use burn::nn::loss::Reduction;
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn_flex::Flex;
use burn_store::ModuleSnapshot;
use vcr_data::batch::{Batch, TaskInput};
use vcr_models::{Backbone, Model};
use vcr_train::Settings;
use vcr_train::backend::Cpu;

use crate::support::{ALIGNED, PRESETS, Sandbox, seeded};

pub fn alignment_loss<B: Backend>(
    model: &Model<B>,
    batch: &Batch<B>,
    similarity: impl Similarity<B>,
) -> Tensor<B, 1> {
    let task = |input: &TaskInput<B>, labels: &Tensor<B, 1, Int>| {
        Candidates::new(model.forward(input).maps.unwrap(), labels.clone())
    };
    AlignmentLossConfig::new().init(similarity).forward(
        task(&batch.answers, &batch.answer_labels),
        task(&batch.rationales, &batch.rationale_labels),
        Some(batch.answers.objects.mask.clone()),
        Reduction::Mean,
    )
}

fn trains_attention_alone(similarity: impl Similarity<Cpu> + Clone) {
    let (examples, device) = (Sandbox::new().examples(), Default::default());
    let batch = examples.batch::<Cpu>(&[0, 3, 6, 9, 12, 15], &device).unwrap();
    let is_attention = |path: &str| {
        path.ends_with("weight")
            && ["reattention", "object_attention", "query", "key"]
                .iter()
                .any(|part| path.contains(part))
    };
    for preset in ALIGNED {
        let _turn = seeded::<Cpu>(&device);
        let config = Settings::preset(preset).unwrap().model;
        let mut model = config.init::<Cpu>("".as_ref(), &examples.shape(), &device).unwrap();
        let mut attention = model.collect(None, None, true);
        attention.retain(|tensor| is_attention(&tensor.full_path()));
        assert!(!attention.is_empty());

        let mut optimizer = AdamConfig::new().init();
        let mut losses = Vec::new();
        for step in 0..30 {
            let loss = alignment_loss(&model, &batch, similarity.clone());
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            for tensor in attention.iter().filter(|_| step == 0) {
                let gradient = gradients.get::<Flex, 2>(tensor.tensor_id.unwrap()).unwrap();
                assert!(gradient.abs().max().into_scalar() > 1e-8, "{}", tensor.full_path());
            }
            losses.push(loss.into_scalar());
            model = optimizer.step(3e-3, model, gradients);
        }
        assert!(losses[29] < 0.8 * losses[0], "{preset}: {losses:?}");
    }
}

#[test]
fn dot_alone_reaches_the_attention_weights_and_falls() {
    trains_attention_alone(Dot);
}

#[test]
fn rank_alone_reaches_the_attention_weights_and_falls() {
    trains_attention_alone(RankConfig::new().init());
}

#[test]
fn lambda_zero_equals_no_alignment() {
    for preset in ALIGNED {
        let sandbox = Sandbox::new();
        let weights = |run: &str, options: &str| {
            sandbox.train(run, &format!("--preset {preset} --epochs 1 {options}"));
            sandbox.weights(&format!("{run}/latest.safetensors"))
        };
        let none = weights("none", "--align none");
        assert!(weights("zero", "--align rank --lambda 0") == none, "{preset}");
        assert!(weights("one", "--align rank --lambda 1") != none, "{preset}");
    }
}

#[test]
fn a_delayed_run_is_unaligned_until_its_delay_ends() {
    let sandbox = Sandbox::new();
    let train = |run: &str, options: &str| {
        let log =
            sandbox.log(&format!("train --data data --out {run} --preset scenes-uniter {options}"));
        (log, sandbox.weights(&format!("{run}/latest.safetensors")))
    };
    let (_, none) = train("none", "--epochs 2 --align none");
    let (log, never) = train("never", "--epochs 2 --set align.delay_epochs=2");
    assert!(never == none);
    assert!(log.contains("before alignment began") && !log.contains("chance"), "{log}");
    assert!(train("late", "--epochs 2 --set align.delay_epochs=1").1 != none);
}

#[test]
fn the_best_checkpoint_is_never_from_before_alignment_began() {
    let sandbox = Sandbox::new();
    // At this rate no epoch is better than the first.
    let options = "--preset scenes-uniter --epochs 5 --set optimizer.learning_rate=1e-12 --set train.patience=1";
    sandbox.train("run", &format!("{options} --set align.delay_epochs=2"));
    assert_eq!(sandbox.lines("run/metrics.jsonl").len(), 4);
    for _with_and_without_the_latest in 0..2 {
        sandbox.json("report run --out page.html --overwrite");
        assert!(sandbox.read("page.html").contains("3 of 5"));
        _ = std::fs::remove_file(sandbox.path("run/latest.safetensors"));
    }
}

#[test]
fn maps_sum_to_one_and_are_zero_on_padding() {
    let (examples, device) = (Sandbox::new().examples(), Default::default());
    let batch = examples.batch::<Flex>(&[0, 3, 6, 9, 12, 15], &device).unwrap();
    let counts = &batch.answers.objects.counts;
    assert!(counts.iter().any(|count| *count != counts[0]));
    for (preset, key, value, is_uniform) in [
        (PRESETS[0], "model.attention", "full", false),
        (PRESETS[0], "model.attention", "no-token-wise", false),
        (PRESETS[0], "model.attention", "all-means", true),
        (PRESETS[1], "model.maps", "last", false),
        (PRESETS[1], "model.maps", "all", false),
        (PRESETS[1], "model.mark_regions", "false", false),
        (PRESETS[1], "model.tag_grounding", "false", false),
        ("scenes-vl-bert", "model.maps", "all", false),
        ("scenes-r2c", "model.layers", "2", false),
    ] {
        let _turn = seeded::<Flex>(&device);
        let config = Settings::preset(preset).unwrap().with(key, value).unwrap().model;
        let model = config.init::<Flex>("".as_ref(), &examples.shape(), &device).unwrap();
        let maps = model.forward(&batch.rationales).maps.unwrap();
        let [_, choices, per_choice, objects] = maps.dims();
        assert_eq!(per_choice > 1, value == "all");
        let maps: Vec<f32> = maps.into_data().into_vec().unwrap();
        for (row, map) in maps.chunks(objects).enumerate() {
            let (real, padding) = map.split_at(counts[row / choices / per_choice]);
            assert!((real.iter().sum::<f32>() - 1.0).abs() < 1e-5);
            assert!(padding.iter().all(|&weight| weight == 0.0));
            assert_eq!(real.iter().all(|weight| (weight - real[0]).abs() < 1e-6), is_uniform);
        }
    }
}

#[test]
fn every_similarity_and_criterion_is_a_setting() {
    let sandbox = Sandbox::new();
    let mut seen = Vec::new();
    for (index, options) in [
        "--align dot",
        "--align dot --set align.whole_image=false",
        "--align dot --set align.shuffle_partner=true",
        "--align rank",
        "--align cosine",
        "--align kl",
        "--align mse",
        "--align kl --set align.criterion=margin",
        "--align rank --set align.scale_alpha=true",
        "--align rank --set align.gain=exp",
        "--align rank --set model.maps=all",
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.train(&index.to_string(), &format!("--preset scenes-uniter --epochs 1 {options}"));
        let weights = sandbox.weights(&format!("{index}/latest.safetensors"));
        assert!(!seen.contains(&weights), "{options} changes nothing");
        seen.push(weights);
    }
}
