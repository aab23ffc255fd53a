//! The kernels that are kept from one start to the next.

use std::process::Stdio;

use crate::{Machine, TRAIN, files_of, wait_until};

#[test]
fn stand_in_of_another_model_shares_no_kernels_and_refuses_bf16_if_it_has_none() {
    let machine = Machine::new();
    let train = |card: &str, out: &str| {
        let log = machine
            .ends_with(0, &format!("STANDIN_SM={card} train --data data --epochs 1 --out {out}"));
        assert!(log.contains(&format!("device: CUDA, Stand-in (sm_{card})")), "{log}");
        machine.count("compile")
    };
    assert!(train("90", "first") > 0 && train("70", "other") > 0);
    assert_eq!(train("90", "second"), 0);
    machine.fails(&format!("STANDIN_SM=70 {TRAIN} --precision bf16"), "no bf16");

    for archive in files_of(&machine.path("vcr-train"), "zip") {
        let bytes = std::fs::read(&archive).unwrap();
        std::fs::write(archive, &bytes[..bytes.len() / 2]).unwrap();
    }
    assert!(train("90", "damaged") > 0);
    assert_eq!(train("90", "mended"), 0);
}

#[test]
fn stand_in_honours_a_users_cubecl_toml() {
    let machine = Machine::new();
    std::fs::write(machine.path("cubecl.toml"), "[compilation]\ncache = { file = 'mine' }\n")
        .unwrap();
    machine.ends_with(0, TRAIN);
    assert_eq!(files_of(&machine.path("mine"), "cbor").len(), 1);
}

#[test]
fn stand_in_keeps_the_kernels_of_processes_that_run_side_by_side() {
    let machine = Machine::new();
    machine.ends_with(0, "prepare --data data");
    let train = |out: &str, precision| {
        format!("train --data data --epochs 1 --out {out}-{precision} --precision {precision}")
    };
    let start = |precision| {
        let mut command = machine.vcr_train(&train("first", precision));
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    for mut child in ["f32", "f16"].map(start) {
        assert!(child.wait().unwrap().success());
    }
    for precision in ["f32", "f16"] {
        machine.ends_with(0, &train("second", precision));
        assert_eq!(machine.count("compile"), 0, "{precision}");
    }
}

#[test]
fn stand_in_keeps_the_kernels_of_a_run_that_is_killed_before_its_first_step() {
    let machine = Machine::new();
    let mut slow = machine.vcr_train(&format!("STANDIN_COMPILE_MS=300 {TRAIN}"));
    let mut child = slow.stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| !files_of(&machine.path("vcr-train"), "zip").is_empty());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!machine.path("run/latest.safetensors").exists());

    machine.ends_with(0, &format!("{TRAIN} --resume"));
    let fresh = Machine::new();
    fresh.ends_with(0, TRAIN);
    // A first start also compiles once to try the headers.
    assert!(machine.count("compile") + 1 < fresh.count("compile"));
}
