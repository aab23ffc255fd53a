//! What each released format stored must open in every later release. Never regenerate these
//! fixtures: add a folder for the next version beside them.

use std::path::Path;

use serde_json::Value;

use crate::support::{Sandbox, assert_close};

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
        let log = sandbox.log(&format!(
            "train --out {run} --resume --epochs 2 --data data --features {features}"
        ));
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
