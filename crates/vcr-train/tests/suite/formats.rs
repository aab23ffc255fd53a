//! What each released format stored must open in every later release. Never regenerate these
//! fixtures: add a folder for the next version beside them.

use std::path::Path;

use serde_json::Value;

use crate::support::{Sandbox, assert_close};

fn version_1() -> Sandbox {
    let (sandbox, root) = (Sandbox::empty(), Path::new(env!("CARGO_MANIFEST_DIR")));
    sandbox.copy_in(&root.join("tests/formats/v1"), ".");
    sandbox.copy_in(&root.join("../../data/scenes-tiny"), "data");
    sandbox
}

const FOLDERS: &str = "--data data --features stores";

#[test]
fn version_1_runs_reproduce_their_scores_from_their_stores() {
    let sandbox = version_1();
    let stores = || {
        let entries = sandbox.path("stores").read_dir().unwrap().flatten();
        entries.filter(|entry| entry.path().join("store.json").exists()).count()
    };
    let stored = stores();
    for run in ["vanilla", "uniter"] {
        let epoch: Value =
            serde_json::from_str(&sandbox.read(&format!("{run}/metrics.jsonl"))).unwrap();
        let numbers = |scores: &Value| {
            ["q_a", "qa_r", "q_ar", "agreement", "entropy"].map(|key| scores[key].as_f64().unwrap())
        };
        let scores = sandbox.json(&format!("eval {run} {FOLDERS}"));
        assert_close(&numbers(&scores), &numbers(&epoch["val"]), 1e-5);
    }
    assert_eq!(stores(), stored, "the features were computed again");
}

#[test]
fn version_1_runs_resume() {
    let sandbox = version_1();
    for run in ["vanilla", "uniter"] {
        let log = sandbox.log(&format!("train --out {run} --resume --epochs 2 {FOLDERS}"));
        assert!(log.contains("resuming after epoch 1") && log.contains("epoch 2/2"), "{log}");
    }
}

#[test]
fn a_later_format_asks_for_an_upgrade() {
    let sandbox = version_1();
    let config = sandbox.read("vanilla/config.toml");
    sandbox.write("vanilla/config.toml", config.replace("version = 1", "version = 99"));
    sandbox.refuses("eval vanilla", &["format_version", "upgrade"]);
}
