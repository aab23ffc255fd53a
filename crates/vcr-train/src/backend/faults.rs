//! Turns a GPU's failures into errors.
//!
//! CubeCL works on threads of its own, and catches their panics. A buffer that could not be
//! allocated is then never written, and the caller goes on with garbage. So a panic hook records
//! the first failure, and everything that is saved or returned is checked against that record.

use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use anyhow::Result;
use burn::prelude::Backend;
use burn::tensor::backend::ExecutionError;

use super::is_cpu;

/// What went wrong on a GPU.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    OutOfMemory,
    /// Within a copy through NCCL. Its other half is still waiting, so nothing may be tried again.
    Nccl(String),
    Other(String),
}

struct Watch {
    /// Calls of [`checked`] that are under way, on any thread.
    calls: usize,
    /// It lasts until the last of them ends, since other threads may hold its garbage.
    fault: Option<Fault>,
}

static WATCH: Mutex<Watch> = Mutex::new(Watch { calls: 0, fault: None });

fn watch() -> MutexGuard<'static, Watch> {
    WATCH.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` and waits for `device`. A failure meanwhile, on any thread, is a [`Fault`].
pub fn checked<B: Backend, T>(device: &B::Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if is_cpu::<B>() {
        return work();
    }
    catching(|| {
        let outcome = work();
        // A read that fails takes the queued errors with it, and leaves none for the sync.
        if let Some(error) =
            outcome.as_ref().err().and_then(|error| error.downcast_ref::<ExecutionError>())
        {
            record(&error.to_string());
        }
        if let Err(error) = B::sync(device) {
            record(&error.to_string());
        }
        outcome
    })
}

/// The same, for work that waits for its device itself.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let is_watched = watch().calls > 0;
            if is_watched { record_panic(panic) } else { earlier(panic) }
        }));
    });
    watch().calls += 1;
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let mut watch = watch();
    watch.calls -= 1;
    let fault = if watch.calls == 0 { watch.fault.take() } else { watch.fault.clone() };
    drop(watch);
    match (fault, outcome) {
        (None, Ok(outcome)) => outcome,
        // An inner call has reported it, and its callers have said what it means.
        (Some(_), Ok(Err(error))) if error.is::<Fault>() => Err(error),
        (Some(fault), _) => Err(fault.into()),
        (None, Err(panic)) => std::panic::resume_unwind(panic),
    }
}

/// Runs a copy through NCCL, within a call of [`checked`]. Any failure of it is final.
pub fn through_nccl<T>(copy: impl FnOnce() -> Result<T>) -> Result<T> {
    catching(copy).map_err(|error| {
        let cause = match error.downcast_ref() {
            Some(Fault::OutOfMemory) => "out of memory".into(),
            Some(Fault::Nccl(cause) | Fault::Other(cause)) => cause.clone(),
            None => gist(&error.to_string()),
        };
        watch().fault.insert(Fault::Nccl(cause)).clone().into()
    })
}

/// Fails if anything has. Call it after reading from a device, which waits for the device's thread.
pub fn check() -> Result<(), Fault> {
    watch().fault.clone().map_or(Ok(()), Err)
}

/// Gives this thread's unused memory back to `device`, and drops the errors that are still queued.
pub fn release<B: Backend>(device: &B::Device) {
    _ = B::sync(device);
    B::memory_cleanup(device);
    _ = B::sync(device);
}

/// Forgets the fault. No thread may still be at work, or hold anything computed since it.
pub fn clear() {
    watch().fault = None;
}

pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&Fault::OutOfMemory)
}

fn record_panic(panic: &PanicHookInfo) {
    let message = panic.payload_as_str().unwrap_or("a thread crashed");
    let place =
        panic.location().filter(|at| !at.file().contains("cube") && !at.file().contains("burn"));
    match place {
        Some(place) => record(&format!("at {place}: {message}")),
        None => record(message),
    }
}

/// Only the first failure counts. Those after it follow from it.
fn record(message: &str) {
    watch().fault.get_or_insert_with(|| Fault::of(message));
}

impl Fault {
    fn of(message: &str) -> Self {
        // CubeCL's pool, CUDA's driver and wgpu each have words of their own.
        let signs = ["can't allocate buffer", "out of memory", "outofmemory", "out_of_memory"];
        if signs.iter().any(|sign| message.to_lowercase().contains(sign)) {
            return Self::OutOfMemory;
        }
        Self::Other(gist(message))
    }
}

/// One line, without the backtraces and the kernel's source that CubeCL adds.
fn gist(message: &str) -> String {
    const LONGEST: usize = 400;
    if let Some((_, rest)) = message.split_once("DriverError(") {
        return format!("the driver reports {}", rest.split([',', ')']).next().unwrap_or(rest));
    }
    let end =
        ["Backtrace", "[Source]", "   0: ", " - "].iter().filter_map(|end| message.find(end)).min();
    let words: Vec<_> = message[..end.unwrap_or(message.len())].split_whitespace().collect();
    words.join(" ").chars().take(LONGEST).collect()
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::OutOfMemory => f.write_str(
                "the GPU is out of memory, and nothing has been saved since; free some, or use a larger card or a smaller model",
            ),
            Self::Nccl(cause) => write!(
                f,
                "a copy between GPUs through NCCL has failed ({cause}), and nothing has been saved since; --set train.nccl=false sends it through the host",
            ),
            Self::Other(cause) => write!(
                f,
                "the GPU has failed ({cause}), and nothing has been saved since; check the card and its driver, or use --backend cpu"
            ),
        }
    }
}

impl std::error::Error for Fault {}
