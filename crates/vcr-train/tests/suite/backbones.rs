//! Every backbone trains, on computed and on imported features.

use std::path::Path;
use std::sync::Mutex;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_flex::Flex;
use serde_json::Value;
use vcr_data::batch::{Objects, TaskInput};
use vcr_models::{Backbone, Prediction, masked_softmax};
use vcr_train::backend::Cpu;
use vcr_train::{Settings, Training};

use crate::support::{ALIGNED, PRESETS, Sandbox, seeded};

#[test]
fn each_with_attention_trains_under_every_similarity() {
    let sandbox = Sandbox::new();
    for preset in ALIGNED {
        let train = |similarity: &str| {
            let run = format!("{preset}-{similarity}");
            sandbox.train(&run, &format!("--preset {preset} --epochs 1 --align {similarity}"));
            let epoch: Value =
                serde_json::from_str(&sandbox.read(&format!("{run}/metrics.jsonl"))).unwrap();
            assert_eq!(epoch["skipped_steps"], 0, "{run}");
            run
        };
        let baseline = train("none");
        for similarity in ["dot", "rank", "cosine", "kl", "mse"] {
            assert!(
                sandbox.weight_gap(&train(similarity), &baseline) > 1e-4,
                "{preset}: {similarity}"
            );
        }
    }
    sandbox.refuses(
        "train --data data --out run --preset scenes-tab-vcr --align dot",
        &["no attention"],
    );
}

#[test]
fn the_study_sets_each_against_itself_without_alignment() {
    let sandbox = Sandbox::new();
    let findings =
        sandbox.json("study backbones --data data --out study --seeds 1 --set train.epochs=1");
    assert_eq!(findings["trained"], 2 * PRESETS.len() - 1);
    let rows = findings["rows"].as_array().unwrap();
    let row = |name: &str| rows.iter().find(|row| row["variant"] == name).unwrap();
    let q_a = |name: &str| row(name)["scores"]["q_a"]["mean"].as_f64().unwrap();
    let pairs = ["vanilla", "R2C", "UNITER", "VILLA", "VL-BERT"]
        .map(|name| (format!("{name} + GIST"), name));
    for (name, baseline) in pairs.into_iter().chain([("vanilla".into(), "TAB-VCR")]) {
        let difference = row(&name)["differences"]["q_a"]["mean"].as_f64().unwrap();
        assert!((difference - (q_a(&name) - q_a(baseline))).abs() < 1e-9, "{name}");
    }
    assert!(row("UNITER")["differences"]["q_a"].is_null());
}

const TINY: &str = "--epochs 1 --set text.model=data --set model.width=8 --set model.head_width=8";

fn with_published_files() -> Sandbox {
    let sandbox = Sandbox::empty();
    sandbox.copy_in(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../vcr-data/tests/import/fixtures"),
        ".",
    );
    std::fs::rename(sandbox.path("dataset"), sandbox.path("data")).unwrap();
    sandbox
}

fn import_tab_vcr(sandbox: &Sandbox, split: &str) {
    let target = format!("--data data --split {split}");
    sandbox.json(&format!(
        "import tab-vcr {target} --attributes tab-vcr/attribute_features_{split}.h5 \
         --new-tags tab-vcr/new_tag_features_{split}.h5 --matches tab-vcr/{split}_pickles_first_sense_match"
    ));
    sandbox.json(&format!(
        "import r2c {target} --answers r2c/bert_da_answer_{split}.h5 --rationales r2c/bert_da_rationale_{split}.h5"
    ));
}

#[test]
fn the_paper_presets_train_and_predict_on_imported_features() {
    let sandbox = with_published_files();
    let train = format!("train --data data --out run --preset paper-vanilla {TINY}");
    sandbox.refuses(&train, &["no regions imported as `tab-vcr`", "--split train"]);
    ["train", "val", "test"].into_iter().for_each(|split| import_tab_vcr(&sandbox, split));

    for preset in ["paper-vanilla", "paper-tab-vcr"] {
        let scores = sandbox.train(preset, &format!("--preset {preset} {TINY}"));
        assert_eq!(sandbox.json(&format!("eval {preset}")), scores);
        assert_eq!(sandbox.json(&format!("predict {preset} --out {preset}.csv"))["questions"], 2);
    }
    sandbox.refuses("predict paper-vanilla --split val --out val.csv", &["correct answer only"]);
    sandbox.json("report paper-vanilla paper-tab-vcr --out report.html");

    // TAB-VCR sees a detection only through a new tag.
    let without = |run: &str, options: &str| {
        let plain = "--set model.dropout=0 --set model.object_dropout=0";
        sandbox.train(run, &format!("--preset paper-tab-vcr {TINY} {plain} {options}"));
    };
    without("tags", "");
    without("no-tags", "--set objects.new_tags=false");
    without("no-detections", "--set objects.new_tags=false --set objects.detections=0");
    assert!(
        sandbox.weight_gap("tags", "no-tags")
            > 10.0 * sandbox.weight_gap("no-tags", "no-detections") + 1e-5
    );
}

#[test]
fn detections_follow_the_annotated_objects_in_a_map() {
    let sandbox = with_published_files();
    for split in ["train", "val"] {
        sandbox.json(&format!(
            "import bottom-up --data data --split {split} --annotated bottom-up/annotated --detections bottom-up/detections"
        ));
    }
    let record: Value =
        serde_json::from_str(sandbox.read("data/val.jsonl").lines().next().unwrap()).unwrap();
    let annotated = record["objects"].as_array().unwrap().len();
    for (index, preset) in ALIGNED.into_iter().enumerate() {
        let (most, detections) = (1 + index % 2, 2);
        sandbox.train(
            preset,
            &format!(
                "--preset {preset} --epochs 1 --set objects.encoder=imported:bottom-up \
             --set objects.detections={detections} --set objects.max_objects={most}"
            ),
        );
        sandbox.json(&format!("eval {preset} --faithfulness --dump {preset}.jsonl"));
        let first: Value =
            serde_json::from_str(sandbox.read(&format!("{preset}.jsonl")).lines().next().unwrap())
                .unwrap();
        let map = crate::support::numbers(&first["answers"]["maps"][0]);
        assert_eq!(map.len(), 1 + annotated.min(most) + detections, "{preset}");
        assert!((map.iter().sum::<f64>() - 1.0).abs() < 1e-5, "{preset}");
    }
}

#[test]
fn faithfulness_hides_no_detection() {
    let sandbox = with_published_files();
    for split in ["train", "val"] {
        sandbox.json(&format!(
            "import bottom-up --data data --split {split} --annotated bottom-up/annotated --detections bottom-up/detections"
        ));
    }
    let settings = Settings::preset(PRESETS[0]).unwrap();
    let settings = [
        ("objects.encoder", "imported:bottom-up"),
        ("objects.detections", "9"),
        ("train.epochs", "1"),
    ]
    .into_iter()
    .fold(settings, |settings, (key, value)| settings.with(key, value).unwrap());
    let (device, _turn) = (Default::default(), seeded::<Cpu>(&Default::default()));
    let run = Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings, &device)
        .with_features(sandbox.path("features"))
        .run_with(|_| Ok(Stare { layer: LinearConfig::new(1, 1).init::<Cpu>(&device) }))
        .unwrap();
    let build = |_: &_| Ok(Stare { layer: LinearConfig::new(1, 1).init::<Flex>(&device) });
    let trained = run.load_with(&device, build).unwrap();
    DETECTIONS_SEEN.lock().unwrap().clear();
    trained.judge_reasoning(&run.source("val")).unwrap();
    let seen = DETECTIONS_SEEN.lock().unwrap();
    assert!(seen[0] > 0 && seen.iter().all(|&count| count == seen[0]), "{seen:?}");
}

/// For each question of each pass.
static DETECTIONS_SEEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Attends most to the last object, which is a detection.
#[derive(Module, Debug)]
struct Stare<B: Backend> {
    layer: Linear<B>,
}

impl<B: Backend> Backbone<B> for Stare<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let (Objects { counts, classes, mask, .. }, device) = (&input.objects, input.device());
        let detections = counts.iter().zip(classes).map(|(all, annotated)| all - annotated.len());
        DETECTIONS_SEEN.lock().unwrap().extend(detections);
        let ([batch, choices], most) = (input.dims(), mask.dims()[1]);
        let places =
            Tensor::arange(0..most as i64, &device).float().expand([batch, choices, 1, most]);
        let scores = self.layer.forward(Tensor::<B, 2>::ones([batch * choices, 1], &device));
        Prediction::new(scores.reshape([batch, choices]))
            .with_maps(masked_softmax(places, mask.clone().reshape([batch, 1, 1, most])))
    }
}
