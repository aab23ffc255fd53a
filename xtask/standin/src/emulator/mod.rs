//! Runs CubeCL's CUDA kernels on the CPU.
//!
//! Each kernel is compiled by the host's C++ compiler, with `kernel.h` in place of CUDA's headers.
//! Its memory accesses and warp operations call back into this library, which checks them.
//!
//! | Finding | Means |
//! |---|---|
//! | `fault` | a card would stop or hang, or the emulator lacks something; the process ends |
//! | `undefined` | a card would go on, but NVIDIA does not say with what values |
//! | `note` | allowed, but worth knowing |

mod access;
pub mod arena;
mod barriers;
mod bulk;
mod clocks;
mod compile;
mod matrix;
mod numbers;
mod repeats;
mod threads;
mod translate;
mod warp;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;
use std::time::Instant;

pub use compile::Module;

use crate::log;
use access::Array;

/// What each compiled kernel exports. `kernel.h` has the same layout.
#[repr(C)]
pub struct Kernel {
    name: *const c_char,
    /// Of its source.
    file: *const c_char,
    pub launch_bound: usize,
    /// Whether a thread can wait for another.
    cooperates: bool,
    arrays: *const Array,
    array_count: usize,
    /// Tells the arrays where they are in this launch.
    bind: unsafe extern "C" fn(arguments: *const *const c_void),
    run: unsafe extern "C" fn(arguments: *const *const c_void, place: &threads::Place),
}

impl Kernel {
    fn name(&self) -> &str {
        text(self.name)
    }

    fn arrays(&self) -> &[Array] {
        // SAFETY: a kernel's library is never unloaded.
        unsafe { std::slice::from_raw_parts(self.arrays, self.array_count) }
    }
}

/// A string literal of a kernel's.
fn text(literal: *const c_char) -> &'static str {
    // SAFETY: a kernel's library is never unloaded.
    unsafe { CStr::from_ptr(literal) }.to_str().unwrap_or_default()
}

pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: usize,
    pub arguments: *const *const c_void,
}

impl Launch {
    pub fn blocks(&self) -> usize {
        self.grid.iter().map(|&size| size as usize).product()
    }

    /// In each block.
    pub fn threads(&self) -> usize {
        self.block.iter().map(|&size| size as usize).product()
    }
}

/// State that only the running launch touches. A thread-local would cost a call at every access.
struct OfLaunch<T>(T);

// SAFETY: `run` lets one launch run at a time, and its fibres share one thread.
unsafe impl<T> Sync for OfLaunch<T> {}

impl<T> std::ops::Deref for OfLaunch<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

thread_local! {
    static RUNNING: Cell<Option<&'static Kernel>> = const { Cell::new(None) };
}

fn running() -> &'static Kernel {
    RUNNING.get().expect("a kernel is running")
}

pub fn run(module: &Module, launch: &Launch) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let (kernel, started) = (module.kernel(), Instant::now());
    RUNNING.set(Some(kernel));
    access::bind(kernel, launch);
    repeats::run_unless_known(module, launch, || threads::run_grid(kernel, launch));
    RUNNING.set(None);
    module.has_run_for(started.elapsed());
}

fn finding(line: i32, what: &str) -> String {
    match RUNNING.get() {
        Some(kernel) => format!("{}, {}:{line}: {what}", kernel.name(), text(kernel.file)),
        None => what.into(),
    }
}

#[cold]
pub fn fault(line: i32, what: &str) -> ! {
    let finding = finding(line, what);
    log(&format!("fault {finding}"));
    eprintln!("emulated card: {finding}");
    // SAFETY: this only ends the process, without the handlers that would wait for this thread.
    unsafe { libc::_exit(70) }
}

#[cold]
fn undefined(line: i32, what: &'static str) {
    repeats::HAS_FINDINGS.set(true);
    log_once("undefined", line, what);
}

#[cold]
fn note(line: i32, what: &'static str) {
    log_once("note", line, what);
}

fn log_once(kind: &str, line: i32, what: &'static str) {
    type Place = (*const Kernel, i32, *const u8);
    static LOGGED: OfLaunch<RefCell<BTreeSet<Place>>> = OfLaunch(RefCell::new(BTreeSet::new()));
    if LOGGED.borrow_mut().insert((running(), line, what.as_ptr())) {
        log(&format!("{kind} {}", finding(line, what)));
    }
}
