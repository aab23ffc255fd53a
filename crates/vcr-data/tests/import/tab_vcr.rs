use std::fs;

use vcr_data::import::TabVcr;
use vcr_data::store::Manifest;

use crate::workspace::{Rows, VAL, Workspace, assert_names, entries, regions};

#[test]
fn new_tags_count_words_after_tags_are_written_out() {
    let work = Workspace::new();
    let imported = work.tab_vcr("val", "val").unwrap();
    assert_eq!(entries(&imported.stores[0]), VAL.map(|image| regions(image, true, 4)));

    let split = work.split("val");
    let tags = Manifest::imported_folder(
        &work.path("features"),
        "tags",
        "tab-vcr",
        split.text_fingerprint(),
    );
    // "table" and "soup" each follow a tag on two objects. A match on a tag is dropped.
    let first = [[0, 6, 3], [3, 3, 2], [8, 1, 3], [8, 3, 3]];
    let first: Rows = first.map(|row: [u8; 3]| row.map(f32::from).into()).into();
    assert_eq!(entries(&tags), [first, vec![], vec![]]);
    assert_eq!(imported.stores[1], tags);
    assert_eq!(imported.notes, ["4 new tags in 1 of 3 questions"]);
}

#[test]
fn a_split_without_any_new_tag_has_a_store_that_opens() {
    let work = Workspace::new();
    assert_eq!(
        entries(&work.tab_vcr("test", "test").unwrap().stores[1]),
        [Rows::new(), Rows::new()]
    );
}

#[test]
fn attributes_alone_give_no_detections() {
    let work = Workspace::new();
    let source = TabVcr::new(work.path("tab-vcr/attribute_features_val.h5"));
    let imported = work.import("val", |import| import.tab_vcr(&source, |_| ())).unwrap();
    assert!(!imported.layout.unwrap().detections);
    assert_eq!(entries(&imported.stores[0]), VAL.map(|image| regions(image, true, 0)));
}

#[test]
fn files_for_other_data_are_refused() {
    let work = Workspace::new();
    let pickle = "question_annotid2detidx.pkl";
    assert_names(work.refusal(work.tab_vcr("val", "train")), pickle, "val-0", "is missing");

    for (from, to, file, key, fault) in [
        ("val-4", "val-9", "new_tag_features_val.h5", "9", "is missing"),
        ("val-4", "val-7", "attribute_features_val.h5", "7/features", "has 4 rows"),
        ("val-4", "unnumbered", "val.jsonl", "img_id", "must end in the number"),
        (r#", "table", "?""#, "", pickle, "val-0", "names word 5 of a sentence of 5"),
    ] {
        let work = Workspace::new();
        work.edit("dataset/val.jsonl", from, to);
        assert_names(work.refusal(work.tab_vcr("val", "val")), file, key, fault);
    }
}

#[test]
fn a_cut_off_file_is_refused_with_the_first_lost_group() {
    let work = Workspace::new();
    work.cut("tab-vcr/attribute_features_val.h5", 400);
    let problem = work.refusal(work.tab_vcr("val", "val"));
    assert_names(problem, "attribute_features_val.h5", "4", "cut off");
}

#[test]
fn a_pickle_that_calls_a_function_is_refused_and_nothing_runs() {
    let work = Workspace::new();
    let (pickle, trace) = ("question_annotid2detidx.pkl", work.path("made-by-the-pickle"));
    let call = format!("cos\nmkdir\n(V{}\ntR.", trace.display());
    fs::write(work.path("tab-vcr/val_pickles_first_sense_match").join(pickle), call).unwrap();
    assert_names(work.refusal(work.tab_vcr("val", "val")), pickle, "", "damaged");
    assert!(!trace.exists());
}
