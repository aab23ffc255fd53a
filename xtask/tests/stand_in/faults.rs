//! A card that is full, or breaks.

use std::path::Path;

use crate::{Machine, TRAIN, WIDE, files_of};

#[test]
fn stand_in_with_little_memory_gets_smaller_micro_batches_or_a_refusal() {
    let machine = Machine::new();
    machine.fails(&format!("STANDIN_MIB=12 {TRAIN} {WIDE}"), "out of memory");
    assert!(files_of(&machine.path("run"), "safetensors").is_empty());

    let log = machine.ends_with(0, &format!("STANDIN_MIB=96 {TRAIN} {WIDE} --resume"));
    assert!(log.contains("going on with micro-batches of"), "{log}");
    let log = machine.ends_with(0, "STANDIN_MIB=48 predict run --split val --out val.csv");
    assert!(log.contains("going on with micro-batches of"), "{log}");
    assert_eq!(std::fs::read_to_string(machine.path("val.csv")).unwrap().lines().count(), 25);
}

#[test]
fn stand_in_that_breaks_ends_every_command_before_anything_is_saved() {
    let (machine, words) =
        (Machine::new(), "the GPU has failed (the driver reports CUDA_ERROR_LAUNCH_FAILED)");
    machine.ends_with(0, TRAIN);
    let (launches, run) =
        (machine.count("launch"), std::fs::read(machine.path("run/latest.safetensors")).unwrap());
    // In the trial pass, and at several places within the epoch.
    for at in [20, launches / 2, launches * 2 / 3, launches * 5 / 6] {
        machine.fails(
            &format!("STANDIN_BREAK_AT={at} train --data data --out run --epochs 2 --resume"),
            words,
        );
        assert!(std::fs::read(machine.path("run/latest.safetensors")).unwrap() == run);
    }

    let bert =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/vcr-models/tests/encoders/bert");
    std::os::unix::fs::symlink(bert, machine.path("bert")).unwrap();
    let stored = files_of(&machine.path("features"), "safetensors");
    for command in [
        "eval run --dump out.txt",
        "predict run --out out.txt",
        "ask run --image data/vcr1images/val/000000.jpg --boxes data/vcr1images/val/000000.json \
         --question why --answer red --answer blue",
        "prepare --data data --set text.input=features --set text.model=bert --set text.max_pieces=32",
    ] {
        machine.fails(&format!("STANDIN_BREAK_AT=10 {command}"), words);
    }
    assert!(!machine.path("out.txt").exists());
    let words_stores = files_of(&machine.path("features"), "safetensors").into_iter();
    assert!(
        !stored.is_empty()
            && !words_stores.into_iter().any(|shard| shard.to_string_lossy().contains("words"))
    );
}

#[test]
fn stand_in_that_is_too_small_for_one_run_trains_the_rest_of_the_study() {
    let machine = Machine::new();
    let study = "[[variants]]\nname = 'wide'\nset = { model.inner_width = 65536 }\n[[variants]]\nname = 'small'";
    std::fs::write(machine.path("two.toml"), study).unwrap();
    let options = "--data data --out study --preset scenes-uniter --seeds 1 --set train.epochs=1";
    let log = machine.ends_with(1, &format!("STANDIN_MIB=96 study two.toml {options}"));
    assert_eq!(log.matches("this run failed, and the study goes on").count(), 1, "{log}");
    assert!(log.contains("out of memory"), "{log}");
    let verdicts = files_of(&machine.path("study/runs"), "jsonl");
    assert!(verdicts.iter().any(|file| file.to_string_lossy().contains("verdicts")), "{log}");
}
