//! No command loses a user's file, leaks a path, or does finished work again.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::colours::SMOLVLM;
use crate::support::{Sandbox, files};

const STUDY: &str = "study alignment --data data --seeds 1 --set train.epochs=1";

/// Starts both at once, and counts those that succeed.
fn race(sandbox: &Sandbox, commands: [String; 2]) -> usize {
    let start = |command: String| {
        sandbox.command(&command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    commands
        .map(start)
        .into_iter()
        .map(|mut child| child.wait().unwrap())
        .filter(|end| end.success())
        .count()
}

#[test]
fn a_study_replaces_only_results_that_it_has_written() {
    let sandbox = Sandbox::new();
    sandbox.train("project/runs/first", "--epochs 1");
    sandbox.write("project/results.md", "mine");
    sandbox.refuses_and_keeps("project", &format!("{STUDY} --out project"), &["results.md"]);

    sandbox.json(&format!("{STUDY} --out study"));
    sandbox.json(&format!("{STUDY} --out study"));
    sandbox.write("study/results.md", sandbox.read("study/results.md") + "My notes");
    sandbox.refuses_and_keeps("study", &format!("{STUDY} --out study"), &["results.md"]);
}

#[test]
fn two_processes_share_a_study_and_neither_reports_a_failure() {
    let sandbox = Sandbox::new();
    assert_eq!(race(&sandbox, [(); 2].map(|()| format!("{STUDY} --out study"))), 2);
    assert!(!sandbox.read("study/results.md").contains("Failed"));
    assert_eq!(sandbox.read("study/runs.csv").lines().count(), 4);
}

#[test]
fn a_study_finds_its_runs_by_their_settings() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{STUDY} --out study"));
    let folders = Vec::from_iter(sandbox.path("study/runs").read_dir().unwrap().flatten());
    for (number, folder) in folders.iter().enumerate() {
        std::fs::rename(folder.path(), sandbox.path(&format!("study/runs/{number}"))).unwrap();
    }
    assert_eq!(sandbox.json(&format!("{STUDY} --out study"))["trained"], 0);
}

#[test]
fn folds_are_not_trained_again_for_a_column_that_no_model_reads() {
    let sandbox = Sandbox::new();
    let study = format!("{STUDY} --out study --folds 3");
    assert_eq!(sandbox.json(&study)["trained"], 9);
    for split in ["train", "val"] {
        sandbox.edit_split(split, |records| {
            records.iter_mut().for_each(|record| record["topic"] = json!("colour"))
        });
    }
    assert_eq!(sandbox.json(&study)["trained"], 0);
}

#[test]
fn a_report_has_no_absolute_path() {
    use base64::Engine;

    let sandbox = Sandbox::trained("scenes-vanilla");
    sandbox.json("train --data data --init run --out tuned");
    sandbox.json("report tuned run --out page.html");
    let mut text = sandbox.read("page.html");
    for download in text.clone().split("octet-stream;base64,").skip(1) {
        let bytes = base64::prelude::BASE64_STANDARD.decode(download.split('"').next().unwrap());
        text += &String::from_utf8(bytes.unwrap()).unwrap();
    }
    assert!(text.contains("train.init = ./run") && text.contains("scored_on"));
    assert!(!text.contains("with space"));
}

#[test]
fn of_two_exports_to_one_folder_one_appears_whole() {
    let sandbox = Sandbox::trained("scenes-vanilla");
    sandbox.train("other", "--epochs 1 --seed 1");
    let whole = ["run", "other"].map(|run| {
        sandbox.json(&format!("export {run} --out alone-{run}"));
        files(&sandbox.path(&format!("alone-{run}")))
    });
    for out in 0..10 {
        assert_eq!(
            race(&sandbox, ["run", "other"].map(|run| format!("export {run} --out {out}"))),
            1
        );
        assert!(whole.contains(&files(&sandbox.path(&out.to_string()))));
    }
}

#[test]
fn an_export_has_what_the_auto_classes_look_for() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.train("run", &format!("{SMOLVLM} --epochs 1"));
    sandbox.json("export run --out shared");
    let config: Value = serde_json::from_str(&sandbox.read("shared/adapter_config.json")).unwrap();
    assert_eq!(config["auto_mapping"]["base_model_class"], "Idefics3ForConditionalGeneration");
    assert_eq!(
        sandbox.read("shared/tokenizer.json"),
        sandbox.read("models/smolvlm/tokenizer.json")
    );
}

#[test]
fn a_resume_leaves_the_file_that_tensorboard_is_reading() {
    let sandbox = Sandbox::trained("scenes-vanilla");
    let events = || {
        let mut all = files(&sandbox.path("run"));
        all.retain(|name, _| name.to_string_lossy().starts_with("events."));
        all
    };
    let before = events();
    sandbox.json("train --data data --out run --resume --epochs 2");
    let after = events();
    assert!(!before.is_empty() && after != before);
    assert!(before.iter().all(|(name, bytes)| after[name].starts_with(bytes)));
}
