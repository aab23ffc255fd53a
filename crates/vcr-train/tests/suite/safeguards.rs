//! A run never loses work, and never turns a fault into a number.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use align_losses::{Dot, Similarity};
use burn::prelude::*;
use serde_json::Value;
use vcr_train::backend::Cpu;
use vcr_train::{Run, Settings, Training};

use crate::support::{PRESETS, Sandbox, seeded};

#[test]
fn nothing_is_overwritten_unasked() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    sandbox.refuses("train --data data --out run", &["--resume"]);
    sandbox.refuses("train --data data --out data", &["not a run"]);
    sandbox.refuses("scenes --out data", &["not empty"]);
    sandbox.write("mine.csv", "mine");
    sandbox.refuses("predict run --out mine.csv", &["--overwrite"]);
    assert_eq!(sandbox.read("mine.csv"), "mine");
}

#[test]
fn resuming_names_a_changed_setting_or_split() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let resume = "train --data data --out run --resume --epochs 2";
    sandbox.refuses(&format!("{resume} --lambda 7"), &["align.lambda", "7"]);
    let config = sandbox.read("run/config.toml");
    sandbox.write("run/config.toml", config.replace("alpha = 10.0", "alpha = 3.0"));
    sandbox.refuses(resume, &["align.alpha", "was 10.0"]);
    sandbox.write("run/config.toml", config);
    sandbox.edit_split("train", |records| records[0]["question"][0] = "Which".into());
    sandbox.refuses(resume, &["train split"]);
}

#[test]
fn a_nan_weight_is_named() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    sandbox.edit_weights("run/best.safetensors", |weights| {
        weights.get_mut("shared.hidden.weight").unwrap().1[5] = f32::NAN;
    });
    sandbox.refuses("eval run", &["shared.hidden.weight", "NaN"]);
}

#[test]
fn a_checkpoint_without_its_head_is_refused() {
    let sandbox = Sandbox::trained(PRESETS[1]);
    sandbox.edit_weights("run/best.safetensors", |weights| {
        weights.retain(|name, _| !name.contains("head_output"));
    });
    sandbox.refuses("eval run", &["missing", "head_output.weight", "head_output.bias"]);
}

#[test]
fn a_nan_feature_or_a_store_of_other_data_is_named() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let stores = sandbox.json("prepare --data data")["stores"].clone();
    let store = stores[1].as_str().unwrap();

    let shard = format!("{store}/shard-00000.safetensors");
    let mut bytes = std::fs::read(sandbox.path(&shard)).unwrap();
    let last = bytes.len() - 2;
    bytes[last..].fill(0xff);
    sandbox.write(&shard, bytes);
    sandbox.refuses("eval run", &["shard-00000.safetensors", "NaN"]);

    for (key, difference) in [("data", "other data"), ("encoder", "another encoder")] {
        sandbox.edit_json(&format!("{store}/store.json"), |manifest| {
            manifest[format!("{key}_fingerprint")] = "0".into();
        });
        sandbox.refuses("eval run", &[difference]);
    }
}

#[test]
fn cut_questions_are_counted() {
    let sandbox = Sandbox::new();
    sandbox.edit_split("train", |records| records[23]["question"] = vec!["red"; 200].into());
    let log = sandbox.log("train --data data --out run --epochs 1 --set objects.max_objects=4");
    assert!(
        log.contains("cuts the text of 1 of 24") && log.contains("objects of 24 of 24"),
        "{log}"
    );
}

/// Align-Dot, which notes how many objects its maps have.
struct Watching(Arc<Mutex<Vec<usize>>>);

impl Similarity<Cpu> for Watching {
    fn similarity(
        &self,
        p: Tensor<Cpu, 2>,
        t: Tensor<Cpu, 2>,
        mask: Tensor<Cpu, 2, Bool>,
    ) -> Tensor<Cpu, 1> {
        self.0.lock().unwrap().push(p.dims()[1]);
        Dot.similarity(p, t, mask)
    }
}

#[test]
fn the_largest_micro_batch_is_computed_first() {
    let (sandbox, device, seen) =
        (Sandbox::new(), Default::default(), Arc::<Mutex<Vec<_>>>::default());
    // The last image gets 40 objects.
    sandbox.edit_split("train", |records| {
        records[21..].iter_mut().for_each(|record| record["objects"] = vec!["figure"; 40].into());
    });
    sandbox.edit_json("data/vcr1images/train/000007.json", |metadata| {
        metadata["boxes"] = vec![metadata["boxes"][0].clone(); 40].into();
    });
    let _turn = seeded::<Cpu>(&device);
    let mut settings = Settings::preset(PRESETS[0]).unwrap();
    (settings.train.epochs, settings.train.batch) = (1, 1);
    Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings, &device)
        .with_features(sandbox.path("features"))
        .with_similarity(Watching(seen.clone()))
        .run()
        .unwrap();
    // Each pass compares twice, and the first pass is the trial.
    let seen = seen.lock().unwrap();
    assert!(seen.len() == 2 * 25 && seen[0] == 41 && seen[2] < 41, "{seen:?}");
}

/// Align-Dot, but NaN in some steps. The trial of the worst batch counts as step 0.
struct Failing {
    calls: AtomicUsize,
    fails: fn(usize) -> bool,
}

impl Similarity<Cpu> for Failing {
    fn similarity(
        &self,
        maps: Tensor<Cpu, 2>,
        targets: Tensor<Cpu, 2>,
        mask: Tensor<Cpu, 2, Bool>,
    ) -> Tensor<Cpu, 1> {
        let step = self.calls.fetch_add(1, Ordering::Relaxed) / 2;
        Dot.similarity(maps, targets, mask) * if (self.fails)(step) { f32::NAN } else { 1.0 }
    }
}

/// Two epochs of twelve steps.
fn train_failing(sandbox: &Sandbox, lambda: f64, fails: fn(usize) -> bool) -> anyhow::Result<Run> {
    let _turn = seeded::<Cpu>(&Default::default());
    let mut settings = Settings::preset(PRESETS[0])?;
    (settings.train.epochs, settings.train.batch, settings.align.warmup_epochs) = (2, 2, 0.0);
    settings.align.lambda = lambda;
    Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings, &Default::default())
        .with_features(sandbox.path("features"))
        .with_similarity(Failing { calls: AtomicUsize::new(0), fails })
        .run()
}

#[test]
fn a_step_without_a_finite_gradient_is_skipped_and_counted() {
    let sandbox = Sandbox::new();
    train_failing(&sandbox, 1.0, |step| step == 3).unwrap();
    let skipped = |line| serde_json::from_str::<Value>(line).unwrap()["skipped_steps"].clone();
    assert_eq!(sandbox.read("run/metrics.jsonl").lines().map(skipped).collect::<Vec<_>>(), [1, 0]);

    let bytes = std::fs::read(sandbox.path("run/latest.safetensors")).unwrap();
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let note: Value =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["vcr-train"]).unwrap();
    assert_eq!(note["state"]["updates"]["shared.hidden.weight"], 23, "Adam counts only real steps");
}

#[test]
fn a_loss_that_is_not_finite_is_not_logged_as_a_number() {
    let sandbox = Sandbox::new();
    train_failing(&sandbox, 0.0, |step| step == 3).unwrap();
    let is_number =
        |line| serde_json::from_str::<Value>(line).unwrap()["train"]["align_loss"].is_f64();
    assert_eq!(
        Vec::from_iter(sandbox.read("run/metrics.jsonl").lines().map(is_number)),
        [false, true]
    );
}

#[test]
fn a_run_with_its_own_similarity_is_no_seed_of_the_built_in_one() {
    let sandbox = Sandbox::new();
    train_failing(&sandbox, 1.0, |_| false).unwrap();
    sandbox.json("train --data data --out other --config run/config.toml --seed 1");
    assert_eq!(
        sandbox.json("report run other --out page.html")["rows"].as_array().unwrap().len(),
        2
    );
}

#[test]
fn if_that_persists_the_run_stops_with_its_checkpoint_intact() {
    let sandbox = Sandbox::new();
    let error = train_failing(&sandbox, 1.0, |step| step > 12).unwrap_err();
    assert!(error.to_string().contains("not finite"), "{error}");
    let mut epoch: Value = serde_json::from_str(&sandbox.read("run/metrics.jsonl")).unwrap();
    epoch["val"]["unfinished"] = true.into();
    assert_eq!(sandbox.json("eval run"), epoch["val"]);
}
