//! Every command gives a run boxes of the kind that it was trained on.

use serde_json::{Value, json};

use crate::colours::{DETR, SMOLVLM};
use crate::photographs::SIGLIP;
use crate::support::{PRESETS, Sandbox, assert_close, files, json_of, numbers};

const QUICK: &str = "--preset scenes-vanilla --epochs 1";

fn with_rationales() -> Sandbox {
    let sandbox = Sandbox::colours([8, 3, 0]);
    for split in ["train", "val"] {
        sandbox.edit_split(split, |records| {
            for record in records {
                record["rationales"] = json!(["It's a red square.", "The left: blue", "a circle"]);
                record["rationale"] = json!(1);
            }
        });
    }
    sandbox
}

/// Each backbone and each kind of frozen input. `boxes` are the options that `ask` then needs.
fn commands_agree(sandbox: &Sandbox, origin: &str, boxes: &str) {
    let bert = "--set text.input=features --set text.model=models/bert";
    let frozen = format!("--preset scenes-vanilla {bert} --set objects.encoder=models/resnet");
    let own = PRESETS.map(|preset| format!("--preset {preset}"));
    for options in own.into_iter().chain([SIGLIP.into(), SMOLVLM.into(), frozen]) {
        _ = std::fs::remove_dir_all(sandbox.path("run"));
        sandbox.train("run", &format!("{options} --epochs 1"));
        let inputs: Value = serde_json::from_str(&sandbox.read("run/inputs.json")).unwrap();
        assert_eq!(inputs["boxes"]["origin"], origin);

        let record = &sandbox.lines("data/val.jsonl")[0];
        let mut ask =
            sandbox.command(&format!("ask run --json --image data/images/val0.png {boxes}"));
        ask.args(["--question", record["question"].as_str().unwrap()]);
        for (option, key) in [("--answer", "answers"), ("--rationale", "rationales")] {
            for text in record[key].as_array().unwrap() {
                ask.args([option, text.as_str().unwrap()]);
            }
        }
        let asked = json_of(&mut ask);
        let [answers, rationales] =
            ["answers", "rationales"].map(|task| numbers(&asked[task]["probabilities"]));
        let picked =
            (0..4).max_by(|&a, &b| answers[a].total_cmp(&answers[b]).then(b.cmp(&a))).unwrap();

        let predicted = &sandbox.predict()["val0"];
        assert_close(&answers, &predicted[..4], 1e-5);
        assert_close(&rationales, &predicted[4 + 3 * picked..][..3], 1e-5);
        sandbox.json("eval run --dump dump.jsonl --overwrite");
        let dumped = &sandbox.lines("dump.jsonl")[0];
        let right = record["answer"].as_u64().unwrap() as usize;
        assert_close(&numbers(&dumped["answers"]["probabilities"]), &answers, 1e-5);
        let expected = &predicted[4 + 3 * right..][..3];
        assert_close(&numbers(&dumped["rationales"]["probabilities"]), expected, 1e-5);
    }
}

#[test]
fn ask_predict_and_eval_agree_on_the_grid() {
    commands_agree(&with_rationales(), "grid", "");
}

#[test]
fn ask_predict_and_eval_agree_on_detected_boxes() {
    let sandbox = with_rationales();
    sandbox.json(&format!("detect --data data {DETR}"));
    commands_agree(&sandbox, "detected", "");
}

#[test]
fn ask_predict_and_eval_agree_on_annotated_boxes() {
    let sandbox = with_rationales();
    for split in ["train", "val"] {
        sandbox.edit_split(split, |records| {
            for record in records {
                record["question"] = json!("Why is [0] by [1]?");
                record["objects"] = json!([
                    {"name": "person", "box": [0, 0, 20, 30]}, {"name": "cup", "box": [25, 10, 40, 48]},
                ]);
            }
        });
    }
    commands_agree(&sandbox, "annotated", "--box person:0,0,20,30 --box cup:25,10,40,48");
}

#[test]
fn a_run_keeps_its_kind_of_boxes_whatever_becomes_of_the_file() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    let verdicts = |run: &str| {
        sandbox.json(&format!("eval {run} --dump dump.jsonl --overwrite"));
        sandbox.read("dump.jsonl")
    };
    sandbox.train("grid", QUICK);
    let on_grid = verdicts("grid");
    sandbox.json(&format!("detect --data data {DETR}"));
    sandbox.train("detected", QUICK);
    let detected = verdicts("detected");
    assert_ne!(on_grid, detected);
    assert_eq!(verdicts("grid"), on_grid);

    sandbox.json("detect --data data --detector models/detr --threshold 0.9");
    assert_eq!(verdicts("detected"), detected);
    sandbox.remove("data/objects.jsonl");
    assert_eq!(verdicts("detected"), detected);
}

#[test]
fn detections_that_lack_an_image_are_a_problem_that_names_detect() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.json(&format!("detect --data data {DETR}"));
    sandbox.edit_split("objects", |lines| lines.retain(|line| line["image"] != "images/val2.png"));
    sandbox.refuses(&format!("train --data data --out run {QUICK}"), &["val.jsonl", "detect"]);
    assert_eq!(sandbox.command("check --data data").output().unwrap().status.code(), Some(1));
}

#[test]
fn detections_follow_their_threshold_and_their_image() {
    let [sandbox, fresh] = [(); 2].map(|()| Sandbox::colours([0, 3, 0]));
    let objects = |sandbox: &Sandbox, threshold: &str| {
        sandbox.json(&format!("detect --data data --detector models/detr --threshold {threshold}"));
        Vec::from_iter(
            sandbox.lines("data/objects.jsonl").iter().map(|line| line["objects"].clone()),
        )
    };
    let loose = objects(&sandbox, "0.1");
    assert_eq!(objects(&sandbox, "0.9"), objects(&fresh, "0.9"));
    assert_ne!(objects(&sandbox, "0.9"), loose);

    assert_eq!(objects(&sandbox, "0.1"), loose);
    std::fs::copy(sandbox.path("data/images/val1.png"), sandbox.path("data/images/val0.png"))
        .unwrap();
    assert!(objects(&sandbox, "0.1")[0] != loose[0]);
}

#[test]
fn detect_keeps_a_line_of_the_users_own_byte_for_byte() {
    let sandbox = Sandbox::colours([0, 3, 0]);
    let own = r#"{"image":  "images/val0.png", "by": "a team", "objects": [{"name": "dog", "box": [1, 1, 9, 9], "wet": true}]}"#;
    sandbox.write("data/objects.jsonl", own);
    sandbox.json(&format!("detect --data data {DETR}"));
    let lines = sandbox.read("data/objects.jsonl");
    assert_eq!((lines.lines().next(), lines.lines().count()), (Some(own), 3));
}

#[cfg(unix)]
#[test]
fn a_signal_keeps_what_has_been_detected() {
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::colours([0, 200, 0]);
    let mut detect = sandbox.command(&format!("detect --data data {DETR}"));
    sandbox.edited_model("detr", "models/detr", "preprocessor_config.json", json!({"size": 400}));
    let mut child = detect.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
    log.find(|line| line.as_ref().unwrap().contains("200 images")).unwrap().unwrap();
    Command::new("kill").arg(child.id().to_string()).status().unwrap();
    log.for_each(drop);
    assert!(!child.wait().unwrap().success());
    assert!((1..200).contains(&sandbox.lines("data/objects.jsonl").len()));
}

#[cfg(unix)]
#[test]
fn a_dataset_that_cannot_be_written_is_refused_before_the_detector_is_loaded() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;

    let sandbox = Sandbox::colours([0, 3, 0]);
    let set_mode = |name, mode| {
        std::fs::set_permissions(sandbox.path(name), PermissionsExt::from_mode(mode)).unwrap()
    };
    // Loading these would give another error.
    sandbox.edit_weights("models/detr/model.safetensors", |weights| _ = weights.pop_first());
    std::fs::copy(env!("CARGO_BIN_EXE_vcr-train"), sandbox.path("program")).unwrap();
    let mut detect = std::process::Command::new(sandbox.path("program"));
    detect
        .current_dir(sandbox.path(""))
        .args(format!("detect --data data {DETR} --backend cpu").split(' '));
    // Root may write anywhere.
    if sandbox.path("").metadata().unwrap().uid() == 0 {
        set_mode("", 0o755);
        detect.uid(65534);
    }
    let before = files(&sandbox.path("data"));
    set_mode("data", 0o555);
    let log = String::from_utf8(crate::support::ended_with(1, &mut detect).stderr).unwrap();
    set_mode("data", 0o755);
    assert!(log.contains("cannot write") && log.contains("objects.jsonl"), "{log}");
    assert!(files(&sandbox.path("data")) == before);
}
