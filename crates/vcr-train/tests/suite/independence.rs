//! What a prediction must not depend on: labels, other questions, the other task, choice order.

use serde_json::{Value, json};

use crate::support::{PRESETS, Probabilities, Sandbox, VLMS, assert_close};

/// Predictions before and after `change`, for each model.
fn around(change: impl Fn(&Sandbox)) -> impl Iterator<Item = (Probabilities, Probabilities)> {
    PRESETS.into_iter().chain(VLMS).map(move |preset| {
        let sandbox = Sandbox::trained(preset);
        let before = sandbox.predict();
        change(&sandbox);
        (before, sandbox.predict())
    })
}

fn edit_each(edit: impl Fn(&mut Value)) -> impl Fn(&Sandbox) {
    move |sandbox| sandbox.edit_split("val", |records| records.iter_mut().for_each(&edit))
}

#[test]
fn labels_and_keys_that_leak_them() {
    let strip = edit_each(|record| {
        let keys = record.as_object_mut().unwrap();
        keys.retain(|key, _| !key.ends_with("_label") && key != "evidence_object");
        keys.insert("answer_match_iter".into(), json!([1, 0, 2, 3]));
    });
    around(strip).for_each(|(before, after)| assert_eq!(before, after));
}

#[test]
fn batch_size_and_record_order() {
    let regroup = |sandbox: &Sandbox| {
        sandbox.edit_split("val", |records| records.reverse());
        let mut config: toml::Table = sandbox.read("run/config.toml").parse().unwrap();
        assert_ne!(config["train"]["micro_batch"], 1.into());
        config["train"]["micro_batch"] = 1.into();
        sandbox.write("run/config.toml", config.to_string());
    };
    for (before, after) in around(regroup) {
        before.iter().for_each(|(id, row)| assert_close(&after[id], row, 1e-5));
    }
}

#[test]
fn padding_caused_by_another_question() {
    let lengthen = |sandbox: &Sandbox| {
        sandbox.edit_split("val", |records| records[0]["question"] = json!(vec!["red"; 60]));
    };
    for (mut before, after) in around(lengthen) {
        assert_ne!(before.remove("val-0").unwrap(), after["val-0"]);
        before.iter().for_each(|(id, row)| assert_close(&after[id], row, 1e-5));
    }
}

#[test]
fn answers_on_the_rationale_choices() {
    let replace = edit_each(|record| {
        record["rationale_choices"] = json!([["red"], [[0], "is", "blue"], ["star"], ["plain"]]);
    });
    for (before, after) in around(replace) {
        for (id, row) in before {
            assert_close(&after[&id][..4], &row[..4], 1e-6);
            assert_ne!(after[&id][4..], row[4..]);
        }
    }
}

#[test]
fn the_order_of_choices() {
    let rotate = edit_each(|record| {
        record["answer_choices"].as_array_mut().unwrap().rotate_left(1);
        record["rationale_choices"].as_array_mut().unwrap().reverse();
    });
    for (before, after) in around(rotate) {
        for (id, mut row) in before {
            let (answers, rationales) = row.split_at_mut(4);
            answers.rotate_left(1);
            rationales.rotate_left(4);
            rationales.chunks_mut(4).for_each(<[f64]>::reverse);
            assert_close(&after[&id], &row, 1e-5);
        }
    }
}

#[test]
fn a_tie_counts_as_a_guess_and_is_reported() {
    for preset in PRESETS.into_iter().chain(VLMS) {
        let sandbox = Sandbox::trained(preset);
        edit_each(|record| {
            record["answer_choices"] = json!(vec![["It", "is", "red"]; 4]);
            record["rationale_choices"] = json!(vec![["It", "is", "plain"]; 4]);
            (record["answer_label"], record["rationale_label"]) = (0.into(), 2.into());
        })(&sandbox);
        sandbox.predict();
        for scores in [sandbox.json("eval run"), sandbox.json("score val.csv --data data")] {
            assert_eq!([&scores["q_a"], &scores["qa_r"]], [0.25, 0.25]);
            assert_eq!(scores["ties"], 24);
        }
    }
}
