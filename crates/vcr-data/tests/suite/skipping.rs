//! Leaving out the questions that cannot be used.

use serde_json::json;
use vcr_data::Split;

use crate::support::{Dataset, IMAGE, assert_refused};

#[test]
fn what_remains_is_the_split_without_those_lines() {
    let dataset = Dataset::new();
    dataset.edit_records(|records| {
        records[4]["objects"] = json!(["person", "cup", "one too many"]);
        records.extend([json!({}), records[1].clone()]);
        // Two problems, but one line.
        records[2]["answer_label"] = 9.into();
        records[2]["question"] = json!([]);
    });
    dataset.write(IMAGE, "not an image");

    let (split, problems) = Split::read_leniently(dataset.folder(), "val").unwrap();
    assert_eq!((problems.len(), split.left_out()), (4, 3));
    let (check, earlier_text) = (split.check_images(|| ()), split.text_fingerprint().to_owned());
    assert_eq!((check.problems.len(), &check.invalid_questions[..]), (2, &[0, 2, 3][..]));

    let split = split.without(&check.invalid_questions);
    assert_eq!(Vec::from_iter(split.records().iter().map(|record| record.line)), [2, 6]);
    assert_eq!((split.left_out(), split.image_count(), split.image_of(1)), (6, 2, 1));
    assert_ne!(split.text_fingerprint(), earlier_text);

    let clean = Dataset::new();
    clean.edit_records(|records| *records = vec![records[1].clone(), records[5].clone()]);
    let images = split.check_images(|| ()).fingerprint;
    assert_eq!(clean.fingerprints(), [split.text_fingerprint(), &images]);
}

#[test]
fn a_question_is_left_out_once() {
    let split = Dataset::new().read().unwrap().without(&[5, 1, 1]);
    assert_eq!((split.records().len(), split.left_out()), (4, 2));
}

#[test]
fn a_file_with_no_valid_question_is_an_error() {
    let dataset = Dataset::new();
    for (text, cause) in [("\n", "no questions"), ("{}\n", "annot_id"), ("[]", "array")] {
        dataset.write("val.jsonl", text);
        assert_refused(Split::read_leniently(dataset.folder(), "val"), &["val.jsonl", cause]);
    }
}

#[test]
fn scenes_are_recognised_past_a_wrong_first_line() {
    let dataset = Dataset::new();
    assert!(!Split::is_generated(dataset.folder(), "val"));
    dataset.edit_records(|records| {
        records[0] = json!({});
        records[1]["evidence_object"] = 0.into();
    });
    assert!(!Split::is_generated(dataset.folder(), "val"), "real data may name its evidence");
    dataset.edit_records(|records| {
        records[0] = json!({});
        records[1]["evidence_object"] = 0.into();
        records[1]["objects"] = json!(["figure", "figure"]);
    });
    assert!(Split::is_generated(dataset.folder(), "val"));
}
