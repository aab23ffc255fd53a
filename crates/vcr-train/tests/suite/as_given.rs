//! A model gets the text and the picture that the user gave.

use image::{Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::json;

use crate::colours::SMOLVLM;
use crate::photographs::SIGLIP;
use crate::support::{Sandbox, assert_close, ended_with};

#[test]
fn smolvlm_tells_texts_apart_by_their_spaces() {
    let sandbox = Sandbox::colours([0; 3]);
    let pairs = [
        ["At 11:58am", "At 11: 58am"],
        ["Rooms 1,500", "Rooms 1, 500"],
        ["From 4 to -2", "From 4 to-2"],
        ["The dogs' bowls", "The dogs'bowls"],
        ["A \"stop\" sign", "A \" stop \" sign"],
    ];
    let found = sandbox.ask(SMOLVLM, pairs.as_flattened());
    for (pair, found) in pairs.iter().zip(found.chunks(2)) {
        assert!((found[0] / found[1]).ln().abs() > 1e-4, "{pair:?} get {found:?}");
    }
}

#[test]
fn siglip_gets_no_spaces_around_the_marks_that_it_deletes() {
    let sandbox = Sandbox::colours([0; 3]);
    let deletes = json!({"type": "Replace", "pattern": {"Regex": "[-'.]"}, "content": ""});
    sandbox.edited_model("siglip", "own", "tokenizer.json", json!({"normalizer": deletes}));
    let found = sandbox.ask("--model own", &["a red squ-are", "a red square", "a red circle"]);
    assert!(found[0] == found[1] && found[1] != found[2], "{found:?}");

    let class = json!({"tokenizer_class": "SiglipTokenizer"});
    sandbox.edited_model("siglip", "first", "tokenizer_config.json", class);
    assert_eq!(sandbox.ask("--model first", &["red / <square>", "red square"]), [0.5, 0.5]);
}

#[test]
fn numbers_in_brackets_can_be_text() {
    let sandbox = Sandbox::colours([0, 2, 0]);
    sandbox.edit_split("val", |records| {
        records[0]["answers"] = json!(["[0, 1]", "[1, 2]"]);
        records[1]["answers"] = json!(["[0]", r"\[1, 2]"]);
        records[1]["objects"] = json!([{"name": "cup", "box": [0, 0, 9, 9]}]);
    });
    sandbox.train("run", &format!("{SMOLVLM} --epochs 0"));
    sandbox.json("report run --out page.html");
    assert!(sandbox.read("page.html").contains(r#"[["[0, 1]"],["[1, 2]"]]"#));
    sandbox.edit_split("val", |records| records[1]["answers"][1] = json!("[1, 2]"));
    sandbox.refuses(
        &format!("train --data data --out other {SMOLVLM} --epochs 0"),
        &["val.jsonl", "out of range", r"\["],
    );
}

#[test]
fn cut_choices_are_counted_and_those_that_tie_are_named() {
    let sandbox = Sandbox::colours([0, 4, 0]);
    let [red, blue] = ["red", "blue"].map(|end| "it is left of the square ".repeat(4) + end);
    sandbox.edit_split("val", |records| records[0]["answers"] = json!([red, blue]));
    let log = sandbox.log(&format!("train --data data --out run {SIGLIP} --epochs 0"));
    assert!(log.contains("2 of ") && log.contains("cuts the end"), "{log}");
    let log = sandbox.log("eval run");
    assert!(log.contains(&format!("cannot tell {red:?} from {blue:?}")), "{log}");

    let mut ask = sandbox.command("ask run --image models/picture.png --question why");
    let log = ended_with(0, ask.args(["--answer", &red, "--answer", &blue])).stderr;
    let log = String::from_utf8(log).unwrap();
    assert!(log.contains("cuts the end") && log.contains("cannot tell"), "{log}");
}

#[test]
fn a_clear_background_is_white() {
    let sandbox = Sandbox::colours([0; 3]);
    let ink = |x: u32, y: u32| if x.abs_diff(30) < 5 || y.abs_diff(20) < 4 { 255 } else { 0 };
    let clear = RgbaImage::from_fn(60, 40, |x, y| Rgba([0, 0, 0, ink(x, y)]));
    clear.save(sandbox.path("clear.png")).unwrap();
    let white = RgbImage::from_fn(60, 40, |x, y| Rgb([255 - ink(x, y); 3]));
    white.save(sandbox.path("white.png")).unwrap();
    RgbImage::new(60, 40).save(sandbox.path("black.png")).unwrap();
    let [clear, white, black] = ["clear", "white", "black"]
        .map(|name| sandbox.ask(&format!("{SMOLVLM} --image {name}.png"), &["A star", "Night"]));
    assert_close(&clear, &white, 0.0);
    assert_ne!(clear, black);
}

#[test]
fn a_model_that_cannot_write_says_so_when_asked_to_explain() {
    let sandbox = Sandbox::colours([0, 2, 0]);
    sandbox.train("run", &format!("{SIGLIP} --epochs 0"));
    sandbox.refuses(
        "ask run --image models/picture.png --question why --answer red --answer blue --explain",
        &["only a language model", "leave out --explain"],
    );
}

#[test]
fn a_name_that_stood_for_a_tag_is_written_as_that_tag() {
    let objects = ["person", "cup", "person"].map(String::from).into();
    let record = vcr_data::Record::from_text(objects, "Why is [2] here?", &[], &[]).unwrap();
    assert_eq!(record.with_tags("Jessie is smiling.").to_string(), "[2] is smiling.");
}
