//! Several cards.

use std::path::Path;

use crate::{Machine, TRAIN, WIDE};

#[test]
fn stand_in_cards_share_smolvlm_in_bf16_and_checkpoint_if_they_are_small() {
    let machine = Machine::new();
    let model =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/vcr-models/tests/encoders/smolvlm");
    std::os::unix::fs::symlink(model, machine.path("model")).unwrap();
    let train =
        "train --data data --epochs 1 --preset smolvlm --set text.model=model --set model.maps=[]";
    let log = machine
        .ends_with(0, &format!("STANDIN_CARDS=2 {train} --out two --devices 0,1 --precision bf16"));
    assert!(!log.contains("gradient checkpointing is on"), "{log}");
    let log = machine
        .ends_with(0, &format!("STANDIN_MIB=256 {train} --out small --set train.batch=2000"));
    assert!(log.contains("gradient checkpointing is on"), "{log}");
}

#[test]
fn stand_in_cards_exchange_through_nccl_or_else_the_host() {
    for (libraries, way) in
        [(&["cuda", "nvrtc"][..], "the host"), (&["cuda", "nvrtc", "nccl"], "NCCL")]
    {
        let machine = Machine::with(libraries);
        let log = machine.ends_with(
            0,
            &format!("STANDIN_CARDS=3 {TRAIN} --preset scenes-tab-vcr --devices 1,2"),
        );
        assert!(
            log.contains(&format!("2 GPUs exchange weights and gradients through {way}")),
            "{log}"
        );
        assert_eq!(machine.count("send") > 0, way == "NCCL");
        machine.fails(&format!("{TRAIN} --resume --devices 0,1"), "names GPU 1");
    }
}

#[test]
fn stand_in_cards_stop_at_a_failure_of_nccl_and_can_do_without_it() {
    let machine = Machine::with(&["cuda", "nvrtc", "nccl"]);
    let train = format!("STANDIN_CARDS=2 STANDIN_BREAK_NCCL=1 {TRAIN} --devices 0,1 --resume");
    machine.fails(&train, "--set train.nccl=false");
    let log = machine.ends_with(0, &format!("{train} --set train.nccl=false"));
    assert!(log.contains("through the host") && machine.count("send") == 0, "{log}");
}

#[test]
fn stand_in_cards_are_all_tried_before_the_first_step() {
    let machine = Machine::with(&["cuda", "nvrtc", "nccl"]);
    let cards = "STANDIN_CARDS=2 STANDIN_MIB=4096,64";
    let log = machine.ends_with(
        0,
        &format!("{cards} {TRAIN} {WIDE} --devices 0,1 --set train.fit_micro_batch=false"),
    );
    let (_, after) = log.split_once("going on with micro-batches of").expect(&log);
    assert!(after.contains("trying the largest micro-batch"), "{log}");
}
