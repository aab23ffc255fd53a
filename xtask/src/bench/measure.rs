//! The median time and the peak memory of a call. `peers/timing.py` times the peers alike.

use std::time::{Duration, Instant};

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use peak_alloc::PeakAlloc;

use crate::case::Call;
use crate::process::reserved_on_gpu;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const WARM_UP: Duration = Duration::from_millis(200);
const MEASURED: Duration = Duration::from_millis(700);
const MIN_CALLS: usize = 3;

#[derive(Clone, Copy)]
pub struct Measurement {
    pub ms: f64,
    /// Beyond the inputs: heap bytes on the CPU, and what the pool has had to reserve on a GPU.
    pub peak_mb: f64,
}

pub fn measure<B: AutodiffBackend>(call: &Call<B>, device: &B::Device) -> Result<Measurement> {
    let once = || {
        let started = Instant::now();
        let _outcome = call();
        B::sync(device)?;
        anyhow::Ok(started.elapsed())
    };
    let repeat = |duration, least| {
        let (started, mut times) = (Instant::now(), Vec::new());
        while times.len() < least || started.elapsed() < duration {
            times.push(once()?);
        }
        anyhow::Ok(times)
    };
    repeat(WARM_UP, 1)?;
    let mut times = repeat(MEASURED, MIN_CALLS)?;
    times.sort();

    B::memory_cleanup(device);
    B::sync(device)?;
    let (reserved, heap) = (reserved_on_gpu(device), HEAP.current_usage());
    HEAP.reset_peak_usage();
    once()?;
    let peak = match reserved_on_gpu(device).zip(reserved) {
        Some((after, before)) => after.saturating_sub(before),
        None => HEAP.peak_usage().saturating_sub(heap) as u64,
    };
    Ok(Measurement { ms: times[times.len() / 2].as_secs_f64() * 1e3, peak_mb: peak as f64 / 1e6 })
}
