//! What each released format stored must open in every later release. Never regenerate these
//! fixtures: add a folder for the next version beside them.

use std::path::Path;

use serde_json::Value;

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

#[test]
fn a_later_format_asks_for_an_upgrade() {
    let sandbox = version_1();
    let config = sandbox.read("vanilla/config.toml");
    sandbox.write("vanilla/config.toml", config.replace("version = 1", "version = 99"));
    sandbox.refuses("eval vanilla", &["format_version", "upgrade"]);
}
