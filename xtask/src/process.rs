//! Other processes, and what a process holds in memory.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Beside the program in a `gpu-check` bundle, and otherwise in the source.
pub fn peer_script(name: &str) -> PathBuf {
    let bundled = std::env::current_exe().map(|program| program.with_file_name("peers"));
    let source = || Path::new(env!("CARGO_MANIFEST_DIR")).join("peers");
    bundled.ok().filter(|folder| folder.is_dir()).unwrap_or_else(source).join(name)
}

/// The options of a benchmark that has peers.
#[derive(clap::Args)]
pub struct PeerChoice {
    /// Also run the same work in PyTorch, and the losses in Rax; see xtask/peers/requirements.txt
    #[arg(long)]
    peers: bool,
    /// The Python that has them
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,
    /// Go on without a peer that is not installed
    #[arg(long, requires = "peers")]
    skip_missing_peers: bool,
}

impl PeerChoice {
    /// Whether a peer that imports `modules` is to run.
    pub fn has(&self, modules: &str) -> Result<bool> {
        if !self.peers {
            return Ok(false);
        }
        let import = Command::new(&self.python).args(["-c", &format!("import {modules}")]).output();
        if import.is_ok_and(|import| import.status.success()) {
            return Ok(true);
        }
        let missing = format!("{} cannot import {modules}", self.python.display());
        ensure!(
            self.skip_missing_peers,
            "{missing}; install xtask/peers/requirements.txt, or name another with --python"
        );
        println!("skipped a peer: {missing}");
        Ok(false)
    }

    /// PyTorch's name for the device of the backend named `backend`.
    pub fn device(&self, backend: &str) -> Result<&'static str> {
        let is_possible = !self.peers || !backend.contains("wgpu");
        ensure!(is_possible, "the peers cannot run on WGPU; use --backend cpu or cuda");
        Ok(if backend.contains("cuda") { "cuda" } else { "cpu" })
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

/// For work that waits for other processes. At most `jobs` items are under way, and they begin in order.
/// The results are in no order.
pub fn in_parallel<T: Sync, U: Send>(
    jobs: usize,
    items: &[T],
    work: impl Fn(&T) -> U + Sync,
) -> Vec<U> {
    let waiting = Mutex::new(items.iter());
    let next = || waiting.lock().ok()?.next();
    std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| Vec::from_iter(std::iter::from_fn(next).map(&work)));
        let workers: Vec<_> = (0..jobs.max(1)).map(start).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().expect("a worker has crashed"))
            .collect()
    })
}

/// What `command` prints.
pub fn json_from<T: DeserializeOwned>(name: &str, command: &mut Command) -> Result<T> {
    let output = command.stderr(Stdio::inherit()).output().context(name.to_owned())?;
    ensure!(output.status.success(), "{name} failed ({}), for any reason above", output.status);
    serde_json::from_slice(&output.stdout).context(name.to_owned())
}

/// A figure of Linux's `/proc/PID/status`, such as `VmHWM`, in bytes.
pub fn memory(process: &str, figure: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(figure))?;
    Some(1024 * line.split_whitespace().nth(1)?.parse::<u64>().ok()?)
}

/// The bytes that the pool holds, if the device is a GPU.
pub fn reserved_on_gpu(_device: &dyn std::any::Any) -> Option<u64> {
    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    fn reserved<R: cubecl::Runtime>(device: &dyn std::any::Any) -> Option<u64> {
        Some(R::client(device.downcast_ref()?).memory_usage().ok()?.bytes_reserved)
    }
    let found = [
        None,
        #[cfg(feature = "wgpu")]
        reserved::<cubecl::wgpu::WgpuRuntime>(_device),
        #[cfg(feature = "cuda")]
        reserved::<cubecl::cuda::CudaRuntime>(_device),
    ];
    found.into_iter().flatten().next()
}
