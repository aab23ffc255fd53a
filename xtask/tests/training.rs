//! The training benchmarks and `check-models` run, at sizes that take a moment.

use std::process::Command;

fn xtask(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.current_dir(env!("CARGO_TARGET_TMPDIR"));
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn models_pass_on(backend: &str) -> String {
    let printed = xtask(&format!("check-models --narrow --backend {backend}"));
    for preset in [
        "vanilla",
        "tab-vcr",
        "r2c",
        "uniter",
        "villa",
        "vl-bert",
        "siglip",
        "smolvlm",
        "qwen3-vl-2b",
    ] {
        assert!(printed.contains(&format!("ok {preset}, F32")), "{printed}");
    }
    printed
}

#[test]
fn all_models_pass_on_the_cpu() {
    let printed = models_pass_on("cpu");
    assert!(!printed.contains("gradient 0.0e0"), "something was compared with itself: {printed}");
}

#[test]
#[cfg(feature = "cuda")]
fn all_models_pass_on_cuda() {
    models_pass_on("cuda");
}

#[test]
fn bench_train_prints_its_rows() {
    let printed = xtask(
        "bench-train --backend cpu --json --only uniter --set model.width=12 \
         --set model.layers=1 --set model.inner_width=8",
    );
    let json: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let rows = json["rows"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| &row["name"]).collect();
    assert_eq!(names, ["train-uniter", "worst-uniter", "eval-uniter"]);
    assert!(rows.iter().all(|row| row["per_second"].is_f64() && row["peer_per_second"].is_null()));
}

#[test]
#[cfg(target_os = "linux")]
fn bench_scale_prints_its_figures() {
    let printed = xtask("bench-scale --questions 100 --scratch .");
    assert!(printed.contains("to the first step") && printed.contains("cold cache"), "{printed}");
}
