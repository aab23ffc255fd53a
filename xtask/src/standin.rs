//! Running a program against the stand-in for a CUDA card, and reading what it has asked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub const LOG: &str = "STANDIN_LOG";
/// Burn's gradients of `select` and `gather` give a thread a whole column to walk.
const SERIAL_KERNELS: [&str; 2] = ["select_assign", "scatter_kernel"];
const SERIAL_THREADS: u64 = 4096;

/// The libraries, in a folder that also holds their log and the worthless kernels that they make.
pub struct StandIn(PathBuf);

impl StandIn {
    /// `libraries` are some of `cuda`, `nvrtc` and `nccl`.
    pub fn build(folder: &Path, libraries: &[&str]) -> Result<Self> {
        let (source, built) = (folder.join("standin.rs"), folder.join("libstandin.so"));
        std::fs::write(&source, include_str!("../standin/lib.rs"))?;
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-O", "-o"]).args([&built, &source]);
        ensure!(rustc.status().context("cannot start rustc")?.success(), "rustc failed; see above");
        for library in libraries {
            std::os::unix::fs::symlink(&built, folder.join(format!("lib{library}.so")))?;
        }
        Ok(Self(folder.into()))
    }

    /// Points `command` at the stand-in, and starts a new log.
    pub fn attach<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        _ = std::fs::remove_file(self.log());
        let folders =
            ["LD_LIBRARY_PATH", "CUDA_PATH", "XDG_CACHE_HOME"].map(|name| (name, &self.0));
        command.envs(folders).env(LOG, self.log())
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("requests.log")
    }
}

/// What a part of the log holds.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// By the first word of each line, and `serial` for the launches that are.
    events: BTreeMap<String, usize>,
    pub kernels: BTreeMap<String, usize>,
    pub peak_bytes: u64,
}

impl Counts {
    /// From the byte `start` of `log` on.
    pub fn read(log: &Path, start: usize) -> Result<Self> {
        let mut counts = Self::default();
        for line in std::fs::read_to_string(log)?[start..].lines() {
            let words: Vec<_> = line.split(' ').collect();
            *counts.events.entry(words[0].into()).or_default() += 1;
            if let ["held", bytes] = words[..] {
                counts.peak_bytes = counts.peak_bytes.max(bytes.parse()?);
            } else if let ["launch", threads, kernel] = words[..] {
                *counts.kernels.entry(kernel.into()).or_default() += 1;
                let walks = SERIAL_KERNELS.iter().any(|name| kernel.starts_with(name));
                let is_serial = walks && threads.parse::<u64>()? <= SERIAL_THREADS;
                *counts.events.entry("serial".into()).or_default() += usize::from(is_serial);
            }
        }
        Ok(counts)
    }

    pub fn of(&self, event: &str) -> usize {
        self.events.get(event).copied().unwrap_or(0)
    }
}
