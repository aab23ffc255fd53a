//! What each released format stored must open in every later release. Never regenerate these
//! fixtures: add a folder for the next version beside them.

use std::path::{Path, PathBuf};

use serde_json::Value;
use vcr_data::store::{FeatureStore, Manifest};

use crate::photographs::with_models;
use crate::support::{Sandbox, assert_close, files};

/// The last three have entries' checksums in their stores, and their settings in their checkpoints.
const RUNS: [(&str, &str); 5] = [
    ("vanilla", "stores"),
    ("uniter", "stores"),
    ("tab-vcr", "more-stores"),
    ("r2c", "more-stores"),
    ("vl-bert", "more-stores"),
];

fn version_1() -> Sandbox {
    let (sandbox, root) = (Sandbox::empty(), Path::new(env!("CARGO_MANIFEST_DIR")));
    sandbox.copy_in(&root.join("tests/formats/v1"), ".");
    sandbox.copy_in(&root.join("../../data/scenes-tiny"), "data");
    sandbox
}

#[test]
fn version_1_runs_reproduce_their_scores_from_their_stores() {
    let sandbox = version_1();
    let stores = || {
        let folders = ["stores", "more-stores"].map(|name| sandbox.path(name).read_dir().unwrap());
        let entries = folders.into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().join("store.json").exists()).count()
    };
    let stored = stores();
    for (run, features) in RUNS {
        let epoch: Value =
            serde_json::from_str(&sandbox.read(&format!("{run}/metrics.jsonl"))).unwrap();
        let numbers = |scores: &Value| {
            ["q_a", "qa_r", "q_ar", "agreement", "entropy"]
                .map(|key| scores[key].as_f64().unwrap_or(-1.0))
        };
        let scores = sandbox.json(&format!("eval {run} --data data --features {features}"));
        assert_close(&numbers(&scores), &numbers(&epoch["val"]), 1e-5);
    }
    assert_eq!(stores(), stored, "the features were computed again");
}

#[test]
fn version_1_runs_resume() {
    let sandbox = version_1();
    for (run, features) in RUNS {
        let resume = format!("--resume --data data --features {features} --epochs");
        let [latest, best] = ["latest", "best"].map(|name| format!("{run}/{name}.safetensors"));
        let (before, first) =
            (sandbox.weights(&latest), sandbox.read(&format!("{run}/metrics.jsonl")));
        let best_before = sandbox.weights(&best);
        sandbox.json(&format!("train --out {run} {resume} 1"));
        assert!(sandbox.weights(&best) == best_before, "{run}: its weights were not restored");

        let scores = sandbox.json(&format!("train --out {run} {resume} 2"));
        assert_eq!(sandbox.json(&format!("eval {run}"))["q_ar"], scores["q_ar"]);
        let lines = sandbox.read(&format!("{run}/metrics.jsonl"));
        let lines: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(lines[0], serde_json::from_str::<Value>(&first).unwrap());
        assert_eq!(lines[1]["step"], 2 * lines[0]["step"].as_u64().unwrap());
        // Three steps shrink Adam's second moments by 0.3 % at most, unless they were lost.
        for (name, (_, after)) in
            sandbox.weights(&latest).iter().filter(|(name, _)| name.contains("moment_2"))
        {
            assert!(
                before[name].1.iter().zip(after).all(|(before, after)| *after >= 0.9 * before),
                "{name}"
            );
        }
    }
}

#[test]
fn a_finished_study_of_version_1_is_taken_as_it_is() {
    let sandbox = version_1();
    let before = files(&sandbox.path("study/runs"));
    let findings = sandbox.json("study study.toml --data data --out study");
    assert_eq!([&findings["trained"], &findings["skipped"]], [0, 1]);
    assert!(files(&sandbox.path("study/runs")) == before);
}

#[test]
fn a_version_2_run_scores_the_same_and_finishes_its_cut_epoch() {
    let sandbox = version_1();
    sandbox.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/v2"), ".");
    let line: Value = serde_json::from_str(&sandbox.read("cut/metrics.jsonl")).unwrap();
    let scores = sandbox.json("eval cut --data data");
    let entropies = [&scores, &line["val"]].map(|scores| scores["entropy"].as_f64().unwrap());
    assert_close(&entropies[..1], &entropies[1..], 1e-5);
    sandbox.json("train --out cut --data data --resume --set train.steps=0");
    assert!(sandbox.read("cut/metrics.jsonl").contains(r#"{"epoch":1,"step":3,"#));
}

/// The runs of version 2, each with its dataset.
const RUNS_2: [(&str, &str); 4] =
    [("siglip", "data"), ("smolvlm", "data"), ("words", "data"), ("grid", "plain")];

/// These fixtures were made in `/fixture`, so their runs are told where they are now.
fn version(number: u32) -> Sandbox {
    let sandbox = with_models(version_1());
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats");
    for number in 2..=number {
        sandbox.copy_in(&formats.join(format!("v{number}")), ".");
    }
    let here = sandbox.path("").display().to_string().replace('\\', "/");
    for (name, bytes) in files(&sandbox.path("")) {
        if name.ends_with("config.toml") || name.ends_with("inputs.json") {
            let text = String::from_utf8(bytes).unwrap().replace("/fixture/", &here);
            sandbox.write(name.to_str().unwrap(), text);
        }
    }
    sandbox
}

/// The probabilities in what `run` predicts today, and in what `stored` has predicted.
fn predictions(sandbox: &Sandbox, run: &str, data: &str, stored: &str) -> [Vec<f64>; 2] {
    let options = format!("--data {data} --features features-2 --split val --overwrite");
    sandbox.json(&format!("predict {run} {options} --out today.csv"));
    ["today", stored].map(|name| {
        let rows = sandbox.read(&format!("{name}.csv"));
        let cells = rows.lines().skip(1).flat_map(|row| row.split(',').skip(1));
        cells.map(|cell| cell.parse().unwrap()).collect()
    })
}

fn stores(sandbox: &Sandbox) -> Vec<PathBuf> {
    files(&sandbox.path("features-2"))
        .into_keys()
        .filter(|name| name.ends_with("store.json"))
        .collect()
}

#[test]
fn version_2_runs_and_exports_predict_the_same_from_their_stores_and_resume() {
    let sandbox = version(2);
    let stored = stores(&sandbox);
    for (run, data) in RUNS_2 {
        let [today, then] = predictions(&sandbox, run, data, run);
        assert_close(&today, &then, 1e-4);
        sandbox.json(&format!(
            "train --out {run} --data {data} --features features-2 --resume --epochs 2"
        ));
        assert_eq!(sandbox.lines(&format!("{run}/metrics.jsonl")).pop().unwrap()["epoch"], 2);
    }
    assert_eq!(stores(&sandbox), stored, "the features were computed again");

    // The export names its local model `./smolvlm`.
    std::fs::remove_dir_all(sandbox.path("smolvlm")).unwrap();
    sandbox.copy_in(&sandbox.path("models/smolvlm"), "smolvlm");
    let [today, then] = predictions(&sandbox, "export", "data", "smolvlm");
    assert_close(&today, &then, 1e-4);
}

#[test]
fn sentences_that_version_2_stored_from_respaced_text_are_computed_again() {
    let sandbox = version(2);
    let stored = stores(&sandbox);
    let [today, then] = predictions(&sandbox, "respaced", "plain", "respaced");
    assert_ne!(today, then);
    let new = Vec::from_iter(stores(&sandbox).into_iter().filter(|store| !stored.contains(store)));
    assert!(new.len() == 1 && new[0].to_string_lossy().starts_with("sentences-"), "{new:?}");
    std::fs::remove_dir_all(sandbox.path("features-2")).unwrap();
    assert_eq!(predictions(&sandbox, "respaced", "plain", "respaced")[0], today);
    sandbox.json("train --out respaced --data plain --features features-2 --resume --epochs 2");
}

#[test]
fn finished_studies_of_version_2_are_taken_as_they_are() {
    let sandbox = version(2);
    for (options, runs) in [("--out on-val --split val", 1), ("--out folds --folds 3", 3)] {
        let outcome =
            sandbox.json(&format!("study small.toml --data plain --features features-2 {options}"));
        assert_eq!([&outcome["trained"], &outcome["skipped"]], [0, runs], "{options}");
    }
}

#[test]
fn imported_stores_of_version_2_open() {
    let sandbox = version(2);
    for store in ["regions-dbe912eea92f3055", "tags-753e75c93fdffd79"] {
        let folder = sandbox.path("imported").join(store);
        let store = FeatureStore::open(&folder, &Manifest::read(&folder).unwrap()).unwrap();
        assert!(!store.entry(0).unwrap().is_empty());
    }
}

#[test]
fn a_run_and_a_study_of_version_3_open_with_their_detections() {
    let sandbox = version(3);
    let [today, then] = predictions(&sandbox, "detected", "plain", "detected");
    assert_close(&today, &then, 1e-4);
    assert!(!sandbox.path("features-2/detected").exists(), "the objects were detected again");
    sandbox.json("train --out detected --data plain --resume --epochs 2");
    let outcome = sandbox.json("study small.toml --data plain --split val --out held-out");
    assert_eq!([&outcome["trained"], &outcome["skipped"]], [0, 1]);
}

#[test]
fn a_later_format_asks_for_an_upgrade() {
    let sandbox = version_1();
    let config = sandbox.read("vanilla/config.toml");
    sandbox.write("vanilla/config.toml", config.replace("version = 1", "version = 99"));
    sandbox.refuses("eval vanilla", &["format_version", "upgrade"]);
}
