use std::fs;

use vcr_data::store::Origin;

use crate::workspace::{DETECTION, VAL, Workspace, assert_names, entries, regions};

#[test]
fn every_container_gives_the_same_rows() {
    for (annotated, has_whole) in [("annotated", false), ("annotated.tsv", true)] {
        for detections in ["detections", "pixels", "detections.tsv"] {
            let work = Workspace::new();
            let imported = work.bottom_up(&[annotated], &[detections]).unwrap();
            let expected = VAL.map(|image| regions(image, has_whole, 4));
            assert_eq!(entries(&imported.stores[0]), expected, "{annotated}, {detections}");
        }
    }
}

#[test]
fn detections_alone_stand_in_for_the_objects() {
    let work = Workspace::new();
    let imported = work.bottom_up(&[], &["detections.tsv"]).unwrap();
    let layout = imported.layout.unwrap();
    assert_eq!((layout.whole_image, layout.annotated), (Origin::Derived, Origin::Derived));
    let expected = VAL.map(|(image, objects)| {
        let mut rows = regions((image, objects), true, 4);
        let nearest = (0..objects).rev().map(|detection| detection as f32);
        for (row, detection) in rows.iter_mut().zip([1.5].into_iter().chain(nearest)) {
            row[4..].copy_from_slice(&[DETECTION, image as f32, detection, 0.5]);
        }
        rows
    });
    assert_eq!(entries(&imported.stores[0]), expected);
}

#[test]
fn rows_are_found_across_files_under_any_naming() {
    for naming in ["N", "clip_00.N@0", "clip_00.N@0.png", "/data/vcr1images/film/clip_00.N@0.png"] {
        let work = Workspace::new();
        let table = fs::read_to_string(work.path("bottom-up/detections.tsv")).unwrap();
        for (image, _) in VAL {
            let id = format!("val-{image}");
            let cells = table.lines().find_map(|line| line.strip_prefix(&id)).unwrap();
            let row = format!("{}{cells}\n", naming.replace('N', &image.to_string()));
            fs::write(work.path(&format!("bottom-up/part.{image}")), row).unwrap();
        }
        let imported = work.bottom_up(&["annotated"], &["part.4", "part.7"]).unwrap();
        assert_eq!(entries(&imported.stores[0]), VAL.map(|image| regions(image, false, 4)));
    }
}

#[test]
fn wrong_rows_are_refused_by_their_id() {
    for (from, to, key, fault) in [
        ("val-4\t", "val-9\t", "val-4", "has no .npz file or TSV row"),
        ("val-4\t64", "val-4\t640", "val-4", "is for an image of 640 × 48"),
        ("val-4\t64\t48\t4", "val-4\t64\t48\t3", "val-4", "damaged"),
        ("test-5", "val-7", "val-7", "is the second entry"),
    ] {
        let work = Workspace::new();
        work.edit("bottom-up/detections.tsv", from, to);
        let problem = work.refusal(work.bottom_up(&[], &["detections.tsv"]));
        assert_names(problem, "detections.tsv", key, fault);
    }
}

#[test]
fn cut_off_files_are_refused() {
    let work = Workspace::new();
    work.cut("bottom-up/detections.tsv", 10);
    let problem = work.refusal(work.bottom_up(&[], &["detections.tsv"]));
    assert_names(problem, "detections.tsv", "train-1", "cut off");

    let file = "vcr_val_clip_00.4@0.npz";
    work.cut(&format!("bottom-up/detections/{file}"), 30);
    assert_names(work.refusal(work.bottom_up(&[], &["detections"])), file, "", "cut off");
}

#[test]
fn detections_do_not_pass_for_annotated_boxes_and_nothing_is_not_a_source() {
    let work = Workspace::new();
    let problem = work.refusal(work.bottom_up(&["detections.tsv"], &[]));
    assert_names(problem, "detections.tsv", "val-7", "has 4 boxes");
    assert_names(work.refusal(work.bottom_up(&[], &[])), "val.jsonl", "", "nothing to import");
}
