//! Each limit admits its value, and refuses the next by name.

use std::fs::File;

use serde_json::{Value, json};
use vcr_data::{Error, Record, Split};

use crate::support::{Dataset, IMAGE, METADATA, assert_refused, fixture, records};

#[test]
fn objects_words_and_word_length() {
    let dataset = Dataset::new();
    let has_limit = |field: &str, limit: usize, value: fn(usize) -> Value| {
        dataset.edit_records(|records| records[1][field] = value(limit));
        dataset.read().unwrap();
        dataset.edit_records(|records| records[1][field] = value(limit + 1));
        assert_refused(dataset.read(), &["line 2", field, &format!("the limit is {limit}")]);
    };
    has_limit("objects", 2000, |count| json!(vec!["cup"; count]));
    has_limit("objects", 1000, |length| json!(["cup", "x".repeat(length)]));
    has_limit("question", 2000, |count| json!(vec!["a"; count]));
    has_limit("question", 2000, |count| json!(["a", vec![0; count - 1]]));
    has_limit("question", 1000, |length| json!(["字".repeat(length)]));
}

#[test]
fn a_long_line_is_one_problem_among_the_others() {
    let dataset = Dataset::new();
    let padded = |question: usize, length: usize| {
        let line = records()[question].to_string();
        " ".repeat(length - line.len()) + &line
    };
    let lines = [padded(0, 3 << 20), padded(1, 1 << 20), "{}".into(), padded(2, (1 << 20) + 1)];
    dataset.write("val.jsonl", lines.join("\n"));
    let (split, problems) = Split::read_leniently(dataset.folder(), "val").unwrap();
    let found = problems.iter().map(|p| (p.line.unwrap(), p.message.contains("longer than")));
    assert_eq!(Vec::from_iter(found), [(1, true), (3, false), (4, true)]);
    assert_eq!((split.records()[0].line, split.left_out()), (2, 3));
}

#[test]
fn another_kind_of_file_is_given_up_early() {
    let dataset = Dataset::new();
    dataset.write("val.jsonl", "a,b\n".repeat(100_000));
    let Err(Error::Invalid(problems)) = dataset.read() else { panic!("it was read") };
    assert!((10_000..11_000).contains(&problems.len()), "{}", problems.len());
}

#[test]
fn a_message_does_not_repeat_a_huge_value() {
    let dataset = Dataset::new();
    dataset.edit_records(|records| records[0]["question"] = "字".repeat(100_000).into());
    let message = dataset.read().unwrap_err().to_string();
    assert!(message.len() < 2_000 && message.contains("a list of words"), "{message}");
}

#[test]
fn file_sizes() {
    for (name, mebibytes) in [(IMAGE, 64), (METADATA, 8)] {
        let dataset = Dataset::new();
        File::create(dataset.path(name)).unwrap().set_len((mebibytes << 20) + 1).unwrap();
        dataset.assert_image_problem(&[name, &format!("the limit is {mebibytes} MiB")]);
    }
}

#[test]
fn boxes() {
    let dataset = Dataset::new();
    dataset.edit_metadata(|metadata| metadata["boxes"] = json!(vec![[0, 0, 1, 1]; 2001]));
    dataset.assert_image_problem(&["0.json", "boxes", "the limit is 2000"]);
}

#[test]
fn pixels_are_refused_from_the_header() {
    let (dataset, mut jpeg) = (Dataset::new(), fixture("baseline.jpg"));
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].fill(0xf0);
    dataset.write(IMAGE, jpeg);
    dataset.assert_image_problem(&["0.jpg", "61680 × 61680", "the limit is"]);
}

#[test]
fn typed_questions_have_the_same_limits() {
    let fault = |objects: usize, text: &str| {
        Record::from_text(vec!["cup".into(); objects], text, &[], &[]).unwrap_err()
    };
    assert!(fault(2001, "Why?").contains("the limit is 2000"));
    assert!(fault(1, &"[".repeat(1 << 20)).contains("the limit is 2000"));
    assert!(fault(1, &"x".repeat(1001)).contains("the limit is 1000"));
    assert!(fault(1, "Why [99999999999]?").contains("out of range"));
}
