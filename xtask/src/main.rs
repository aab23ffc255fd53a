//! Benchmarks and checks for contributors: `cargo xtask --help`.

mod bench;
mod case;
mod check;
#[cfg(target_os = "linux")]
mod data;
#[cfg(target_os = "linux")]
mod emulate;
mod generated;
mod gpu_check;
mod kernels;
mod parity;
mod process;
#[cfg(target_os = "linux")]
mod scale;
#[cfg(target_os = "linux")]
mod standin;
mod table;
mod tensors;
#[cfg(target_os = "linux")]
mod trace;
mod train;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use vcr_train::Settings;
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
    /// Compare every kernel with its plain form, value by value
    CheckKernels(kernels::CheckKernels),
    /// Compare the gradients of every backbone with the CPU's, over a few training steps
    CheckModels(parity::CheckModels),
    /// Time training, evaluation and `prepare`, and measure their memory
    BenchTrain(train::BenchTrain),
    /// Measure a run on generated data of VCR's size, and reading features from disk
    #[cfg(target_os = "linux")]
    BenchScale(scale::BenchScale),
    /// Measure reading a large parquet file, and making rationales from explanations
    #[cfg(target_os = "linux")]
    BenchData(data::BenchData),
    /// Build a bundle that runs the checks and benchmarks on a GPU machine without Rust
    GpuCheck(gpu_check::GpuCheck),
    /// Run here what that bundle runs
    GpuStages(gpu_check::GpuStages),
    /// Run the CUDA build's kernels on an emulated card, and compare their values with the CPU's
    #[cfg(target_os = "linux")]
    GpuEmulate(emulate::GpuEmulate),
    /// Count what an update asks of a CUDA card, with a stand-in for the card
    #[cfg(target_os = "linux")]
    GpuTrace(trace::GpuTrace),
    /// Name the device that --backend comes to
    Device,
    #[command(hide = true)]
    Describe,
    #[command(hide = true)]
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    CompileAhead(gpu_check::ahead::CompileAhead),
}

impl Task {
    fn run(self, backend: BackendChoice) -> Result<()> {
        match self {
            Self::CheckLosses(check) => backend.run(check),
            Self::BenchLosses(bench) => backend.run(bench),
            Self::CheckKernels(check) => backend.run(check),
            Self::CheckModels(check) => backend.run(check),
            Self::BenchTrain(bench) => bench.run(backend),
            #[cfg(target_os = "linux")]
            Self::BenchScale(bench) => bench.run(),
            #[cfg(target_os = "linux")]
            Self::BenchData(bench) => bench.run(),
            Self::GpuCheck(bundle) => bundle.run(),
            Self::GpuStages(stages) => stages.run(),
            #[cfg(target_os = "linux")]
            Self::GpuEmulate(emulate) => emulate.run(),
            #[cfg(target_os = "linux")]
            Self::GpuTrace(trace) => trace.run(),
            Self::Device => backend.resolve().map(|(_, device)| println!("{device}")),
            Self::Describe => gpu_check::Describe::print(backend),
            #[cfg(all(feature = "cuda", target_os = "linux"))]
            Self::CompileAhead(compile) => backend.run(compile),
        }
    }
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if std::env::var_os(scale::AS_VCR_TRAIN).is_some() {
        return vcr_train::main();
    }
    let Cli { task, backend } = Cli::parse();
    let _subscription = vcr_train::print_events();
    let outcome = match missing_features(&task, backend) {
        Some(features) => run_with(features),
        None => task.run(backend).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        vcr_train::backend::restart_if_cuda_was_found(&error);
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// `settings` with each of `changes`, which are `KEY=VALUE`.
fn changed(
    mut settings: Settings,
    changes: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Settings> {
    for change in changes {
        let (key, value) = change.as_ref().split_once('=').context("--set takes KEY=VALUE")?;
        settings = settings.with(key, value)?;
    }
    settings.validate()?;
    Ok(settings)
}

fn missing_features(task: &Task, backend: BackendChoice) -> Option<&'static str> {
    let has_both = cfg!(all(feature = "wgpu", feature = "cuda"));
    match backend {
        _ if matches!(task, Task::GpuCheck(_) | Task::GpuStages(_)) && !has_both => {
            Some("wgpu,cuda")
        }
        #[cfg(target_os = "linux")]
        _ if matches!(task, Task::GpuTrace(_) | Task::GpuEmulate(_)) && !cfg!(feature = "cuda") => {
            Some("cuda")
        }
        BackendChoice::Wgpu if !cfg!(feature = "wgpu") => Some("wgpu"),
        BackendChoice::Cuda if !cfg!(feature = "cuda") => Some("cuda"),
        _ => None,
    }
}

/// A Cargo alias cannot pass features on, so this builds itself again.
fn run_with(features: &str) -> Result<ExitCode> {
    eprintln!("building with `--features {features}`");
    let status = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["run", "--release", "--package", "xtask", "--features", features, "--manifest-path"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"))
        .arg("--")
        .args(std::env::args_os().skip(1))
        .status()
        .context("cannot start Cargo")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
