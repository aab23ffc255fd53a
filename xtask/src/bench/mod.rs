//! `bench-losses`: time and peak memory of forward plus backward through Burn's autodiff.

mod measure;
mod peers;
mod table;
pub mod workloads;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;
use vcr_train::backend::Job;

use crate::process::PeerChoice;
use measure::measure;
use peers::Peers;

/// A longer list would take the composed form and the peers tens of gigabytes.
const MAX_ITEMS_UNFUSED: usize = 4096;

#[derive(clap::Args)]
pub struct BenchLosses {
    #[command(flatten)]
    peers: PeerChoice,
    /// Only the losses whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Row {
    loss: &'static str,
    lists: usize,
    items: usize,
    fused_ms: f64,
    composed_ms: Option<f64>,
    fused_peak_mb: f64,
    composed_peak_mb: Option<f64>,
    peers_ms: BTreeMap<String, f64>,
    /// The fastest peer's time divided by the fused time.
    speedup: Option<f64>,
}

impl Job for BenchLosses {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let peers = Peers::new::<B>(&self.peers, device)?;
        let mut workloads = workloads::all(align_losses::path::<B>());
        workloads.retain(|workload| workload.loss.contains(&self.only));
        ensure!(!workloads.is_empty(), "no loss's name contains `{}`", self.only);

        let mut rows = Vec::new();
        for workload in workloads {
            let workloads::Workload { loss, lists, items, .. } = workload;
            eprintln!("{loss}, {lists} × {items}");
            let case = workload.case();
            let call = case.load::<B>(device)?;
            let fused = measure::<B>(&call, device)?;
            let fits = items <= MAX_ITEMS_UNFUSED;
            let composed = fits.then(|| align_losses::composed(|| measure::<B>(&call, device)));
            let composed = composed.transpose()?;
            let peers_ms = if fits { peers.time(&case, call())? } else { BTreeMap::new() };
            rows.push(Row {
                loss,
                lists,
                items,
                fused_ms: fused.ms,
                composed_ms: composed.map(|composed| composed.ms),
                fused_peak_mb: fused.peak_mb,
                composed_peak_mb: composed.map(|composed| composed.peak_mb),
                speedup: peers_ms.values().copied().reduce(f64::min).map(|ms| ms / fused.ms),
                peers_ms,
            });
        }
        if self.json {
            let (backend, threads) = (B::name(device), rayon::current_num_threads());
            println!("{}", json!({"backend": backend, "threads": threads, "rows": rows}));
        } else {
            println!("{}", table::render(&rows));
        }
        Ok(())
    }
}
