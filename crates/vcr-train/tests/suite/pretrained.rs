//! The full-size presets, on tiny random encoders.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, numbers};

pub const TINY_VANILLA: &str = "--preset vanilla --epochs 1 --set objects.encoder=tiny/resnet \
    --set text.model=tiny/bert --set model.width=8 --set model.head_width=8";

fn tiny_encoders() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../vcr-models/tests/encoders")
}

pub fn with_tiny_encoders() -> Sandbox {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 6 --val 6 --test 3");
    sandbox.copy_in(&tiny_encoders(), "tiny");
    sandbox
}

#[test]
fn stored_word_features_equal_those_that_predict_computes() {
    let sandbox = with_tiny_encoders();
    // The tiny vocabulary lacks the scenes' words, so these make the choices differ.
    let choices = json!([["why"], ["no", [0]], ["the", "cafe"], ["unpacking", "?"]]);
    sandbox.edit_split("val", |records| {
        for record in records {
            record["answer_choices"] = choices.clone();
            record["rationale_choices"][1] = choices[3].clone();
        }
    });
    sandbox.train("run", TINY_VANILLA);
    sandbox.json("eval run --dump stored.jsonl");
    let computed = sandbox.predict();
    for line in sandbox.read("stored.jsonl").lines() {
        let stored: Value = serde_json::from_str(line).unwrap();
        let row = &computed[stored["annot_id"].as_str().unwrap()];
        let given = 4 + 4 * stored["answer_label"].as_u64().unwrap() as usize;
        assert!((row[0] - row[1]).abs() > 1e-4, "the words must matter: {row:?}");
        assert_close(&numbers(&stored["answers"]["probabilities"]), &row[..4], 1e-5);
        assert_close(&numbers(&stored["rationales"]["probabilities"]), &row[given..][..4], 1e-5);
    }

    sandbox.edit_weights("tiny/bert/model.safetensors", |weights| {
        weights.values_mut().for_each(|tensor| tensor.1[0] += 1.0);
    });
    sandbox.refuses("eval run", &["another encoder"]);
}

#[test]
fn the_transformer_starts_from_bert() {
    let sandbox = with_tiny_encoders();
    let options = "--preset uniter --epochs 1 --set objects.encoder=pixels \
        --set text.model=tiny/bert --set optimizer.learning_rate=1e-30";
    sandbox.refuses(&format!("train --data data --out run {options}"), &["model.width", "16"]);
    let sizes = "--set model.width=16 --set model.heads=2 --set model.inner_width=24";
    sandbox.train("run", &format!("{options} {sizes} --set model.layers=3"));

    let bert = sandbox.weights("tiny/bert/model.safetensors");
    let run = sandbox.weights("run/best.safetensors");
    let words = "embeddings.word_embeddings.weight";
    assert!(run[&format!("shared.{words}")].1.starts_with(&bert[words].1));
    // PyTorch stores a linear layer's weight transposed.
    let theirs = &bert["encoder.layer.2.attention.self.key.weight"].1;
    let ours = &run["shared.layers.2.attention.key.weight"].1;
    assert!((0..256).all(|at| ours[at] == theirs[at % 16 * 16 + at / 16]));
}

/// The values that `prepare` stores for the training split, with these options.
fn features(sandbox: &Sandbox, options: &str) -> Vec<Vec<vcr_data::store::f16>> {
    use vcr_data::store::{FeatureStore, Manifest};

    let stores = sandbox.json(&format!("prepare --data data {options}"))["stores"].clone();
    let first_entry = |store: &Value| {
        let folder = sandbox.path(store.as_str().unwrap());
        FeatureStore::open(&folder, &Manifest::read(&folder).unwrap())
            .unwrap()
            .entry(0)
            .unwrap()
            .to_vec()
    };
    stores.as_array().unwrap().iter().map(first_entry).collect()
}

#[test]
fn a_berts_settings_have_defaults_and_nothing_in_its_folder_is_ignored() {
    let sandbox = with_tiny_encoders();
    let options = "--set text.input=features --set text.model=tiny/bert";
    let (expected, config) = (features(&sandbox, options), "tiny/bert/config.json");
    sandbox.edit_json(config, |config| {
        let defaults = ["layer_norm_eps", "model_type", "hidden_act", "initializer_range"];
        config.as_object_mut().unwrap().retain(|key, _| !defaults.contains(&key.as_str()));
    });
    assert!(features(&sandbox, options) == expected);

    let prepare = format!("prepare --data data {options}");
    for (key, value) in [("is_decoder", json!(true)), ("pruned_heads", json!({"0": [1]}))] {
        sandbox.edit_json(config, |config| config[key] = value);
        sandbox.refuses(&prepare, &["config.json", key]);
        sandbox.edit_json(config, |config| config[key] = Value::Null);
    }
    let adapter = "encoder.layer.0.output.adapter.weight";
    sandbox.edit_weights("tiny/bert/model.safetensors", |weights| {
        weights.insert(adapter.into(), (vec![1], vec![1.0]));
    });
    sandbox.refuses(&prepare, &[adapter]);
}

#[test]
fn a_resnet_loads_under_either_names_and_nothing_in_its_folder_is_ignored() {
    let sandbox = with_tiny_encoders();
    let (options, file) = ("--set objects.encoder=tiny/resnet", "tiny/resnet/model.safetensors");
    let (expected, prepare) =
        (features(&sandbox, options), format!("prepare --data data {options}"));
    let renamed = |name: &str| {
        let parts: Vec<_> = name.split('.').collect();
        let index = |part: &str| part[part.len() - 1..].parse::<usize>().unwrap();
        let kind = |is_norm| if is_norm { "normalization" } else { "convolution" };
        let block =
            |stage, block| format!("resnet.encoder.stages.{}.layers.{block}", index(stage) - 1);
        match parts[..] {
            ["fc", end] => format!("classifier.1.{end}"),
            [stem, end] => format!("resnet.embedder.embedder.{}.{end}", kind(stem == "bn1")),
            [stage, at, "downsample", part, end] => {
                format!("{}.shortcut.{}.{end}", block(stage, at), kind(part == "1"))
            }
            [stage, at, part, end] => format!(
                "{}.layer.{}.{}.{end}",
                block(stage, at),
                index(part) - 1,
                kind(part.starts_with("bn"))
            ),
            _ => panic!("{name}"),
        }
    };
    sandbox.edit_weights(file, |weights| {
        *weights = weights.iter().map(|(name, tensor)| (renamed(name), tensor.clone())).collect();
    });
    assert!(features(&sandbox, options) == expected);

    for (name, config, key) in [
        ("config.json", json!({"architecture": "resnetblur50"}), "resnetblur50"),
        ("config.json", json!({"model_type": "resnet", "hidden_act": "silu"}), "hidden_act"),
        ("config.json", json!({"pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}}), "mean"),
        ("preprocessor_config.json", json!({"image_std": [0.5, 0.5, 0.5]}), "image_std"),
    ] {
        sandbox.write(&format!("tiny/resnet/{name}"), config.to_string());
        sandbox.refuses(&prepare, &[name, key, "plain ResNets"]);
        sandbox.remove(&format!("tiny/resnet/{name}"));
    }
    let gate = "layer1.0.se.fc1.weight";
    sandbox.edit_weights(file, |weights| _ = weights.insert(gate.into(), (vec![1], vec![1.0])));
    sandbox.refuses(&prepare, &[gate, "plain ResNets"]);
    sandbox.write(file, "version https://git-lfs.github.com/spec/v1\nsize 102469840\n");
    sandbox.refuses(&prepare, &["git lfs pull"]);
}

#[test]
fn a_study_notices_a_changed_encoder() {
    let sandbox = with_tiny_encoders();
    let study = "study alignment --data data --out study --seeds 1 --set train.epochs=1 --set objects.encoder=tiny/resnet";
    sandbox.json(study);
    sandbox.edit_weights("tiny/resnet/model.safetensors", |weights| {
        weights.get_mut("conv1.weight").unwrap().1[0] += 1.0;
    });
    sandbox.refuses_and_keeps("study", study, &["seed-0", "another encoder"]);
}

#[test]
fn whatever_outlines_would_stop_prepare_check_lists() {
    let sandbox = with_tiny_encoders();
    let (masked, file) = (
        "--set objects.encoder=tiny/resnet --set objects.pooling=mask",
        "data/vcr1images/train/000001.json",
    );
    let prepare = format!("prepare --data data {masked}");
    let expected = sandbox.json(&prepare);
    sandbox.edit_json(file, |metadata| {
        let outlines = metadata["segms"].as_array_mut().unwrap();
        outlines.iter_mut().for_each(|outline| outline[0] = json!(numbers(&outline[0])));
    });
    assert_eq!(sandbox.json(&prepare), expected, "COCO's flat lists are the same outlines");

    sandbox.edit_json(file, |metadata| metadata["segms"][0] = json!({"counts": "run lengths"}));
    for command in ["check --data data", &prepare] {
        sandbox.refuses(command, &["train.jsonl, line 4", "segms[0]"]);
    }
    let log =
        sandbox.log(&format!("train --data data --out run --epochs 1 --skip-invalid {masked}"));
    assert!(log.contains("left out 3 invalid questions of 6"), "{log}");
    assert!(!sandbox.log("prepare --data data --skip-invalid").contains("left out"));
}
