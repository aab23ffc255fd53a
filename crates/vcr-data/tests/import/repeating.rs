//! Importing where an earlier import has been.

use std::fs;

use vcr_data::import::BottomUp;
use vcr_data::store::Manifest;

use crate::workspace::{VAL, Workspace, entries, regions};

const SHARD: &str = "shard-00000.safetensors";

#[test]
fn a_corrected_import_follows_a_refused_one() {
    let work = Workspace::new();
    work.edit("bottom-up/detections.tsv", "val-4\t64", "val-4\t65");
    work.refusal(work.bottom_up(&["annotated"], &["detections.tsv"]));
    work.edit("bottom-up/detections.tsv", "val-4\t65", "val-4\t64");
    let imported = work.bottom_up(&["annotated"], &["detections.tsv"]).unwrap();
    assert_eq!(entries(&imported.stores[0]), VAL.map(|image| regions(image, false, 4)));
}

#[test]
fn an_unfinished_store_is_resumed_or_gives_way_to_other_files() {
    let work = Workspace::new();
    let store = work.bottom_up(&["annotated"], &[]).unwrap().stores.remove(0);
    for (annotated, has_whole) in [("annotated", false), ("annotated.tsv", true)] {
        fs::remove_file(store.join(SHARD)).unwrap();
        work.bottom_up(&[annotated], &[]).unwrap();
        assert_eq!(entries(&store), VAL.map(|image| regions(image, has_whole, 0)));
    }
}

#[test]
fn a_finished_store_is_kept_and_other_files_need_another_name() {
    let work = Workspace::new();
    let store = work.bottom_up(&[], &["detections"]).unwrap().stores.remove(0);
    let before = entries(&store);
    let error = work.bottom_up(&[], &["pixels"]).unwrap_err().to_string();
    assert!(error.contains("choose another name"), "{error}");
    assert_eq!(entries(&store), before);

    let source = BottomUp::default().with_detections([work.path("bottom-up/pixels")]);
    let other = work.import("val", |import| import.named("mine").bottom_up(&source, |_| ()));
    assert_eq!(Manifest::read(&other.unwrap().stores[0]).unwrap().encoder, "imported:mine");
}

#[test]
fn moved_files_are_the_same_source_and_are_not_read_again() {
    let work = Workspace::new();
    let first = work.bottom_up(&["annotated"], &["detections.tsv"]).unwrap();
    fs::rename(work.path("bottom-up/annotated"), work.path("objects")).unwrap();
    fs::rename(work.path("bottom-up/detections.tsv"), work.path("found.tsv")).unwrap();
    let source = BottomUp::default()
        .with_annotated([work.path("objects")])
        .with_detections([work.path("found.tsv")]);
    let mut steps = Vec::new();
    let again = work.import("val", |import| import.bottom_up(&source, |step| steps.push(step)));
    assert_eq!(again.unwrap(), first);
    let written = steps.iter().filter(|step| step.stage == "regions");
    assert_eq!(written.map(|step| (step.done, step.total)).collect::<Vec<_>>(), [(2, 2)]);
}
