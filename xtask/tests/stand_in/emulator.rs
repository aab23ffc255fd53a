//! The emulator's short cases, and that the checks notice a mistake in a kernel.

use std::process::Command;

/// Returns whether it has passed, and what it has printed.
fn emulate(arguments: &str, plant: Option<&str>) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command
        .arg("gpu-emulate")
        .args(arguments.replace("XTASK", env!("CARGO_BIN_EXE_xtask")).split(' '));
    let output = command.envs(plant.map(|plant| ("STANDIN_PLANT", plant))).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn passes(arguments: &str, verdict: &str) {
    let (has_passed, printed) = emulate(arguments, None);
    assert!(has_passed && printed.contains(verdict), "{printed}");
}

#[test]
fn stand_in_trains_a_transformer_as_the_cpu_does() {
    passes("uniter --sm 80 --modes exact", "all 1 runs pass");
}

#[test]
fn stand_in_recovers_from_an_overflow_on_a_turing_card() {
    passes("overflow --sm 75", "all 1 runs pass");
}

#[test]
fn stand_in_gets_the_right_products_from_the_winner_of_tuning() {
    let check = "--sm 90 -- XTASK check-kernels --backend cuda --only tuned --only bf16";
    passes(check, "ok tuned products, bf16");
}

#[test]
fn stand_in_of_turing_gets_the_right_products_from_its_tensor_cores() {
    let check = "--sm 75 -- XTASK check-kernels --backend cuda --only MultiRows --only f16";
    passes(check, "ok products by SimpleMultiRows, f16");
}

#[test]
fn stand_in_before_hopper_is_asked_for_no_bulk_copies() {
    let check = "--sm 80 -- XTASK check-kernels --backend cuda --only Tma --only bf16";
    passes(check, "skipped products by SpecializedTma");
}

#[test]
fn stand_in_fails_the_attention_with_swapped_registers_or_without_a_barrier() {
    let check = "--sm 80 -- XTASK check-kernels --backend cuda --only causal --only f32";
    passes(check, "ok causal attention");
    let swap = r#""r"\(reg_a_1\), "r"\(reg_a_2\)|||"r"(reg_a_2), "r"(reg_a_1)"#;
    for plant in
        [format!("attend_backward_keys|||{swap}"), r"attend_f|||__syncthreads\(\);|||".into()]
    {
        let (has_passed, printed) = emulate(check, Some(&plant));
        assert!(!has_passed && printed.contains("FAILED causal attention"), "{plant}\n{printed}");
    }
}
