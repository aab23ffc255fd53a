//! `libcuda`'s cards, contexts, modules and launches.

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::card::{CARD, MOST_THREADS, WARP, variable};
use crate::emulator::{self, Launch, Module};
use crate::memory::CURRENT;
use crate::{INVALID_VALUE, SUCCESS, answer, log};

const INVALID_DEVICE: i32 = 101;
const UNSUPPORTED_PTX_VERSION: i32 = 222;
const LAUNCH_FAILED: i32 = 719;
const MOST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MOST_BLOCK: [u32; 3] = [1024, 1024, 64];

struct Function {
    name: String,
    /// Only the emulator has one.
    module: Option<&'static Module>,
    allowed_shared: usize,
}

/// By the numbers of `CUdevice_attribute`.
fn attribute(number: i32) -> Option<usize> {
    Some(match number {
        1 => MOST_THREADS,
        2..=4 => MOST_BLOCK[number as usize - 2] as usize,
        5..=7 => MOST_GRID[number as usize - 5] as usize,
        10 => WARP,
        16 => CARD.multiprocessors,
        75 => CARD.capability / 10,
        76 => CARD.capability % 10,
        97 => CARD.shared_bytes(),
        _ => return None,
    })
}

/// The CUDA that made this PTX, if the real NVRTC did.
fn release_of(ptx: &str) -> Option<usize> {
    let version = ptx.split_once("Cuda compilation tools, release ")?.1.split(',').next()?;
    let (major, minor) = version.split_once('.')?;
    Some(1000 * major.parse::<usize>().ok()? + 10 * minor.parse::<usize>().ok()?)
}

/// Why a card would refuse the launch.
fn refusal(function: &Function, launch: &Launch) -> Option<&'static str> {
    let fits = |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sizes[i]));
    let bound = function.module.map_or(MOST_THREADS, |module| module.kernel().launch_bound);
    if !fits(launch.grid, MOST_GRID) {
        Some("a grid that no card takes")
    } else if !fits(launch.block, MOST_BLOCK) || launch.threads() > bound.min(MOST_THREADS) {
        Some("a block that no card takes")
    } else if launch.shared_bytes > function.allowed_shared {
        Some("more shared memory than the function is allowed")
    } else {
        None
    }
}

export! {
    cuDevicePrimaryCtxRelease_v2, cuStreamDestroy_v2, cuStreamWaitEvent, cuEventRecord,
    cuEventDestroy_v2, cuModuleUnload: () { SUCCESS }
    cuStreamCreate, cuEventCreate: (handle: *mut usize) { answer(handle, 1) }
    cuCtxSynchronize, cuStreamSynchronize, cuEventSynchronize: () { log("wait") }

    cuInit: () { variable("STANDIN_INIT", 0) as i32 }
    cuDriverGetVersion: (version: *mut i32) { answer(version, CARD.driver_version as i32) }
    cuGetErrorName, cuGetErrorString: (_: i32, text: *mut *const c_char) {
        answer(text, c"the stand-in has failed".as_ptr())
    }

    cuDeviceGetCount: (count: *mut i32) { answer(count, CARD.count as i32) }
    cuDeviceGet: (card: *mut i32, number: i32) {
        if (number as usize) < CARD.count { answer(card, number) } else { INVALID_DEVICE }
    }
    cuDeviceGetName: (name: *mut [u8; 9]) { answer(name, *b"Stand-in\0") }
    cuDeviceTotalMem_v2: (bytes: *mut usize, card: i32) { answer(bytes, CARD.bytes(card as usize)) }
    cuDeviceGetAttribute: (value: *mut i32, number: i32) {
        attribute(number).map_or(INVALID_VALUE, |found| answer(value, found as i32))
    }

    // A context's handle is its card's number plus 1.
    cuDevicePrimaryCtxRetain: (context: *mut usize, card: i32) { answer(context, card as usize + 1) }
    cuCtxGetCurrent: (context: *mut usize) { answer(context, CURRENT.get() + 1) }
    cuCtxSetCurrent: (context: usize) {
        CURRENT.set(context.saturating_sub(1));
        SUCCESS
    }

    cuModuleLoadData: (module: *mut Option<&'static Module>, ptx: *const c_char) {
        let ptx = CStr::from_ptr(ptx).to_string_lossy();
        if release_of(&ptx).is_some_and(|release| release > CARD.driver_version) {
            return UNSUPPORTED_PTX_VERSION;
        }
        answer(module, CARD.computes().then(|| Module::load(&ptx)))
    }
    cuModuleGetFunction: (
        function: *mut *mut Function, module: Option<&'static Module>, name: *const c_char
    ) {
        let name = CStr::from_ptr(name).to_string_lossy().into();
        answer(function, Box::into_raw(Box::new(Function { name, module, allowed_shared: 48 << 10 })))
    }
    cuFuncSetAttribute: (function: &mut Function, attribute: i32, bytes: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;
        if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || bytes as usize > CARD.shared_bytes() {
            return INVALID_VALUE;
        }
        function.allowed_shared = bytes as usize;
        SUCCESS
    }
    cuLaunchKernel: (
        function: &Function, x: u32, y: u32, z: u32, u: u32, v: u32, w: u32, shared_bytes: u32,
        _stream: usize, arguments: *const *const c_void
    ) {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(1);
        static BREAK_AT: LazyLock<usize> = LazyLock::new(|| variable("STANDIN_BREAK_AT", usize::MAX));
        if LAUNCHES.fetch_add(1, Relaxed) >= *BREAK_AT {
            return LAUNCH_FAILED;
        }
        let shared_bytes = shared_bytes as usize;
        let launch = Launch { grid: [x, y, z], block: [u, v, w], shared_bytes, arguments };
        if let Some(refusal) = refusal(function, &launch) {
            log(&format!("fault {}: {refusal}", function.name));
            return INVALID_VALUE;
        }
        if let Some(module) = function.module {
            emulator::run(module, &launch);
        }
        log(&format!("launch {} {}", launch.blocks() * launch.threads(), function.name))
    }
}
