//! Files and folders as users have them. `vcr-data` tests each reader on its own.

use serde_json::json;

use crate::support::{PRESETS, Sandbox, ended_with};

#[test]
fn invalid_questions_are_skipped_when_asked_but_never_by_predict() {
    let sandbox = Sandbox::new();
    sandbox.edit_split("train", |records| records[0]["answer_label"] = 7.into());
    sandbox.edit_split("val", |records| records[11]["question"] = json!([[99]]));
    std::fs::remove_file(sandbox.path("data/vcr1images/val/000001.jpg")).unwrap();
    sandbox.refuses("train --data data --out run", &["train.jsonl"]);

    let log = sandbox.log("train --data data --out run --epochs 1 --skip-invalid");
    assert!(
        log.contains("1 invalid questions of 24") && log.contains("4 invalid questions of 12"),
        "{log}"
    );
    assert_eq!(sandbox.json("eval run")["questions"], 8);
    assert!(sandbox.log("report run --out report.html").contains("left out 4"));
    sandbox.refuses("predict run --split val --out val.csv", &["val.jsonl", "line 12"]);
    assert_eq!(sandbox.json("predict run --out test.csv")["questions"], 9);

    // The same run as on a dataset without those questions.
    sandbox.edit_split("train", |records| _ = records.remove(0));
    sandbox.edit_split("val", |records| *records = [&records[..3], &records[6..11]].concat());
    sandbox.json("train --data data --out clean --epochs 1");
    assert_eq!(sandbox.weight_gap("run", "clean"), 0.0);
}

#[test]
fn settings_and_studies_read_the_same_however_they_are_saved() {
    let sandbox = Sandbox::new();
    let as_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"));
    sandbox.write(
        "plain.toml",
        "preset = \"scenes-vanilla\"\n[train]\nepochs = 1\nbatch = 8\n[align]\nlambda = 1.0\n",
    );
    sandbox.write("other.toml", as_windows("# 設定\nformat_version = 1.0\nalign.lambda = 1\npreset = 'scenes-vanilla'\n[train]\nbatch = 8.0\nepochs = 1e0\n"));
    for name in ["plain", "other"] {
        sandbox.json(&format!("train --data data --out {name} --config {name}.toml"));
    }
    assert_eq!(sandbox.read("plain/config.toml"), sandbox.read("other/config.toml"));

    sandbox
        .write("a.toml", "seeds = 1\n[set]\ntrain.epochs = 1\n[[variants]]\nname = \"базовый\"\n");
    sandbox.write(
        "b.toml",
        as_windows("set.train.epochs = 1.0\nseeds = 1.0\n[[variants]]\nname = 'базовый'\n"),
    );
    let [a, b] =
        ["a", "b"].map(|name| sandbox.json(&format!("study {name}.toml --data data --out study")));
    assert_eq!(b["trained"], 0);
    assert_eq!(
        [&a["rows"][0]["scores"], &b["rows"][0]["variant"]],
        [&b["rows"][0]["scores"], &json!("базовый")]
    );

    sandbox.write("wide.toml", [0xff, 0xfe, b'p', 0]);
    sandbox.refuses("train --data data --out run --config wide.toml", &["wide.toml", "UTF-8"]);
    sandbox.write("long.toml", " ".repeat(2 << 20));
    sandbox
        .refuses("train --data data --out run --config long.toml", &["long.toml", "longer than"]);
}

#[test]
#[cfg(unix)]
fn a_dataset_is_never_written_to_and_its_images_may_be_a_link() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    std::fs::rename(sandbox.path("data/vcr1images"), sandbox.path("図 with space")).unwrap();
    std::os::unix::fs::symlink(sandbox.path("図 with space"), sandbox.path("data/vcr1images"))
        .unwrap();
    // Permissions do not bind root, but any new file would change a folder's time.
    let times = || {
        ["data", "data/vcr1images/train"]
            .map(|name| sandbox.path(name).metadata().unwrap().modified().unwrap())
    };
    let before = times();
    sandbox.train("linked", &format!("--preset {} --epochs 1 --features other", PRESETS[0]));
    assert_eq!((sandbox.weight_gap("run", "linked"), times()), (0.0, before));
}

#[test]
fn completions_know_the_commands_and_presets() {
    for shell in ["bash", "zsh", "fish"] {
        let script =
            ended_with(0, &mut Sandbox::empty().command(&format!("completions {shell}"))).stdout;
        let script = String::from_utf8(script).unwrap();
        assert!(script.contains("skip-invalid") && script.contains("paper-uniter"), "{shell}");
    }
}
