//! A split reads the same however it was saved, and its paths stay inside the dataset.

use serde_json::json;
use vcr_data::Token;

use crate::support::{Dataset, assert_refused, lines, records};

/// Stores and runs are named by these.
#[test]
fn fingerprints_never_change() {
    assert_eq!(Dataset::new().fingerprints(), ["a21da0ccddf144e9", "741daa2594ae75ad"]);
}

#[test]
fn the_spelling_of_a_file_changes_nothing() {
    let (dataset, text) = (Dataset::new(), lines(&records()));
    let expected = dataset.fingerprints();
    for respelt in [
        format!("\u{feff}{text}"),
        format!("\n \t\n{}", text.replace('\n', "\r\n\r\n")),
        text.replace('\n', "\n\u{feff}"),
        text.trim_end().into(),
        text.replace('/', "\\/"),
        text.replace('/', "\\\\"),
        text.replace("Why", "\\u0057hy"),
        text.replace(":3,", ":3.0,").replace("[0]", "[0.0]"),
        text.replace("\"answer_label\":3,", "").replace('}', ",\"answer_label\":3e0}"),
        text.replace('{', r#"{"index": 0, "say \"NaN": NaN, "movie": null, "#),
    ] {
        assert_ne!(respelt, text);
        dataset.write("val.jsonl", &respelt);
        assert_eq!(dataset.fingerprints(), expected, "{respelt}");
    }
}

#[test]
fn null_and_nan_labels_are_absent_labels_but_the_word_nan_is_a_word() {
    let dataset = Dataset::new();
    for gap in ["null", "NaN"] {
        let mut record = records().swap_remove(0);
        record["question"] = json!(["\\", "\"NaN"]);
        (record["answer_label"], record["rationale_label"]) = ("gap".into(), "gap".into());
        dataset.write("val.jsonl", record.to_string().replace("\"gap\"", gap));
        let split = dataset.read().unwrap();
        let words: Vec<_> = split.records()[0].question.tokens().collect();
        assert_eq!(words, [Token::Word("\\"), Token::Word("\"NaN")]);
        assert_refused(split.labels(), &["line 1", "answer_label", "missing"]);
    }
}

#[test]
fn an_id_may_be_a_number() {
    let dataset = Dataset::new();
    dataset.edit_records(|records| records[0]["annot_id"] = 17.into());
    assert_eq!(dataset.read().unwrap().records()[0].annot_id, "17");
}

#[test]
fn text_in_any_script_is_kept() {
    let (dataset, words) = (Dataset::new(), ["为什么", "لماذا", "e\u{301}", "👩‍🔧", "a\u{2028}b"]);
    dataset.edit_records(|records| records[0]["question"] = json!(words));
    let split = dataset.read().unwrap();
    assert_eq!(Vec::from_iter(split.records()[0].question.tokens()), words.map(Token::Word));
}

#[test]
fn a_wrong_spelling_is_refused_with_its_cause() {
    let (dataset, text) = (Dataset::new(), lines(&records()));
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = text.bytes().map(|byte| if byte == b'W' { 0xe9 } else { byte }).collect();
    for (bytes, cause) in [
        (utf16, "UTF-16"),
        (latin1, "save it as UTF-8"),
        (text.replace('\n', "\r").into(), "LF or CRLF"),
        (text.replace(":3,", ":\"3\",").into(), "without quotes"),
        (text.replace(":3,", ":2.5,").into(), "whole number"),
        (text.replace(":3,", ":3,\"answer_label\":2,").into(), "duplicate"),
        (text.replace('}', ",}").into(), "not valid JSON"),
        (format!("\n{}", json!(records())).into(), "array"),
        (format!("{:#}", records()[0]).into_bytes(), "indented"),
    ] {
        dataset.write("val.jsonl", bytes);
        assert_refused(dataset.read(), &["val.jsonl, line", cause]);
    }
}

#[test]
fn a_path_cannot_leave_the_image_folder() {
    let dataset = Dataset::new();
    let up = ["..", "../val.jsonl", "a film/../../x", r"..\x", r"a film\..\..\x", ".. /x"];
    let rooted = ["/x", r"\x", r"\\host\share\x", r"C:\x", "c:/x", "C:x", r"\\?\C:\x"];
    for path in up.into_iter().chain(rooted).chain(["", "a\0.jpg"]) {
        for field in ["img_fn", "metadata_fn"] {
            dataset.edit_records(|records| records[1][field] = path.into());
            assert_refused(dataset.read(), &["line 2", field, "inside vcr1images"]);
        }
    }
    for path in ["-a..b@0.jpg", "./..a/b..", "00:01.jpg"] {
        dataset.edit_records(|records| records[1]["img_fn"] = path.into());
        assert_eq!(dataset.read().unwrap().records()[1].img_fn, path);
    }
}

#[cfg(unix)]
mod unix {
    use std::fs::{Permissions, remove_file, rename, set_permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::process::Command;

    use crate::support::{Dataset, IMAGE, METADATA, assert_refused, names_in};

    #[test]
    fn the_image_folder_may_be_a_link() {
        let (dataset, elsewhere) = (Dataset::new(), tempfile::tempdir().unwrap());
        let (expected, moved) = (dataset.fingerprints(), elsewhere.path().join("stills"));
        rename(dataset.path("vcr1images"), &moved).unwrap();
        symlink(&moved, dataset.path("vcr1images")).unwrap();
        assert_eq!(dataset.fingerprints(), expected);
    }

    #[test]
    fn a_dataset_may_be_read_only() {
        let (dataset, expected) = (Dataset::new(), Dataset::new().fingerprints());
        let set_modes = |mode| {
            for name in ["", "val.jsonl", "vcr1images", "vcr1images/a film", IMAGE, METADATA] {
                set_permissions(dataset.path(name), Permissions::from_mode(mode)).unwrap();
            }
        };
        set_modes(0o555);
        assert_eq!(dataset.fingerprints(), expected);
        // Permissions do not hold root back.
        assert_eq!(names_in(dataset.folder()), ["val.jsonl", "vcr1images"]);
        set_modes(0o755);
    }

    #[test]
    fn a_pipe_is_refused_and_not_waited_for() {
        let with_pipe = |name| {
            let dataset = Dataset::new();
            remove_file(dataset.path(name)).unwrap();
            assert!(Command::new("mkfifo").arg(dataset.path(name)).status().unwrap().success());
            dataset
        };
        assert_refused(with_pipe("val.jsonl").read(), &["val.jsonl", "not a regular file"]);
        for name in [IMAGE, METADATA] {
            with_pipe(name).assert_image_problem(&[name, "not a regular file"]);
        }
    }
}
