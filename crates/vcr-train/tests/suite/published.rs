//! Benchmarks in the layouts that they are published in.

use std::path::Path;

use serde_json::{Value, json};

use crate::colours::SMOLVLM;
use crate::photographs::with_models;
use crate::support::{Sandbox, assert_close, files, numbers};

pub const ARRAY: &str = "array/questions.json --column image=photo --column question=prompt \
    --column answers=candidates --column answer=gold";

impl Sandbox {
    /// Holds the tiny networks in `models`, and the files of `tests/published`.
    pub fn published() -> Self {
        let (sandbox, root) = (with_models(Self::empty()), Path::new(env!("CARGO_MANIFEST_DIR")));
        sandbox.copy_in(&root.join("tests/published"), ".");
        sandbox.copy_in(&root.join("../../data/scenes-tiny"), "scenes");
        sandbox
    }

    /// Scores the untrained tiny SmolVLM, as `run`.
    pub fn with_untrained_run(self) -> Self {
        self.json(&format!("train --data plain --out run --epochs 0 {SMOLVLM}"));
        self
    }

    /// The lines of `eval --dump`.
    pub fn dump(&self, options: &str) -> Vec<Value> {
        self.json(&format!("eval {options} --dump dump.jsonl --overwrite"));
        self.lines("dump.jsonl")
    }
}

fn column(lines: &[Value], pointer: &str) -> Value {
    lines.iter().map(|line| line.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn every_layout_gives_the_same_questions_and_probabilities() {
    let sandbox = Sandbox::published().with_untrained_run();
    let own = sandbox.dump("run");
    for (data, has_explanations) in [
        ("a-okvqa", true),
        ("scienceqa", true),
        ("plain/val.jsonl", true),
        ("mmstar.parquet", false),
        ("vlmevalkit.tsv", false),
        (ARRAY, false),
    ] {
        let found = sandbox.dump(&format!("run --data {data}"));
        for pointer in ["/question", "/answers/choices", "/answer_label"] {
            assert_eq!(column(&found, pointer), column(&own, pointer), "{data}");
        }
        assert_eq!(found[0].get("rationales").is_some(), has_explanations, "{data}");
        for task in &["answers", "rationales"][..1 + usize::from(has_explanations)] {
            let shares = |lines| numbers(&column(lines, &format!("/{task}/probabilities")));
            assert_close(&shares(&found), &shares(&own), 1e-5);
        }
    }
    assert_eq!(
        sandbox.json("eval run --data scienceqa --by subject")["by"]["natural science"]["questions"],
        6
    );
}

#[test]
fn vcr_from_the_hubs_files_trains_and_predicts_as_its_own_folder_does() {
    let sandbox = Sandbox::published();
    let before = files(&sandbox.path("vcr"));
    for data in ["scenes", "vcr"] {
        sandbox.json(&format!("train --data {data} --out {data}-run --preset scenes-vanilla --epochs 1 --predict {data}.csv"));
    }
    assert_eq!(sandbox.weight_gap("scenes-run", "vcr-run"), 0.0);
    assert_eq!(sandbox.read("vcr.csv"), sandbox.read("scenes.csv"));
    assert_eq!(sandbox.json("check --data vcr")["splits"]["test"]["labelled"], 0);

    // The unpacked copy is only a cache, and the published files are never written to.
    std::fs::remove_dir_all(sandbox.path("assets")).unwrap();
    assert_eq!(sandbox.json("eval vcr-run")["q_ar"], sandbox.json("eval scenes-run")["q_ar"]);
    assert!(files(&sandbox.path("vcr")) == before);
    sandbox.json("export vcr-run --out shared");
    assert!(!sandbox.read("shared/inputs.json").contains("published"));
    sandbox.refuses("check --data vcr/questions", &["without their images"]);
}

#[test]
fn a_run_remembers_its_columns_and_sees_an_edited_file() {
    let sandbox = Sandbox::published();
    sandbox.json(&format!("train --data {ARRAY} --out run --epochs 0 {SMOLVLM}"));
    sandbox.edit_json("array/questions.json", |rows| rows.as_array_mut().unwrap().truncate(4));
    assert_eq!(sandbox.json("eval run")["questions"], 4);
    assert_eq!(
        files(&sandbox.path("assets")).keys().filter(|path| path.ends_with("val.jsonl")).count(),
        1
    );
    assert_eq!(sandbox.json("predict run --out run.csv")["questions"], 4);
    assert_eq!(
        sandbox.json(&format!("score run.csv --data {ARRAY}"))["q_a"],
        sandbox.json("eval run")["q_a"]
    );
    sandbox.refuses(&format!("train --data {ARRAY} --out other {SMOLVLM}"), &["no train split"]);
}

#[test]
fn studies_and_detection_take_published_files() {
    let sandbox = Sandbox::published();
    sandbox.json(&format!("detect --data a-okvqa {}", crate::colours::DETR));
    let study = "study alignment --data a-okvqa --out study --seeds 1 --preset scenes-vanilla";
    assert_eq!(sandbox.json(&format!("{study} --set train.epochs=1"))["trained"], 3);
    assert!(sandbox.read("study/results.md").contains("val split of a-okvqa"));
}

fn rows(choices: [&str; 2], labels: [Value; 2]) -> String {
    let row = |label| json!({"image": "plain/images/val0.png", "question": "Why?", "hint": "Look.", "choices": choices, "answer": label});
    Value::from_iter(labels.map(row)).to_string()
}

#[test]
fn a_label_is_a_place_a_letter_or_a_text_and_a_hint_joins_the_question() {
    let sandbox = Sandbox::published().with_untrained_run();
    for (choices, labels, options) in [
        (["red", "blue"], [json!(1), json!("0")], ""),
        (["red", "blue"], [json!("B"), json!("(a)")], ""),
        (["red", "blue"], [json!("blue"), json!("red")], ""),
        (["7", "1"], [json!(1), json!(7.0)], ""),
        (["A", "B"], [json!("B"), json!("A")], ""),
        (["1", "0"], [json!(1), json!(0)], "--column answer_index=answer"),
        (["B", "A"], [json!("A"), json!("B")], "--column answer_text=answer"),
    ] {
        sandbox.write("rows.json", rows(choices, labels));
        let lines = sandbox.dump(&format!("run --data rows.json {options}"));
        assert_eq!(column(&lines, "/answer_label"), json!([1, 0]), "{choices:?}");
        assert_eq!(lines[0]["question"], "Why?\nLook.");
        if !options.is_empty() {
            sandbox.refuses("check --data rows.json", &["rows.json", "may be", "answer_text="]);
        }
    }
}
