use vcr_data::store::{Manifest, Origin};

use crate::workspace::{VAL, Workspace, assert_names, entries, files_in, regions};

#[test]
fn objects_and_the_listed_detections_follow_an_absent_whole_image() {
    let work = Workspace::new();
    let sources = files_in(&work.path("uniter"));
    let imported = work.uniter("val", "annotated", "detections").unwrap();
    let folder = Manifest::imported_folder(&work.path("features"), "regions", "uniter", "val");
    assert_eq!(entries(&folder), VAL.map(|image| regions(image, false, 4)));

    let layout = imported.layout.unwrap();
    let origins = (layout.whole_image, layout.annotated, layout.detections);
    assert_eq!(origins, (Origin::Absent, Origin::Given, true));
    assert_eq!(Manifest::read(&folder).unwrap().imported.unwrap().layout, Some(layout));
    assert_eq!(imported.stores, [folder]);
    assert_eq!(files_in(&work.path("uniter")), sources, "no lock file appears");
}

#[test]
fn compressed_and_old_databases_give_a_whole_image_and_the_confident_detections() {
    let work = Workspace::new();
    let imported = work.uniter("val", "annotated-compressed", "detections-all").unwrap();
    assert_eq!(imported.layout.unwrap().whole_image, Origin::Given);
    assert_eq!(
        entries(&imported.stores[0]),
        [regions(VAL[0], true, 12), regions(VAL[1], true, 10)]
    );
}

#[test]
fn the_text_database_names_the_images_and_confirms_the_tokens() {
    let work = Workspace::new();
    let picture = "dataset/vcr1images/film/clip_00.7@0.png";
    std::fs::rename(work.path(picture), work.path("dataset/vcr1images/film/other.png")).unwrap();
    work.edit("dataset/val.jsonl", "clip_00.7@0.png", "other.png");
    let problem = work.refusal(work.uniter("val", "annotated", "detections"));
    assert_names(problem, "data.mdb", "vcr_gt_val_other.npz", "is missing");

    for (split, questions) in [("train", 4), ("val", 3), ("test", 2)] {
        let notes = work.uniter_with_text(split).unwrap().notes;
        assert_eq!(
            notes[1],
            format!("the stored token ids equal ours in all {questions} questions")
        );
    }
}

#[test]
fn a_few_other_tokens_are_noted_and_many_are_refused() {
    let work = Workspace::new();
    work.edit("dataset/val.jsonl", r#"["are""#, r#"["is""#);
    let note = work.uniter_with_text("val").unwrap().notes.remove(1);
    assert!(note.contains("in 1 of 3 questions, first in val-1, where the question"), "{note}");

    let work = Workspace::new();
    work.edit("dataset/val.jsonl", r#"["Soup"]"#, r#"["soup"]"#);
    let fault =
        "in 3 of 3 questions, first here, where rationale 1 is stored as [18] and we make [17]";
    assert_names(work.refusal(work.uniter_with_text("val")), "data.mdb", "val-0", fault);
}

#[test]
fn other_labels_are_refused() {
    let work = Workspace::new();
    work.edit("dataset/val.jsonl", r#""answer_label": 3"#, r#""answer_label": 0"#);
    assert_names(work.refusal(work.uniter_with_text("val")), "data.mdb", "val-2", "labels [3, 1]");
}

#[test]
fn boxes_of_another_image_are_refused() {
    let key = "vcr_gt_val_clip_00.4@0.npz";
    for (to, fault) in [
        ("[30, 16, 46, 44, 1]", "puts object 1 at"),
        ("[20, 16, 36, 44, 1], [1, 1, 2, 2, 1]", "has 2 boxes"),
    ] {
        let work = Workspace::new();
        work.edit("dataset/vcr1images/film/clip_00.4@0.json", "[20, 16, 36, 44, 1]", to);
        let problem = work.refusal(work.uniter("val", "annotated", "detections"));
        assert_names(problem, "feat_numbb100/data.mdb", key, fault);
    }
}

#[test]
fn a_cut_off_database_is_refused_with_the_first_lost_key() {
    let work = Workspace::new();
    work.cut("uniter/detections/feat_th0.2_max100_min10/data.mdb", 4096);
    let problem = work.refusal(work.uniter("val", "annotated", "detections"));
    assert_names(problem, "data.mdb", "vcr_val_clip_00.7@0.npz", "cut off");
}

#[test]
fn swapped_databases_are_refused() {
    let work = Workspace::new();
    let problem = work.refusal(work.uniter("val", "detections", "annotated"));
    assert_names(problem, "detections", "", "name the img_db of the annotated objects");
}

#[test]
fn annotated_boxes_in_another_order_are_matched_by_overlap() {
    let work = Workspace::new();
    let file = work.path("dataset/vcr1images/film/clip_00.7@0.json");
    let mut metadata: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    metadata["boxes"].as_array_mut().unwrap().rotate_left(1);
    std::fs::write(file, metadata.to_string()).unwrap();
    let mut expected = VAL.map(|image| regions(image, false, 4));
    expected[0][1..=3].rotate_left(1);
    assert_eq!(
        entries(&work.uniter("val", "annotated", "detections").unwrap().stores[0]),
        expected
    );
}
