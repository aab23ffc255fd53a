//! The same call in PyTorch and in Rax, each in a process of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use burn::prelude::*;

use crate::case::{Case, Outcome};
use crate::process::{PeerChoice, json_from, peer_script};

/// Each with what it imports.
const SCRIPTS: [(&str, &str); 2] = [("torch_losses.py", "torch"), ("rax_losses.py", "rax")];

pub struct Peers {
    python: PathBuf,
    device: &'static str,
    scripts: Vec<&'static str>,
}

#[derive(serde::Deserialize)]
struct Timing {
    ms: f64,
    value: f64,
    gradient_norm: f64,
}

impl Peers {
    pub fn new<B: Backend>(choice: &PeerChoice, device: &B::Device) -> Result<Self> {
        let (device, mut scripts) = (choice.device(&B::name(device))?, Vec::new());
        for (script, modules) in SCRIPTS {
            if choice.has(modules)? {
                scripts.push(script);
            }
        }
        Ok(Self { python: choice.python.clone(), device, scripts })
    }

    /// Each peer's time in milliseconds, once its result is seen to be ours.
    pub fn time<B: Backend>(&self, case: &Case, ours: Outcome<B>) -> Result<BTreeMap<String, f64>> {
        if self.scripts.is_empty() {
            return Ok(BTreeMap::new());
        }
        let value: f64 = ours.value.into_scalar().elem();
        let gradients = Tensor::cat(ours.gradients.into_iter().map(|named| named.1).collect(), 0);
        let norm: f64 = gradients.square().sum().sqrt().into_scalar().elem();

        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, serde_json::to_vec(case)?)?;
        let mut times = BTreeMap::new();
        for script in &self.scripts {
            let mut command = Command::new(&self.python);
            command.arg(peer_script(script)).arg(file.path());
            command.args([self.device, &rayon::current_num_threads().to_string()]);
            let timings: BTreeMap<String, Timing> = json_from(script, &mut command)?;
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
