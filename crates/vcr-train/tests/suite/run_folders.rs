//! A run's files and scores change only when its user asks for that.

use serde_json::{Value, json};

use crate::support::{PRESETS, Sandbox, files};

const RESUME: &str = "train --data data --out run --resume";
const PIECES: &str = "--set text.input=pieces --set text.model=tok";

/// Holds the tokeniser `tok`.
fn with_tokenizer() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.train("learnt", "--epochs 1");
    std::fs::create_dir(sandbox.path("tok")).unwrap();
    sandbox.write("tok/tokenizer.json", sandbox.read("learnt/tokenizer.json"));
    sandbox
}

fn reverse_ids(tokenizer: &mut Value) {
    let ids = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let last = ids.len() as u64 - 1;
    ids.values_mut().for_each(|id| *id = (last - id.as_u64().unwrap()).into());
}

fn lines(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    let text = sandbox.read(&format!("{run}/metrics.jsonl"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn resuming_keeps_the_tokeniser_whatever_has_become_of_its_source() {
    let sandbox = with_tokenizer();
    sandbox.train("whole", &format!("{PIECES} --epochs 3"));
    sandbox.train("run", &format!("{PIECES} --epochs 1"));
    sandbox.edit_json("tok/tokenizer.json", reverse_ids);
    sandbox.json(&format!("{RESUME} --epochs 2"));
    std::fs::remove_dir_all(sandbox.path("tok")).unwrap();
    sandbox.json(&format!("{RESUME} --epochs 3"));
    assert!(
        sandbox.weights("run/latest.safetensors") == sandbox.weights("whole/latest.safetensors")
    );
    assert_eq!(sandbox.json("eval run"), sandbox.json("eval whole"));
}

#[test]
fn an_edit_of_the_tokeniser_or_the_settings_is_noticed() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let config = sandbox.read("run/config.toml");
    sandbox.write("run/config.toml", config.replace("max_objects = 100", "max_objects = 2"));
    sandbox.refuses("eval run", &["objects.max_objects", "100"]);
    sandbox.write("run/config.toml", config.replace("alpha = 10.0", "alpha = 3.0"));
    assert!(sandbox.log("eval run").contains("`align.alpha` is 3.0"));
    sandbox.write("run/config.toml", config);

    sandbox.edit_json("run/tokenizer.json", |tokenizer| {
        tokenizer["normalizer"] =
            json!({"type": "Replace", "pattern": {"String": "e"}, "content": "x"});
    });
    sandbox.refuses("eval run", &["tokenizer.json", "restore"]);
    sandbox.refuses_and_keeps("run", &format!("{RESUME} --epochs 2"), &["tokenizer.json"]);
}

#[test]
fn an_epoch_that_a_step_limit_has_cut_is_finished_later() {
    let sandbox = Sandbox::new();
    sandbox.train("whole", "--epochs 2");
    let cut = sandbox.train("run", "--epochs 2 --set train.steps=2");
    assert!(sandbox.json("eval run") == cut && !sandbox.log("eval run").contains("unfinished"));
    assert!(!sandbox.log(RESUME).contains("loss"), "it has nothing left to do");

    let best = sandbox.json(&format!("{RESUME} --set train.steps=0"));
    assert!(
        sandbox.weights("run/latest.safetensors") == sandbox.weights("whole/latest.safetensors")
    );
    let (run, whole) = (lines(&sandbox, "run"), lines(&sandbox, "whole"));
    assert_eq!([&run[0]["step"], &run[0]["partial"]], [&json!(2), &json!(true)]);
    assert!(run[1..].iter().map(|line| &line["train"]).eq(whole.iter().map(|line| &line["train"])));
    assert_eq!(sandbox.json("eval run"), best);
}

#[test]
fn resuming_is_refused_before_anything_is_written_or_computed() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--epochs 2");
    sandbox.refuses_and_keeps("run", &format!("{RESUME} --epochs 1"), &["epoch 2", "train.epochs"]);
    sandbox.refuses_and_keeps("run", &format!("{RESUME} --set train.steps=2"), &["train.steps"]);

    sandbox.json("scenes --out other --train 9 --val 6 --test 3 --seed 1");
    let other = "train --data other --out run --resume --epochs 3 --features fresh";
    sandbox.refuses_and_keeps("run", other, &["train split"]);
    assert!(files(&sandbox.path("fresh")).keys().all(|file| file.starts_with("checked")));

    sandbox.remove("run/latest.safetensors");
    sandbox.refuses_and_keeps("run", RESUME, &["latest.safetensors", "--init run"]);
    assert!(!sandbox.log("eval run").contains("unfinished"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_path_that_is_not_utf8_is_refused_before_any_feature() {
    use std::os::unix::ffi::OsStrExt;

    let (sandbox, name) = (Sandbox::new(), std::ffi::OsStr::from_bytes(b"caf\xe9"));
    std::fs::rename(sandbox.path("data"), sandbox.path("").join(name)).unwrap();
    let mut command = sandbox.command("train --out run");
    let output = crate::support::ended_with(1, command.arg("--data").arg(name));
    assert!(String::from_utf8(output.stderr).unwrap().contains("not UTF-8"));
    assert!(files(&sandbox.path("features")).keys().all(|file| file.starts_with("checked")));
    assert!(!sandbox.path("run").exists());
}

#[test]
fn the_remedy_for_missing_best_weights_works() {
    let sandbox = Sandbox::new();
    // Nothing is learnt, so the first epoch stays the best.
    sandbox.train("run", "--epochs 2 --set optimizer.learning_rate=1e-30");
    sandbox.remove("run/best.safetensors");
    let words = ["best.safetensors is missing", "--init run/latest.safetensors --epochs 0"];
    sandbox.refuses("eval run", &words);
    sandbox.refuses_and_keeps("run", &format!("{RESUME} --epochs 3"), &words);
    sandbox.json("train --data data --out new --init run/latest.safetensors --epochs 0");
    assert_eq!(sandbox.json("eval new"), lines(&sandbox, "run")[1]["val"]);
}

#[test]
fn cut_off_metrics_are_named_at_once_and_the_remedy_works() {
    let sandbox = Sandbox::new();
    let (scores, text) = (sandbox.train("run", "--epochs 2"), sandbox.read("run/metrics.jsonl"));
    sandbox.write("run/metrics.jsonl", &text[..text.len() - 40]);
    let words = ["metrics.jsonl, line 2", "delete that line"];
    sandbox.refuses_and_keeps("run", &format!("{RESUME} --epochs 3"), &words);
    sandbox.refuses("report run --out page.html", &words);

    sandbox.write("run/metrics.jsonl", text.lines().next().unwrap());
    assert_eq!(sandbox.json(RESUME), scores);
    sandbox.json(&format!("{RESUME} --epochs 3"));
    assert_eq!(Vec::from_iter(lines(&sandbox, "run").iter().map(|line| &line["epoch"])), [1, 3]);
    assert!(!sandbox.log("report run --out page.html").contains("unfinished"));
}

#[test]
fn prepare_names_a_damaged_shard_and_the_remedy_works() {
    let sandbox = Sandbox::new();
    let stores = sandbox.json("prepare --data data");
    let shard = format!("{}/shard-00000.safetensors", stores["stores"][0].as_str().unwrap());
    let whole = std::fs::read(sandbox.path(&shard)).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 2] ^= 1;
    for damaged in [&flipped, &whole[..whole.len() / 2]] {
        sandbox.write(&shard, damaged);
        sandbox.refuses("prepare --data data", &[&shard, "delete it"]);
    }
    sandbox.remove(&shard);
    sandbox.json("prepare --data data");
    assert!(std::fs::read(sandbox.path(&shard)).unwrap() == whole);
}

#[test]
fn an_unfinished_run_is_called_so_wherever_it_is_scored() {
    let sandbox = Sandbox::new();
    sandbox.train("whole", "--epochs 2 --seed 1");
    sandbox.train("run", "--epochs 1");
    sandbox.write(
        "run/config.toml",
        sandbox.read("run/config.toml").replace("\nepochs = 1", "\nepochs = 2"),
    );
    let ask = "ask run --image data/vcr1images/val/000000.jpg --boxes data/vcr1images/val/000000.json --question a --answer b --answer c";
    for command in ["eval run", "predict run --out a.csv", "report whole run --out a.html", ask] {
        assert!(sandbox.log(command).contains("run is unfinished, at 1 of 2 epochs"), "{command}");
    }
    assert!(sandbox.read("a.html").contains("run (unfinished)"));
    assert!(
        sandbox.json("eval run")["unfinished"] == true
            && sandbox.json("eval whole")["unfinished"].is_null()
    );
    sandbox.remove("run/latest.safetensors");
    assert!(sandbox.log("eval run").contains("unfinished"));
}

#[test]
fn any_run_can_be_fine_tuned_on_other_data() {
    for preset in PRESETS {
        let sandbox = Sandbox::trained(preset);
        sandbox.json("scenes --out other --train 9 --val 6 --test 3 --seed 1");
        let train = |run: &str, options: &str| {
            sandbox.json(&format!("train --data other --out {run} --init run {options}"))
        };
        assert_eq!(train("same", "--epochs 0"), sandbox.json("eval run --data other"), "{preset}");
        assert_eq!(sandbox.weight_gap("run", "same"), 0.0);
        train("tuned", "--epochs 1 --set model.dropout=0.1");
        assert!(sandbox.weight_gap("run", "tuned") > 0.0);
        sandbox.refuses(
            "train --data other --out new --init run --set model.width=96",
            &["model.width"],
        );

        std::fs::remove_dir_all(sandbox.path("run")).unwrap();
        sandbox.json("train --data other --out tuned --resume --epochs 2");
    }
}

#[test]
fn a_study_notices_what_has_changed_and_keeps_its_results() {
    let sandbox = with_tokenizer();
    sandbox.write("one.toml", "[[variants]]\nname = 'only'");
    let study = format!("study one.toml --out study {PIECES} --set train.epochs=1 --seeds");
    sandbox.json(&format!("{study} 1 --data data"));
    let refuses = |data: &str, words: &[&str]| {
        sandbox.refuses_and_keeps("study", &format!("{study} 2 --data {data}"), words);
    };
    sandbox.json("scenes --out other --train 9 --val 6 --test 3 --seed 1");
    refuses("other", &["seed-0", "train split"]);

    let tokenizer = sandbox.read("tok/tokenizer.json");
    sandbox.edit_json("tok/tokenizer.json", reverse_ids);
    refuses("data", &["seed-0", "another tokeniser"]);
    // As a run of version 1 has it.
    let variant =
        sandbox.path("study/runs").read_dir().unwrap().next().unwrap().unwrap().file_name();
    let run = format!("study/runs/{}/seed-0", variant.display());
    sandbox.edit_json(&format!("{run}/inputs.json"), |inputs| inputs["tokenizer"] = Value::Null);
    refuses("data", &["seed-0", "another tokeniser"]);
    sandbox.write("tok/tokenizer.json", tokenizer);
    assert_eq!(sandbox.json(&format!("{study} 1 --data data"))["skipped"], 1);

    sandbox.json(&format!("train --data data --out {run} --resume --epochs 2"));
    refuses("data", &["seed-0", "`train.epochs` is 2"]);
}

#[test]
fn only_generated_scenes_are_scenes() {
    let sandbox = Sandbox::new();
    assert!(
        sandbox.log("train --data data --out run --epochs 1").contains("preset: scenes-vanilla")
    );
    for split in vcr_data::SPLITS {
        sandbox.edit_split(split, |records| records[0]["objects"][0] = "person".into());
    }
    let log = sandbox.refuses("train --data data --out real", &["google/siglip"]);
    assert!(log.contains("preset: siglip"), "{log}");
    sandbox.json("report run --out page.html");
    assert!(!sandbox.read("page.html").contains("Generated scenes"));
}

#[test]
fn a_file_gets_the_format_of_its_name_and_replaces_nothing_unasked() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let ask = "ask run --image data/vcr1images/val/000000.jpg --boxes data/vcr1images/val/000000.json --question a --answer b --answer c";
    for (command, extension) in [
        ("report run --out x.csv", ".html"),
        ("predict run --out x.xlsx", ".csv"),
        ("eval run --dump x.csv", ".jsonl"),
        (&format!("{ask} --out x.svg"), ".png"),
    ] {
        sandbox.refuses(command, &["x.", extension]);
    }
    sandbox.json(&format!("{ask} --out o.JPG"));
    assert!(std::fs::read(sandbox.path("o.JPG")).unwrap().starts_with(&[0xff, 0xd8]));

    std::fs::create_dir(sandbox.path("n-charts")).unwrap();
    sandbox.refuses("report run --out n.html", &["n-charts", "--overwrite"]);
    sandbox.json("report run --out n.html --overwrite");
}
