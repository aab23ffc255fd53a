//! What the bundle runs. The most telling comes first, and each result is written as it comes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use vcr_models::Precision;
use vcr_train::backend::{BackendChoice, Job};
use vcr_train::stepper::trains_in;

use crate::process::{cores, in_parallel};

/// A process that checks values holds about this much of the card, with its context.
const MIB_PER_PROCESS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Stage {
    /// `check-losses`, `check-kernels` and `check-models`
    Values,
    /// Training `uniter` and `smolvlm`, in the card's fastest precision
    Speed,
    /// The sweep of products, and all the other benchmarks
    Rest,
}

#[derive(clap::Args)]
pub struct GpuStages {
    /// [default: each of the two that has a hardware GPU here]
    #[arg(value_name = "BACKEND", value_parser = ["cuda", "wgpu"])]
    backends: Vec<String>,
    /// The folder for the results, which are added to any that it has
    #[arg(long, value_name = "DIR", default_value = "gpu-results")]
    out: PathBuf,
    /// Only these stages
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "values,speed,rest",
        overrides_with = "stages"
    )]
    stages: Vec<Stage>,
    /// The Python that has the peers; one that it lacks is skipped
    #[arg(long, value_name = "PROGRAM", default_value = "python3", overrides_with = "python")]
    python: PathBuf,
    /// The most processes at once
    #[arg(long, value_name = "N", default_value_t = cores())]
    jobs: usize,
}

/// A backend's device, as `xtask describe` prints it.
#[derive(Default, Serialize, Deserialize)]
pub struct Device {
    pub description: String,
    is_hardware: bool,
    /// The fastest for training, if it is not f32.
    half_precision: Option<String>,
    /// These three are known only on CUDA.
    pub capability: u32,
    pub multiprocessors: u32,
    pub free_mib: usize,
}

pub struct Describe(Device);

impl Describe {
    pub fn print(backend: BackendChoice) -> Result<()> {
        let (description, is_hardware) = (backend.resolve()?.1, backend.is_hardware()?);
        backend.run(Self(Device { description, is_hardware, ..Device::default() }))
    }
}

impl Job for Describe {
    type Output = ();

    fn run<B: AutodiffBackend>(mut self, device: &B::Device) -> Result<()> {
        let half =
            [Precision::Bf16, Precision::F16].into_iter().find(|&own| trains_in::<B>(own, device));
        self.0.half_precision = half.map(|precision| precision.dtype().name().into());
        #[cfg(all(feature = "cuda", target_os = "linux"))]
        super::ahead::describe_card(device, &mut self.0)?;
        println!("{}", serde_json::to_string(&self.0)?);
        Ok(())
    }
}

/// The arguments of one process.
pub type Task = Vec<String>;

impl GpuStages {
    pub fn run(self) -> Result<()> {
        fs::create_dir_all(&self.out).with_context(|| self.out.display().to_string())?;
        let (mut has_run, mut has_passed) = (false, true);
        let started = Instant::now();
        let say = |line: String| {
            self.write("summary", &format!("[{} s] {line}", started.elapsed().as_secs()))
        };
        for backend in ["cuda", "wgpu"] {
            let is_named = self.backends.iter().any(|named| named == backend);
            if !is_named && !self.backends.is_empty() {
                continue;
            }
            let device = match describe(backend) {
                Ok(device) if device.is_hardware || is_named => device,
                Ok(device) => {
                    say(format!("passing over {}, a software device", device.description))?;
                    continue;
                }
                Err(error) => {
                    say(format!("{error:#}"))?;
                    has_passed &= !is_named;
                    continue;
                }
            };
            say(device.description.clone())?;
            has_run = true;
            for &stage in &self.stages {
                let name = format!("{backend}-{stage:?}").to_lowercase();
                #[cfg(all(feature = "cuda", target_os = "linux"))]
                if backend == "cuda" {
                    let tasks = self.tasks(stage, &device).concat();
                    match super::ahead::compile(&tasks, &device, self.jobs, &self.file("log")?) {
                        Ok(count) => say(format!("{name}: compiled {count} kernels"))?,
                        Err(error) => say(format!("{name}: compiling one at a time ({error:#})"))?,
                    }
                }
                let is_ok = self.run_stage(stage, backend, &device, &name)?;
                say(format!("{name}: {}", if is_ok { "passed" } else { "FAILED" }))?;
                has_passed &= is_ok;
            }
        }
        ensure!(has_run, "this machine has no GPU that works");
        ensure!(has_passed, "something has failed; see {}", self.out.display());
        say("all passed".into())
    }

    /// Those that can share the card, and those that are timed.
    fn tasks(&self, stage: Stage, device: &Device) -> [Vec<Task>; 2] {
        let task = |line: &str| line.split_whitespace().map(String::from).collect::<Task>();
        let parts = |line: &str, count| {
            Vec::from_iter((0..count).map(|at| task(&format!("{line} --part {at}/{count}"))))
        };
        let half =
            device.half_precision.as_ref().map(|half| format!("--set train.precision={half}"));
        let train = |rows: &str| {
            task(&format!("bench-train --only {rows} {}", half.as_deref().unwrap_or_default()))
        };
        match stage {
            Stage::Values => {
                // The models at full width take longest, and come last in their list.
                let models = parts("check-models", 12).into_iter().rev();
                [
                    models
                        .chain(parts("check-kernels", 11))
                        .chain([task("check-losses")])
                        .collect(),
                    Vec::new(),
                ]
            }
            Stage::Speed => {
                [Vec::new(), vec![train("train-uniter"), train("train-smolvlm-shared")]]
            }
            Stage::Rest => {
                let mut timed = vec![task("bench-losses"), task("bench-train")];
                if half.is_some() {
                    timed.push(train("train"));
                }
                [parts("check-kernels --sweep", 8), timed]
            }
        }
    }

    fn run_stage(&self, stage: Stage, backend: &str, device: &Device, name: &str) -> Result<bool> {
        let [shared, timed] = self.tasks(stage, device);
        // What is tuned while processes share the card must not choose the timed runs' kernels.
        let apart = apart_from_kept_tuning()?;
        let jobs = self.jobs.min(device.free_mib / MIB_PER_PROCESS).max(1);
        let mut passed = in_parallel(jobs, &shared, |task| {
            self.run_task(name, task, xtask(task, backend)?.current_dir(apart.path()))
        });
        for task in &timed {
            let mut command = xtask(task, backend)?;
            if backend == "cuda" {
                command.args(["--peers", "--skip-missing-peers", "--python"]).arg(&self.python);
            }
            self.write(name, &format!("== {}", task.join(" ")))?;
            passed.push(self.run_task(name, task, &mut command));
        }
        Ok(passed.into_iter().collect::<Result<Vec<_>>>()?.into_iter().all(|passed| passed))
    }

    fn run_task(&self, name: &str, task: &Task, command: &mut Command) -> Result<bool> {
        let mut child = command.stdout(Stdio::piped()).stderr(self.file("log")?).spawn()?;
        for line in BufReader::new(child.stdout.take().context("it has an output")?).lines() {
            self.write(name, &line?)?;
        }
        let status = child.wait()?;
        if !status.success() {
            self.write(name, &format!("FAILED {} ({status}); see log.txt", task.join(" ")))?;
        }
        Ok(status.success())
    }

    fn file(&self, name: &str) -> Result<File> {
        let path = self.out.join(format!("{name}.txt"));
        File::options()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| path.display().to_string())
    }

    /// To the file, unbuffered, and to the terminal.
    fn write(&self, name: &str, line: &str) -> Result<()> {
        self.file(name)?.write_all(format!("{line}\n").as_bytes())?;
        _ = writeln!(std::io::stdout(), "{line}");
        Ok(())
    }
}

pub fn xtask(arguments: &[impl AsRef<Path>], backend: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments.iter().map(AsRef::as_ref)).args(["--backend", backend]);
    Ok(command)
}

fn describe(backend: &str) -> Result<Device> {
    let output = xtask(&["describe"], backend)?.output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", log.lines().last().unwrap_or("it crashed"));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// A working directory whose processes keep their tuning in it.
fn apart_from_kept_tuning() -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("cubecl.toml"), "[autotune]\ncache = { file = 'tuning' }\n")?;
    Ok(folder)
}
