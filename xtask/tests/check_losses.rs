//! `check-losses` passes on the project's cases, and fails on wrong ones.

use std::process::Command;

use serde_json::{Value, json};

fn check(arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let output = command.arg("check-losses").args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn passes_on(backend: &str, path: &str) {
    let (status, printed) = check(&["--backend", backend]);
    assert!(status == Some(0) && printed.contains(path), "{printed}");
}

#[test]
fn every_case_passes_on_the_cpu() {
    passes_on("cpu", "FusedCpu");
}

#[test]
#[cfg(feature = "wgpu")]
fn every_case_passes_on_wgpu() {
    passes_on("wgpu", "FusedGpu");
}

#[test]
#[cfg(feature = "cuda")]
fn every_case_passes_on_cuda() {
    passes_on("cuda", "FusedGpu");
}

#[test]
fn a_wrong_case_is_named() {
    let right = json!({
        "function": "list_mle", "options": {}, "mask": [[true, true]], "labels": [[2, 1]],
        "scores": [[1.5, 0.3]], "value": 0.2633, "gradient": [[-0.2315, 0.2315]],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let check_with = |key: &str, value: Value| {
        let mut changed = right.clone();
        changed[key] = value;
        std::fs::write(&file, json!([right, changed]).to_string()).unwrap();
        check(&["--backend", "cpu", "--cases", file.path().to_str().unwrap()])
    };
    assert_eq!(check_with("note", json!("harmless")).0, Some(0));
    for (key, value, hint) in [
        ("value", json!(0.264), "`value`, fused"),
        ("gradient", json!([[-0.2315, 0.232]]), "`gradient`, composed"),
        ("gradient", json!(null), "not numbers"),
        ("function", json!("listnet"), "unknown function"),
        ("options", json!({"beta": 1}), "beta"),
        ("options", json!({"alpha": 0}), "above 0"),
        ("scores", json!([[1.5]]), "`scores`"),
        ("mask", json!([]), "`mask`"),
    ] {
        let (status, printed) = check_with(key, value);
        assert!(
            status == Some(1) && printed.contains("case 2") && printed.contains(hint),
            "{printed}"
        );
    }
}
