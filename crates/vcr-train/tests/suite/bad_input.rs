//! Wrong files are named, down to the line and field, before any long work.

use serde_json::json;

use crate::support::{PRESETS, Sandbox};

/// Lines 4 to 6 of the val split show this image.
const IMAGE: &str = "data/vcr1images/val/000001";

fn is_refused_early(damage: impl Fn(&Sandbox), words: &[&str]) {
    let sandbox = Sandbox::new();
    damage(&sandbox);
    let words = [&["val.jsonl"], words].concat();
    for command in ["check --data data", "prepare --data data", "train --data data --out run"] {
        sandbox.refuses(command, &words);
    }
    let mut written = sandbox.path("features").read_dir().into_iter().flatten().flatten();
    assert!(written.all(|entry| entry.file_name() == "checked") && !sandbox.path("run").exists());
}

#[test]
fn a_cut_off_line() {
    let cut = |sandbox: &Sandbox| {
        let text = sandbox.read("data/val.jsonl");
        sandbox.write("data/val.jsonl", &text[..text.len() - 30]);
    };
    is_refused_early(cut, &["line 12", "rationale_choices", "cut off"]);
}

#[test]
fn one_json_array_in_place_of_lines() {
    is_refused_early(|sandbox| sandbox.write("data/val.jsonl", "[\n{}\n]"), &["line 1", "array"]);
}

#[test]
fn wrong_fields() {
    for (field, value, hint) in [
        ("question", json!(["Why", [99]]), "tag 99 is out of range"),
        ("question", json!(["Why", [-1]]), "-1"),
        ("question", json!([]), "empty"),
        ("answer_choices", json!([["only"]]), "exactly 4"),
        ("rationale_label", json!(4), "0 to 3"),
        ("answer_label", json!(null), "missing"),
        ("annot_id", json!("val-0"), "line 1"),
        ("img_fn", json!("../train.jsonl"), "inside vcr1images"),
    ] {
        let edit = |sandbox: &Sandbox| {
            sandbox.edit_split("val", |records| records[2][field] = value.clone());
        };
        is_refused_early(edit, &["line 3", field, hint]);
    }
}

#[test]
fn a_missing_corrupt_or_cut_off_image() {
    let image = format!("{IMAGE}.jpg");
    let words = ["line 4", "img_fn", "000001.jpg"];
    is_refused_early(|sandbox| std::fs::remove_file(sandbox.path(&image)).unwrap(), &words);
    is_refused_early(|sandbox| sandbox.write(&image, "<html>Not found</html>"), &words);
    let cut = |sandbox: &Sandbox| {
        let bytes = std::fs::read(sandbox.path(&image)).unwrap();
        sandbox.write(&image, &bytes[..bytes.len() / 2]);
    };
    is_refused_early(cut, &words);
}

#[test]
fn boxes_that_do_not_match_the_objects() {
    let drop_box = |sandbox: &Sandbox| {
        sandbox.edit_json(&format!("{IMAGE}.json"), |metadata| {
            metadata["boxes"].as_array_mut().unwrap().pop();
        });
    };
    is_refused_early(drop_box, &["line 4", "objects", "000001.json"]);
}

#[test]
fn check_lists_every_problem() {
    let sandbox = Sandbox::new();
    sandbox.edit_split("train", |records| records[0]["answer_label"] = 7.into());
    std::fs::remove_file(sandbox.path(&format!("{IMAGE}.jpg"))).unwrap();
    sandbox.refuses("check --data data", &["2 problems"]);
    sandbox.refuses("check --data data --records-only", &["train.jsonl", "answer_label"]);
}

#[test]
fn an_unknown_setting() {
    let sandbox = Sandbox::new();
    sandbox.refuses("train --data data --out run --set align.lamda=1", &["`align.lamda`"]);
    sandbox.write("mine.toml", "preset = \"scenes-vanilla\"\n[train]\nepoch = 1\n");
    sandbox
        .refuses("train --data data --out run --config mine.toml", &["mine.toml", "train.epoch"]);
}

#[test]
fn a_leaderboard_file_with_a_gap_or_a_word() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    sandbox.predict();
    let text = sandbox.read("val.csv");
    let lines: Vec<_> = text.lines().collect();
    sandbox.write("gap.csv", lines[..12].join("\n"));
    sandbox.refuses("score gap.csv --data data", &["gap.csv", "val-11"]);
    sandbox.write("word.csv", format!("{},nan", text.rsplit_once(',').unwrap().0));
    sandbox.refuses("score word.csv --data data", &["line 13", "rationale_conditioned_on_a3_3"]);
    sandbox.refuses("score val.csv --data data --split test", &["right split"]);
}

#[test]
fn files_as_windows_saves_them_are_not_bad() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    sandbox.predict();
    let results = || [sandbox.json("eval run"), sandbox.json("score val.csv --data data")];
    let before = results();
    for name in ["data/val.jsonl", "val.csv", "run/config.toml", &format!("{IMAGE}.json")] {
        sandbox.write(name, format!("\u{feff}{}", sandbox.read(name).replace('\n', "\r\n\r\n")));
    }
    assert_eq!(results(), before);
}
