//! Running a program against the stand-in for a CUDA card, and reading what it has asked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub const LOG: &str = "STANDIN_LOG";
pub const LIBRARY: &str = "libstandin.so";
/// Burn's gradients of `select` and `gather` give a thread a whole column to walk.
const SERIAL_KERNELS: [&str; 2] = ["select_assign", "scatter_kernel"];
const SERIAL_THREADS: u64 = 4096;

/// The repository's root.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Beside the program in a `gpu-check` bundle, and otherwise built from the source.
pub fn library() -> Result<PathBuf> {
    let bundled = env::current_exe()?.with_file_name("standin").join(LIBRARY);
    if bundled.exists() {
        return Ok(bundled);
    }
    // In a folder of its own, it waits for no other build and makes none stale.
    let target = workspace().join("target/standin");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--quiet", "--release", "--package", "standin", "--target-dir"]);
    let status = cargo.arg(&target).current_dir(workspace()).status();
    ensure!(status.context("cannot start Cargo")?.success(), "Cargo failed; see above");
    Ok(target.join("release").join(LIBRARY))
}

/// The libraries, in a folder that also holds their log and the program's cache of kernels.
pub struct StandIn(PathBuf);

impl StandIn {
    /// `names` are some of `cuda`, `nvrtc` and `nccl`.
    pub fn new(folder: &Path, library: &Path, names: &[&str]) -> Result<Self> {
        fs::create_dir_all(folder)?;
        for name in names {
            std::os::unix::fs::symlink(library, folder.join(format!("lib{name}.so")))?;
        }
        Ok(Self(std::path::absolute(folder)?))
    }

    /// Points `command` at the stand-in.
    pub fn attach<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let folders =
            ["LD_LIBRARY_PATH", "CUDA_PATH", "XDG_CACHE_HOME"].map(|name| (name, &self.0));
        command.envs(folders).env(LOG, self.log())
    }

    /// The same for the emulator, which keeps the kernels for later runs in `kept`.
    pub fn emulate<'a>(&self, command: &'a mut Command, kept: &Path) -> Result<&'a mut Command> {
        let [sources, kernels] = ["sources", "kernels"].map(|name| kept.join(name));
        fs::create_dir_all(&sources)?;
        let variables = [("STANDIN_SOURCES", sources), ("STANDIN_EMULATE", kernels)];
        // Its memory is the host's.
        Ok(self.attach(command).envs(variables).env("STANDIN_MIB", "2048"))
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("requests.log")
    }

    pub fn clear_log(&self) {
        _ = fs::remove_file(self.log());
    }
}

/// What a part of the log holds.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// By the first word of each line, and `serial` for the launches that are.
    events: BTreeMap<String, usize>,
    pub kernels: BTreeMap<String, usize>,
    pub peak_bytes: u64,
    /// What a card would refuse, or compute with any values.
    pub findings: BTreeSet<String>,
    /// The emulator's kernels that have no instruction for the tensor cores.
    pub without_tensor_cores: BTreeSet<String>,
}

impl Counts {
    /// From the byte `start` of `log` on.
    pub fn read(log: &Path, start: usize) -> Result<Self> {
        let mut counts = Self::default();
        for line in fs::read_to_string(log)?[start..].lines() {
            let words: Vec<_> = line.split(' ').collect();
            *counts.events.entry(words[0].into()).or_default() += 1;
            match words[..] {
                ["held", bytes] => counts.peak_bytes = counts.peak_bytes.max(bytes.parse()?),
                ["launch", threads, kernel] => {
                    *counts.kernels.entry(kernel.into()).or_default() += 1;
                    let walks = SERIAL_KERNELS.iter().any(|name| kernel.starts_with(name));
                    let is_serial = walks && threads.parse::<u64>()? <= SERIAL_THREADS;
                    *counts.events.entry("serial".into()).or_default() += usize::from(is_serial);
                }
                ["load", kernel, "false"] => _ = counts.without_tensor_cores.insert(kernel.into()),
                ["fault" | "undefined", ..] => _ = counts.findings.insert(line.into()),
                _ => {}
            }
        }
        Ok(counts)
    }

    pub fn of(&self, event: &str) -> usize {
        self.events.get(event).copied().unwrap_or(0)
    }
}
