//! Benchmarks and checks for contributors: `cargo xtask --help`.

mod bench;
mod case;
mod check;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use vcr_train::backend::BackendChoice;

/// Benchmarks and checks for contributors
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
struct Cli {
    #[command(subcommand)]
    task: Task,
    /// Where to compute; a GPU backend is built on first use
    #[arg(long, global = true, value_enum, default_value_t)]
    backend: BackendChoice,
}

#[derive(Subcommand)]
enum Task {
    /// Compare the losses' values and gradients with reference cases
    CheckLosses(check::CheckLosses),
    /// Time the losses, forward plus backward, and measure their memory
    BenchLosses(bench::BenchLosses),
}

fn main() -> ExitCode {
    let Cli { task, backend } = Cli::parse();
    let outcome = match (missing_feature(backend), task) {
        (Some(feature), _) => run_with(feature),
        (None, Task::CheckLosses(check)) => backend.run(check).map(|()| ExitCode::SUCCESS),
        (None, Task::BenchLosses(bench)) => backend.run(bench).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn missing_feature(backend: BackendChoice) -> Option<&'static str> {
    match backend {
        BackendChoice::Wgpu if !cfg!(feature = "wgpu") => Some("wgpu"),
        BackendChoice::Cuda if !cfg!(feature = "cuda") => Some("cuda"),
        _ => None,
    }
}

/// A Cargo alias cannot pass features on, so this builds itself again.
fn run_with(feature: &str) -> Result<ExitCode> {
    eprintln!("building with `--features {feature}`");
    let status = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["run", "--release", "--package", "xtask", "--features", feature, "--manifest-path"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"))
        .arg("--")
        .args(std::env::args_os().skip(1))
        .status()
        .context("cannot start Cargo")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
