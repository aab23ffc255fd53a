//! Whatever happens to a file, it is refused by name or read as it now stands.

use std::fs;

use serde_json::{Value, json};
use vcr_data::store::{FeatureStore, Manifest};
use vcr_data::{Metadata, Result, Split, Task};

use crate::images::{JPEGS, PNGS};
use crate::leaderboard::Submission;
use crate::mutator::{damaged_bytes, swapped_values};
use crate::support::{
    Dataset, IMAGE, METADATA, Store, assert_refused, fixture, lines, metadata, records,
};

const CASES: usize = 1000;

fn damaged_json(original: &Value) -> Vec<Vec<u8>> {
    let swapped = swapped_values(original, CASES).map(|value| value.to_string().into_bytes());
    damaged_bytes(original.to_string().as_bytes(), CASES).chain(swapped).collect()
}

/// What was read, unless it was refused in a message that names `file`.
#[track_caller]
fn unless_refused<T: std::fmt::Debug>(outcome: Result<T>, file: &str) -> Option<T> {
    if outcome.is_err() {
        assert_refused(outcome, &[file]);
        return None;
    }
    outcome.ok()
}

#[test]
fn a_damaged_record_is_left_out_or_read_as_written_and_spares_its_neighbours() {
    let (dataset, records) = (Dataset::new(), records());
    let (intact, mut accepted) = (dataset.read().unwrap(), 0);
    for line in damaged_json(&records[3]) {
        let (before, after) = (lines(&records[..1]), lines(&records[5..]));
        dataset.write("val.jsonl", [before.as_bytes(), &line, b"\n", after.as_bytes()].concat());
        let (split, problems) = Split::read_leniently(dataset.folder(), "val").unwrap();
        let [first, middle @ .., last] = split.records() else { panic!("{problems:?}") };
        assert_eq!((first, &last.question), (&intact.records()[0], &intact.records()[5].question));
        assert_eq!(middle.is_empty() && !line.is_empty(), !problems.is_empty());

        let [record] = middle else { continue };
        let written: Value = serde_json::from_slice(&line).unwrap();
        assert_eq!(json!(record.objects), written["objects"]);
        assert_eq!(json!(record.question), written["question"]);
        assert_eq!(json!(record.answer_choices), written["answer_choices"]);
        assert_eq!(json!(record.rationale_choices), written["rationale_choices"]);
        assert_eq!(json!(record.labels.map(|labels| labels.answer)), written["answer_label"]);
        let answer = record.labels.map_or(0, |labels| labels.answer);
        assert_eq!(record.phrasings(Task::Rationale(answer)).len(), 4);
        assert_ne!(split.text_fingerprint(), intact.text_fingerprint());
        accepted += 1;
    }
    assert!(accepted > CASES / 10, "{accepted}");
}

#[test]
fn damaged_metadata_is_refused_or_gives_the_written_boxes_inside_the_image() {
    let dataset = Dataset::new();
    let (split, mut accepted) = (dataset.read().unwrap(), 0);
    for bytes in damaged_json(&metadata()) {
        dataset.write(METADATA, &bytes);
        if let Some(outlines) = unless_refused(split.load_outlines(0), "0.json") {
            assert!(outlines.iter().flatten().flatten().flatten().all(|x| x.is_finite()));
        }
        let Some(read) = unless_refused(Metadata::read(&dataset.path(METADATA)), "0.json") else {
            continue;
        };
        // Keys that are not read need not be UTF-8.
        let written: Value = serde_json::from_str(&String::from_utf8_lossy(&bytes)).unwrap();
        assert_eq!(read.boxes.len(), written["boxes"].as_array().unwrap().len());
        for (index, corners) in read.boxes.iter().enumerate() {
            for (at, side) in ["width", "height", "width", "height"].into_iter().enumerate() {
                let number = |value: &Value| value.as_f64().unwrap() as f32;
                let stated = number(&written["boxes"][index][at]);
                assert_eq!(corners[at], stated.clamp(0.0, number(&written[side])));
            }
        }
        accepted += 1;
    }
    assert!(accepted > CASES / 10, "{accepted}");
}

#[test]
fn a_damaged_png_is_refused_or_decodes_as_before() {
    let dataset = Dataset::new();
    let split = dataset.read().unwrap();
    for png in PNGS.map(|name| fixture(&format!("{name}.png"))) {
        dataset.write(IMAGE, &png);
        let intact = split.load_image(0).unwrap().pixels;
        for bytes in damaged_bytes(&png, CASES / 4) {
            dataset.write(IMAGE, bytes);
            let image = unless_refused(split.load_image(0), "0.jpg");
            assert!(image.is_none_or(|image| image.pixels == intact));
        }
    }
}

/// JPEG has no checksum, so the most to ask is that features of the intact image are not reused.
#[test]
fn a_damaged_jpeg_is_refused_or_changes_the_fingerprint() {
    let dataset = Dataset::new();
    dataset.edit_records(|records| records.truncate(1));
    for jpeg in JPEGS.map(|name| fixture(&format!("{name}.jpg"))) {
        dataset.write(IMAGE, &jpeg);
        let intact = dataset.check().fingerprint;
        for bytes in damaged_bytes(&jpeg, CASES / 4) {
            dataset.write(IMAGE, bytes);
            let check = dataset.check();
            assert_eq!(check.problems.len(), check.invalid_questions.len());
            assert_ne!(check.fingerprint, intact);
        }
    }
}

#[test]
fn damage_to_a_leaderboard_file_is_refused_or_stays_in_the_rows_it_touched() {
    let (submission, mut accepted) = (Submission::new(Dataset::new()), 0);
    for bytes in damaged_bytes(submission.text.as_bytes(), CASES) {
        let Some(rows) = unless_refused(submission.read(&bytes), "val.csv") else { continue };
        let text = String::from_utf8(bytes).unwrap();
        let has_line = |line: &str| text.lines().any(|found| found == line);
        let mut lines = submission.text.lines();
        let has_header = has_line(lines.next().unwrap());
        assert_eq!(rows.len(), submission.rows.len());
        for ((row, intact), line) in rows.iter().zip(&submission.rows).zip(lines) {
            assert_eq!(row.id, intact.id);
            assert!(row == intact || !has_line(line) || !has_header, "{text}");
        }
        accepted += 1;
    }
    assert!(accepted > CASES / 20, "{accepted}");
}

#[test]
fn a_damaged_shard_is_named_or_gives_the_stored_values() {
    for has_entry_checksums in [true, false] {
        let (store, mut refused) = (Store::filled("data"), 0);
        if !has_entry_checksums {
            store.drop_entry_checksums(1);
        }
        for bytes in damaged_bytes(&fs::read(store.shard(1)).unwrap(), 2 * CASES) {
            fs::write(store.shard(1), bytes).unwrap();
            refused += usize::from(unless_refused(store.read_all(), "shard-00001").is_none());
        }
        assert!(refused > CASES, "{refused}");
    }
}

#[test]
fn a_damaged_manifest_is_refused_or_gives_the_stored_values() {
    let store = Store::filled("data");
    let folder = store.folder().display().to_string();
    for bytes in damaged_json(&json!(store.manifest)) {
        fs::write(store.folder().join("store.json"), bytes).unwrap();
        unless_refused(store.read_all(), &folder);
        // An imported store has nothing but its own manifest to be compared with.
        let trusting = Manifest::read(store.folder())
            .and_then(|manifest| FeatureStore::open(store.folder(), &manifest));
        let entry = trusting.and_then(|store| Ok(store.entry(7)?.to_vec()));
        assert!(unless_refused(entry, &folder).is_none_or(|entry| entry == Store::entry(7)));
    }
}
