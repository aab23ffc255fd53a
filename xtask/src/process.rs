//! Other processes, and what a process holds in memory.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Beside the program in a `gpu-check` bundle, and otherwise in the source.
pub fn peer_script(name: &str) -> PathBuf {
    let bundled = std::env::current_exe().map(|program| program.with_file_name("peers"));
    let source = || Path::new(env!("CARGO_MANIFEST_DIR")).join("peers");
    bundled.ok().filter(|folder| folder.is_dir()).unwrap_or_else(source).join(name)
}

/// PyTorch's name for the device of the backend named `backend`, once `python` has `modules`.
pub fn peer_device(backend: &str, python: &Path, modules: &str) -> Result<&'static str> {
    ensure!(!backend.contains("wgpu"), "the peers cannot run on WGPU; use --backend cpu or cuda");
    let import = Command::new(python).args(["-c", &format!("import {modules}")]).output();
    ensure!(
        import.is_ok_and(|import| import.status.success()),
        "{} cannot import {modules}; install xtask/peers/requirements.txt, or name another with --python",
        python.display()
    );
    Ok(if backend.contains("cuda") { "cuda" } else { "cpu" })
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
