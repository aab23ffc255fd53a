//! The same call in PyTorch and in Rax, each in a process of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

use crate::case::{Case, Outcome};

const SCRIPTS: [&str; 2] = ["torch_losses.py", "rax_losses.py"];

pub struct Peers {
    python: PathBuf,
    device: &'static str,
}

#[derive(serde::Deserialize)]
struct Timing {
    ms: f64,
    value: f64,
    gradient_norm: f64,
}

impl Peers {
    pub fn new<B: Backend>(python: PathBuf, device: &B::Device) -> Result<Self> {
        let name = B::name(device);
        ensure!(!name.contains("wgpu"), "the peers cannot run on WGPU; use --backend cpu or cuda");
        let import = Command::new(&python).args(["-c", "import torch, rax"]).output();
        ensure!(
            import.is_ok_and(|import| import.status.success()),
            "{} cannot import torch and rax; install xtask/peers/requirements.txt, or name another with --python",
            python.display()
        );
        Ok(Self { python, device: if name.contains("cuda") { "cuda" } else { "cpu" } })
    }

    /// Each peer's time in milliseconds, once its result is seen to be ours.
    pub fn time<B: Backend>(&self, case: &Case, ours: Outcome<B>) -> Result<BTreeMap<String, f64>> {
        let value: f64 = ours.value.into_scalar().elem();
        let gradients = Tensor::cat(ours.gradients.into_iter().map(|named| named.1).collect(), 0);
        let norm: f64 = gradients.square().sum().sqrt().into_scalar().elem();

        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, serde_json::to_vec(case)?)?;
        let mut times = BTreeMap::new();
        for script in SCRIPTS {
            let output = Command::new(&self.python)
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(script))
                .arg(file.path())
                .args([self.device, &rayon::current_num_threads().to_string()])
                .stderr(Stdio::inherit())
                .output()?;
            ensure!(output.status.success(), "{script} failed, for the reason above");
            let timings: BTreeMap<String, Timing> =
                serde_json::from_slice(&output.stdout).context(script)?;
            for (peer, timing) in timings {
                let pairs = [(timing.value, value), (timing.gradient_norm, norm)];
                ensure!(
                    pairs.iter().all(|(theirs, ours)| (theirs - ours).abs() <= 1e-3 * ours.abs()),
                    "{peer} computes another {}: its value and gradient norm beside ours are {pairs:?}",
                    case.function
                );
                times.insert(peer, timing.ms);
            }
        }
        Ok(times)
    }
}
