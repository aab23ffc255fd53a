//! What is wrong in a published file is named by its file, row and column.

use serde_json::{Value, json};
use vcr_data::published::unpack;

use crate::colours::SMOLVLM;
use crate::support::{Sandbox, ended_with};

fn row(question: &str, image: &str) -> Value {
    json!({"image": format!("plain/images/{image}.png"), "question": question, "choices": ["red", "blue"], "answer": 0})
}

#[test]
fn a_wrong_cell_is_named_and_left_out_only_on_request() {
    let sandbox = Sandbox::published().with_untrained_run();
    let good = row("Why?", "val0");
    for (column, cell, cause) in [
        ("image", Value::Null, "has no image"),
        ("image", json!(["a.png", "b.png"]), "has 2 images"),
        ("image", json!("plain/val.jsonl"), "not a readable"),
        ("image", json!("../elsewhere.png"), "relative path"),
        ("image", json!("!".repeat(99)), "base64"),
        ("image", json!(77), "id of a row"),
        ("question", json!({"text": "Why?"}), "a struct"),
        ("question", json!("why ".repeat(200_000)), "the limit"),
        ("choices", json!(3), "not a list"),
        ("choices", json!(["only"]), "2 to 16"),
        ("answer", json!(5), "not a choice"),
        ("answer", json!("green"), "names no choice"),
    ] {
        let mut bad = good.clone();
        bad[column] = cell;
        sandbox.write("rows.json", json!([good, good, bad]).to_string());
        let place = format!("rows.json, row 3, column `{column}`");
        sandbox.refuses("check --data rows.json", &[&place, cause]);
        sandbox.refuses("eval run --data rows.json", &[&place, cause]);
        let log =
            sandbox.log("predict run --data rows.json --skip-invalid --out out.jsonl --overwrite");
        assert!(log.contains("left out 1 invalid questions of 3"), "{log}");
    }
}

#[test]
fn an_unknown_layout_is_refused_with_its_columns() {
    let sandbox = Sandbox::published();
    let all = "candidates, gold, photo, prompt";
    sandbox.refuses("check --data array/questions.json", &[all, "--column question="]);
    sandbox.refuses("check --data array/questions.json --column question=text", &["`text`", all]);
    sandbox.refuses("check --data array/questions.json --column photo=image", &["no key of ours"]);
    let unlabelled = crate::published::ARRAY.replace("--column answer=gold", "");
    sandbox.refuses(
        &format!("train --data {unlabelled} --out run --epochs 0 {SMOLVLM}"),
        &[all, "--column answer="],
    );
    sandbox.refuses("check --data models/picture.png", &["no dataset"]);
}

#[test]
fn a_file_that_is_cut_off_or_lacks_a_shard_is_refused() {
    let sandbox = Sandbox::published();
    for (file, options) in
        [("mmstar.parquet", ""), ("vlmevalkit.tsv", ""), ("array/questions.json", "")]
    {
        let bytes = std::fs::read(sandbox.path(file)).unwrap();
        sandbox.write(file, &bytes[..bytes.len() - 20]);
        sandbox.refuses(&format!("check --data {file} {options}"), &[file, "cut off"]);
    }
    sandbox.remove("a-okvqa/data/train-00001-of-00002.parquet");
    sandbox.refuses("check --data a-okvqa", &["1 of the 2 shards"]);
}

#[test]
fn damaged_parquet_never_panics_and_its_faults_name_a_column() {
    let sandbox = Sandbox::published();
    let mut named = 0;
    for file in ["mmstar.parquet", "vcr/image_examples/test-00000-of-00001.parquet"] {
        let bytes = std::fs::read(sandbox.path(file)).unwrap();
        // The columns of text and the footer are at the end.
        for at in (bytes.len().saturating_sub(6000)..bytes.len()).step_by(23) {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x55;
            sandbox.write("damaged.parquet", damaged);
            let (out, files) = (tempfile::tempdir().unwrap(), [sandbox.path("damaged.parquet")]);
            if let Err(error) = unpack(&sandbox.path(""), &files, &[], (out.path(), "val"), |_| ())
            {
                assert!(error.to_string().contains("damaged.parquet"), "{error}");
                named += usize::from(error.to_string().contains(", column `"));
            }
        }
    }
    assert!(named > 10, "{named}");
}

#[test]
fn training_questions_that_are_also_in_val_are_left_out_of_train_on_request() {
    let sandbox = Sandbox::published();
    let rows = |questions: &[&str]| {
        Value::from_iter(questions.iter().map(|text| row(text, "val0"))).to_string()
    };
    std::fs::create_dir(sandbox.path("leaky")).unwrap();
    sandbox.copy_in(&sandbox.path("plain/images"), "leaky/plain/images");
    sandbox.write("leaky/train.json", rows(&["Who?", "Why?", "How?"]));
    sandbox.write("leaky/validation.json", rows(&["Why?", "When?"]));
    let train = "train --data leaky --out run --preset scenes-vanilla --epochs 1";
    sandbox.refuses(train, &["train.json, row 2", "also in val"]);
    let output = ended_with(0, &mut sandbox.command(&format!("{train} --skip-invalid")));
    assert!(
        String::from_utf8(output.stderr).unwrap().contains("left out 1 invalid questions of 3")
    );
    assert_eq!(sandbox.json("eval run")["questions"], 2);
}
