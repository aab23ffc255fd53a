//! The controls for alignment, tuning, scenes for each seed, and cross-validation.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};
use vcr_data::Split;

use crate::studies::{column, counts};
use crate::support::{Sandbox, assert_close, files};

const QUICK: &str = "--out study --set train.epochs=1 --set train.batch=8";

#[test]
fn each_control_does_what_it_is_named_for() {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 600 --val 60 --test 1");
    let train = |run: &str, options: &str| {
        sandbox.train(run, &format!("--preset scenes-uniter --epochs 2 {options}"))
    };
    let score = |scores: &Value, key: &str| scores[key].as_f64().unwrap();
    let none = train("none", "--align none");
    assert!(score(&train("entropy", "--align entropy"), "entropy") < score(&none, "entropy") / 2.0);
    assert!(
        score(&train("taught", "--align evidence"), "evidence") > score(&none, "evidence") + 0.1
    );

    let log = sandbox.log("train --data data --out weak --epochs 1 --align dot --lambda 1e-9");
    assert!(log.contains("chance is 1.386"), "{log}");
    sandbox.edit_split("train", |records| {
        records.iter_mut().for_each(|r| r["evidence_object"] = Value::Null)
    });
    sandbox.refuses(
        "train --data data --out other --preset scenes-uniter --align evidence",
        &["evidence_object"],
    );
    sandbox.refuses("train --data data --out other --preset scenes-uniter --set align.shuffle_partner=true --set train.batch=1", &["two questions"]);
}

#[test]
fn every_control_is_tuned_alike_on_seeds_and_scenes_that_it_is_not_reported_on() {
    let sandbox = Sandbox::empty();
    let study = format!(
        "study controls --scenes hard --sizes 16 6 6 --seeds 2 --first-seed 5 --tuning-seeds 1 --faithfulness {QUICK}"
    );
    assert_eq!(counts(&sandbox.json(&format!("{study} --shard 0/2"))), [11, 0]);
    let findings = sandbox.json(&study);
    assert_eq!(counts(&findings), [10 + 14, 11]);
    assert!(findings["rows"][1]["scores"]["faithfulness"]["mean"].is_f64());
    assert!(findings["rows"][1]["differences"]["consistency"]["interval"].is_array());
    assert_eq!(column(&sandbox, "study/runs.csv", "seed"), ["5", "6"].repeat(7));

    assert_eq!(findings["rows"][6]["variant"], "text only");

    let [scores, chosen, folders] =
        ["val_score", "chosen", "candidate"].map(|name| column(&sandbox, "study/tuning.csv", name));
    let reported = column(&sandbox, "study/runs.csv", "folder");
    assert_eq!(scores.len(), 7 * 3);
    for (variant, scores) in scores.chunks(3).enumerate() {
        let best = 3 * variant
            + scores.iter().position(|score| Some(score) == scores.iter().max()).unwrap();
        assert!(chosen[best] == "true" && reported[2 * variant].contains(&folders[best]));
    }
    let questions = [5, 6, 1_000_000]
        .map(|seed| sandbox.read(&format!("study/hard-16-6-6/seed-{seed}/data/val.jsonl")));
    assert_eq!(HashSet::from(questions).len(), 3);
    let tuning = files(&sandbox.path("study/hard-16-6-6/seed-1000000/runs"));
    assert!(tuning.keys().all(|file| !file.to_str().unwrap().contains("-test-")));
}

#[test]
fn a_cross_validation_tests_each_question_once_and_keeps_a_clip_in_one_fold() {
    let sandbox = Sandbox::new();
    for name in ["train", "val"] {
        sandbox.edit_split(name, |records| {
            for (question, record) in records.iter_mut().enumerate() {
                let still = format!("{name}/clip-{}@{}.jpg", question / 6, question / 3);
                let [from, to] = [record["img_fn"].as_str().unwrap(), &still]
                    .map(|file| sandbox.path(&format!("data/vcr1images/{file}")));
                std::fs::copy(from, to).unwrap();
                (record["img_fn"], record["annot_id"]) = (still.into(), question.into());
            }
        });
    }
    sandbox.write("design.toml", "[grid]\nalign.lambda = [0.0, 1.0]");
    let study = format!("study design.toml --data data --seeds 1 {QUICK}");
    let log = sandbox.log(&format!("{study} --folds 3"));
    assert_eq!(log.matches("the missing features need").count(), 1, "{log}");
    assert!(
        sandbox
            .read("study/results.md")
            .contains("36 questions of data, cross-validated in 3 folds by clip")
    );

    let (mut tested, mut hits) = (BTreeSet::new(), 0.0);
    for run in column(&sandbox, "study/runs.csv", "folder")[0].split(' ') {
        let data = sandbox.path(run).ancestors().nth(3).unwrap().join("data");
        let splits = ["train", "val", "test"].map(|name| Split::read(&data, name).unwrap());
        let clips = splits.each_ref().map(|split| {
            BTreeSet::from_iter(
                split.records().iter().map(|record| record.img_fn.split('@').next()),
            )
        });
        assert_eq!(
            [clips.iter().flatten().count(), BTreeSet::from_iter(clips.iter().flatten()).len()],
            [6, 6]
        );
        tested.extend(splits[2].records().iter().map(|record| record.annot_id.clone()));
        // The copied features are those that would be computed.
        let scores = sandbox.json(&format!("eval {run} --split test"));
        assert_eq!(sandbox.json(&format!("eval {run} --split test --features fresh")), scores);
        hits += scores["q_a"].as_f64().unwrap() * scores["questions"].as_f64().unwrap();
    }
    assert_eq!(tested.len(), 36);
    assert_close(
        &[column(&sandbox, "study/results.csv", "q_a")[0].parse().unwrap()],
        &[hits / 36.0],
        1e-5,
    );

    assert_eq!(counts(&sandbox.json(&format!("{study} --folds 3"))), [&json!(0), &json!(6)]);
    sandbox.refuses(&format!("{study} --folds 7"), &["--folds", "clips", "6"]);
}
