//! `bench-train`: questions per second and peak memory, beside the same models in PyTorch.

mod peer;
mod rows;
mod worker;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use vcr_models::Precision;
use vcr_train::backend::BackendChoice;

use crate::process::{PeerChoice, json_from};
use crate::table::three_digits;
use peer::Peer;
use rows::{Request, Work, Workload};
use worker::Outcome;

#[derive(clap::Args)]
pub struct BenchTrain {
    #[command(flatten)]
    peers: PeerChoice,
    /// Only the rows whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Change a setting on both sides, such as train.precision=bf16; can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Do our side of the request in this folder
    #[arg(long, hide = true)]
    worker: Option<PathBuf>,
    /// Launch every kernel that a run with peers would, without them
    #[arg(long, hide = true)]
    rehearse: bool,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    unit: &'static str,
    per_second: f64,
    peer_per_second: Option<f64>,
    speedup: Option<f64>,
    peak_mb: Option<f64>,
    peer_peak_mb: Option<f64>,
    warm_up_seconds: Option<f64>,
    /// The alignment loss's part of a step's time.
    alignment_share: Option<f64>,
    /// The largest relative difference between the two sides' losses, from the same weights.
    loss_gap: Option<f64>,
}

impl BenchTrain {
    pub fn run(self, backend: BackendChoice) -> Result<()> {
        if let Some(folder) = &self.worker {
            if backend == BackendChoice::Cpu {
                vcr_train::keep_freed_memory();
            } else {
                vcr_train::keep_freed_memory_per_thread();
            }
            return backend.run(worker::Worker::read(folder)?);
        }
        let (backend, device) = backend.resolve()?;
        let name = backend.to_possible_value().context("every backend has a name")?;
        let name = name.get_name();
        let mut workloads = rows::all(backend != BackendChoice::Cpu);
        workloads.retain(|workload| workload.name.contains(&self.only));
        ensure!(!workloads.is_empty(), "no row's name contains `{}`", self.only);

        let peers = workloads.iter().map(|workload| Peer::new(&self.peers, name, workload));
        let peers = peers.collect::<Result<Vec<_>>>()?;

        if !self.json {
            println!("{device}\n{}", line(HEADER.map(Into::into)));
        }
        let (mut rows, mut failures) = (Vec::new(), Vec::new());
        for (workload, peer) in workloads.iter().zip(peers) {
            // If the two sides fail together, ours may still work alone.
            for peer in peer.iter().map(Some).chain([None]) {
                match self.measure(workload, name, peer) {
                    Ok(row) => {
                        if !self.json {
                            println!("{}", line(row.cells()));
                        }
                        rows.push(row);
                        break;
                    }
                    Err(error) => failures.push(format!("{}: {error:#}", workload.name)),
                }
            }
        }
        if self.json {
            let threads = rayon::current_num_threads();
            println!("{}", json!({"device": device, "threads": threads, "rows": rows}));
        }
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }

    fn measure(&self, workload: &Workload, backend: &str, peer: Option<&Peer>) -> Result<Row> {
        eprintln!("\n{}", workload.name);
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path();
        let request = workload.lay_out(folder, &self.set)?;
        let both = |request: &Request, folder: &Path| {
            request.write(folder)?;
            let ours = our_side(folder, backend)?;
            anyhow::Ok((peer.map(|peer| peer.run(folder, request, &ours)).transpose()?, ours))
        };
        let mut loss_gap = None;
        if (peer.is_some() || self.rehearse) && workload.work == Work::Train {
            let (theirs, ours) = if workload.is_heavy {
                let folder = &folder.join("proof");
                both(&workload.lay_out_narrow(folder, &self.set)?.as_proof()?, folder)?
            } else {
                both(&request.as_proof()?, folder)?
            };
            // On CUDA both sides multiply f32 in TF32, each with kernels of its own.
            let tolerance = match (request.settings.train.precision, backend) {
                (Precision::F32, "cuda") => 1e-2,
                (Precision::F32, _) => 1e-3,
                _ => 5e-2,
            };
            loss_gap =
                theirs.map(|theirs| peer::loss_gap(&ours, &theirs, tolerance)).transpose()?;
        }
        let (theirs, ours) = both(&request, folder)?;
        Ok(Row {
            name: workload.name,
            unit: if workload.work == Work::Regions { "images" } else { "questions" },
            per_second: ours.per_second,
            peer_per_second: theirs.as_ref().map(|theirs| theirs.per_second),
            speedup: theirs.as_ref().map(|theirs| ours.per_second / theirs.per_second),
            peak_mb: ours.peak_mb,
            peer_peak_mb: theirs.and_then(|theirs| theirs.peak_mb),
            warm_up_seconds: ours.warm_up_seconds,
            alignment_share: ours.alignment_share,
            loss_gap,
        })
    }
}

/// In a process of its own, so that the peak memory is this row's.
fn our_side(folder: &Path, backend: &str) -> Result<Outcome> {
    let mut command = Command::new(std::env::current_exe()?);
    json_from(
        "our side",
        command.args(["bench-train", "--backend", backend, "--worker"]).arg(folder),
    )
}

const HEADER: [&str; 9] = [
    "",
    "of",
    "per second",
    "PyTorch",
    "speedup",
    "peak MB",
    "PyTorch MB",
    "warm-up s",
    "alignment %",
];

impl Row {
    fn cells(&self) -> impl Iterator<Item = String> {
        let alignment = self.alignment_share.map(|share| 100.0 * share);
        let rates = [Some(self.per_second), self.peer_per_second, self.speedup];
        let rest = [self.peak_mb, self.peer_peak_mb, self.warm_up_seconds, alignment];
        let numbers = rates.into_iter().chain(rest).map(|own| own.map_or("–".into(), three_digits));
        [self.name.into(), self.unit.into()].into_iter().chain(numbers)
    }
}

/// The columns have fixed widths, since each row is printed as soon as it is measured.
fn line(cells: impl IntoIterator<Item = String>) -> String {
    let cell =
        |(column, cell)| if column == 0 { format!("{cell:20}") } else { format!("{cell:>12}") };
    cells.into_iter().enumerate().map(cell).collect()
}
