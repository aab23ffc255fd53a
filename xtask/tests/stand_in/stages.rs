//! What the bundle of `gpu-check` runs.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use crate::{Machine, wait_until};

/// `gpu-stages` would first build itself with the other backend.
#[test]
#[cfg(feature = "wgpu")]
fn stand_in_check_that_is_killed_leaves_its_results() {
    let machine = Machine::new();
    let mut command = machine.xtask("gpu-stages cuda --out results");
    let mut child = command.process_group(0).stdout(Stdio::null()).spawn().unwrap();
    let summary =
        || std::fs::read_to_string(machine.path("results/summary.txt")).unwrap_or_default();
    wait_until(|| summary().contains('\n'));
    // SAFETY: it only sends a signal, to the group that was just started.
    unsafe { libc::killpg(child.id() as i32, libc::SIGKILL) };
    child.wait().unwrap();
    assert!(summary().contains("CUDA, Stand-in (sm_90)"), "{}", summary());
}
