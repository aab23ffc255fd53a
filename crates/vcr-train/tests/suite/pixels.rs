//! Batches with pixels, a tower that is trained, and Qwen3-VL, on tiny random networks.

use std::path::Path;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use vcr_data::AnnotatedImage;
use vcr_data::batch::TaskInput;
use vcr_models::encoders::ImageEncoder;
use vcr_models::{Backbone, Needs, Prediction};
use vcr_train::backend::Cpu;
use vcr_train::{Settings, Training};

use crate::support::{QWEN, SMOLVLM, Sandbox, VLMS, assert_close, files, seeded};

const TOWER: &str = "--set model.tower_rank=2";
const FROZEN: &str = "--set model.tower_rank=0";

/// Each family with a sandbox, and its training with further options.
fn families() -> impl Iterator<Item = (Sandbox, impl Fn(&Sandbox, &str, &str))> {
    VLMS.into_iter().map(|preset| {
        let train = move |sandbox: &Sandbox, run: &str, options: &str| {
            let epochs = if options.contains("--epochs") { "" } else { "--epochs 1" };
            sandbox.train(run, &format!("--preset {preset} {epochs} {options}"));
        };
        (Sandbox::with_model(preset), train)
    })
}

fn stores(sandbox: &Sandbox) -> usize {
    let is_of_images = |file: &&std::path::PathBuf| {
        let name = file.to_string_lossy();
        name.ends_with("store.json") && (name.starts_with("images-") || name.starts_with("grids-"))
    };
    files(&sandbox.path("features")).keys().filter(is_of_images).count()
}

#[test]
fn a_tower_starts_as_the_frozen_one_and_stores_nothing() {
    for (sandbox, train) in families() {
        train(&sandbox, "run", &format!("--epochs 0 {TOWER}"));
        let from_pixels = sandbox.predict();
        assert_eq!(stores(&sandbox), 0);
        std::fs::remove_dir_all(sandbox.path("run")).unwrap();
        train(&sandbox, "run", &format!("--epochs 0 {FROZEN}"));
        assert_eq!(stores(&sandbox), 1);
        // A store rounds the tokens to f16.
        sandbox.predict().iter().for_each(|(id, row)| assert_close(row, &from_pixels[id], 2e-3));
    }
}

#[test]
fn tokens_that_are_not_stored_give_the_same_weights() {
    for (sandbox, train) in families() {
        let frozen = format!("{FROZEN} --set train.micro_batch=2 --set train.micro_tokens=0");
        train(&sandbox, "unstored", &format!("{frozen} --set text.store_features=false"));
        assert_eq!(stores(&sandbox), 0);
        train(&sandbox, "stored", &frozen);
        assert_eq!(stores(&sandbox), 2);
        assert!(sandbox.weight_gap("stored", "unstored") < 1e-6);
    }
}

#[test]
fn the_tower_and_its_connector_learn_at_their_own_rate() {
    for (sandbox, train) in families() {
        train(&sandbox, "start", &format!("{TOWER} --epochs 0"));
        let rates = "--set optimizer.learning_rate=1e-2 --set optimizer.tower_learning_rate=1e-3";
        train(
            &sandbox,
            "run",
            &format!(
                "{TOWER} {rates} --set train.steps=1 --set schedule.kind=constant --set schedule.warmup_epochs=0"
            ),
        );
        let [before, after] =
            ["start", "run"].map(|run| sandbox.weights(&format!("{run}/best.safetensors")));
        // Adam's first step is as long as its rate.
        for (part, rate) in
            [("adapters", 1e-2), ("tower.adapters", 1e-3), ("tower.connectors", 1e-3)]
        {
            let own = after.iter().filter(|(name, _)| name.starts_with(&format!("shared.{part}")));
            let steps = own.flat_map(|(name, now)| {
                now.1.iter().zip(&before[name].1).map(|(a, b)| (a - b).abs())
            });
            assert_close(&[f64::from(steps.fold(0.0, f32::max)) / rate], &[1.0], 1e-2);
        }
    }
}

#[test]
fn micro_batches_replicas_and_checkpointing_keep_the_towers_update() {
    for (sandbox, train) in families() {
        let plain = "--set optimizer.epsilon=1 --set optimizer.learning_rate=0.5 --set optimizer.tower_learning_rate=0.5 --set train.micro_tokens=0";
        train(
            &sandbox,
            "whole",
            &format!("{TOWER} {plain} --set train.gradient_checkpointing=never"),
        );
        train(&sandbox, "start", &format!("{TOWER} --epochs 0"));
        let step = sandbox.weight_gap("whole", "start");
        for (run, options, share) in [
            ("checkpointed", "--set train.gradient_checkpointing=always", 0.0),
            ("accumulated", "--set train.micro_batch=3", 5e-3),
            ("shared", "--devices 0,1", 5e-3),
        ] {
            train(&sandbox, run, &format!("{TOWER} {plain} {options}"));
            let gap = sandbox.weight_gap("whole", run) / step;
            assert!(gap <= share, "{run}: {gap}");
        }
    }
}

#[test]
fn every_command_sees_the_pixels_and_an_export_has_the_tower() {
    for (sandbox, train) in families() {
        train(&sandbox, "run", &format!("{TOWER} --set train.share_networks=false"));
        let scores = sandbox.json("eval run --images swapped --explain --max-tokens 3");
        assert_ne!(scores["images"]["scores"]["entropy"], scores["entropy"]);
        sandbox.json("export run --out shared --peft");
        let config = sandbox.read("shared/answer/adapter_config.json");
        assert!(config.contains("rank_pattern") && config.contains("modules_to_save"), "{config}");
        let exported = sandbox.weights("shared/rationale/adapter_model.safetensors");
        assert!(exported.keys().any(|name| name.contains("model.vis") && name.contains("lora_B")));
        assert_eq!(sandbox.json("eval shared --data data")["entropy"], scores["entropy"]);

        train(&sandbox, "blind", &format!("{TOWER} --set objects.encoder=none"));
        let scores = sandbox.json("eval blind --images swapped");
        assert_eq!(scores["images"]["scores"]["entropy"], scores["entropy"]);
    }
}

#[test]
fn a_setting_of_the_other_family_or_a_wrong_qwen_is_refused() {
    let train = |preset| format!("train --data data --out run --preset {preset}");
    Sandbox::with_model(SMOLVLM)
        .refuses(&format!("{} --set model.max_pixels=9999", train(SMOLVLM)), &["model.tiles"]);
    let (sandbox, train) = (Sandbox::with_model(QWEN), train(QWEN));
    for (change, word) in
        [("tiles=2", "model.max_pixels"), ("max_pixels=100", "1024"), ("tower_rank=513", "512")]
    {
        sandbox.refuses(&format!("{train} --set model.{change}"), &[word]);
    }
    let original = sandbox.read("qwen/config.json");
    for (from, to, word) in [
        ("\"qwen3_vl\"", "\"qwen3_vl_moe\"", "dense"),
        ("\"mrope_interleaved\": true", "\"mrope_interleaved\": false", "mrope_interleaved"),
        ("\"depth\": 3", "\"depth\": 1", "block that it lacks"),
        ("\"depth\": 3", "\"depth\": 2", "would be ignored"),
        ("\"num_heads\": 2", "\"num_heads\": 8", "multiples of 4"),
        ("\"spatial_merge_size\": 2", "\"spatial_merge_size\": 0", "sizes from 1"),
        ("\"tie_word_embeddings\": true", "\"tie_word_embeddings\": false", "lm_head"),
    ] {
        sandbox.write("qwen/config.json", original.replace(from, to));
        sandbox.refuses(&train, &[word]);
    }
}

/// An image's first pixel, or nothing if it is broken.
struct Corner {
    is_broken: bool,
}

impl ImageEncoder for Corner {
    fn dims(&self) -> [usize; 2] {
        [1, 3]
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let bytes = |image: &AnnotatedImage| image.pixels[(0, 0)].0.map(f32::from).into();
        images.iter().filter(|_| !self.is_broken).map(bytes).collect()
    }
}

#[derive(Module, Debug)]
struct Own<B: Backend> {
    eye: Linear<B>,
}

impl<B: Backend> Backbone<B> for Own<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        Prediction::new(
            self.eye.forward(input.image_inputs["corner"].clone().flatten::<2>(1, 2) / 255.0),
        )
    }
}

#[test]
fn a_backbone_of_ones_own_can_ask_for_pixels() {
    let (sandbox, device) = (Sandbox::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    let train = |run: &str, is_broken| {
        let settings = Settings::preset("scenes-vanilla")?
            .with("train.epochs", "1")?
            .with("align.similarity", "none")?;
        let build = |_: &_, _: &Path| Ok(Own::<Cpu> { eye: LinearConfig::new(3, 4).init(&device) });
        Training::<Cpu>::new(sandbox.path("data"), sandbox.path(run), settings, &device)
            .with_features(sandbox.path("features"))
            .run_declared(Needs::default().with_pixels("corner", Corner { is_broken }), build)
    };
    assert_eq!(train("run", false).unwrap().validation_scores().unwrap().questions, 12);
    assert_eq!(stores(&sandbox), 0);
    let error = format!("{:#}", train("broken", true).err().unwrap());
    assert!(error.contains("`corner` must return"), "{error}");
}
