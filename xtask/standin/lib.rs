//! A stand-in for `libcuda`, `libnvrtc` and `libnccl`. It runs no kernel, and writes a line for
//! each request to the file `STANDIN_LOG`. Every read gives f32 sixes, which is what the start-up
//! probe expects.
//!
//! | Variable | Default | Sets |
//! |---|--:|---|
//! | `STANDIN_CARDS` | 1 | how many cards there are |
//! | `STANDIN_SM` | 90 | their compute capability |
//! | `STANDIN_MIB` | 81,920 | the memory of each |
//! | `STANDIN_BREAK_AT` | never | the first launch that fails |

#![allow(non_snake_case, clippy::missing_safety_doc, reason = "these are NVIDIA's functions")]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

const SUCCESS: i32 = 0;
const OUT_OF_MEMORY: i32 = 2;
const INVALID_DEVICE: i32 = 101;
const LAUNCH_FAILED: i32 = 719;

/// The size at each address that has been handed out.
static ALLOCATED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn variable(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

fn cards() -> usize {
    variable("STANDIN_CARDS", 1)
}

fn card_bytes() -> usize {
    variable("STANDIN_MIB", 80 << 10) << 20
}

fn log(event: &str) -> i32 {
    static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
        File::options().append(true).create(true).open(std::env::var_os("STANDIN_LOG")?).ok()
    });
    if let Some(mut file) = LOG.as_ref() {
        _ = file.write_all(format!("{event}\n").as_bytes());
    }
    SUCCESS
}

/// Defines C functions that answer through pointers, which their callers keep valid.
macro_rules! export {
    ($($($name:ident),+: $arguments:tt $body:block)*) => {$($(export!(@ $name $arguments $body);)+)*};
    (@ $name:ident ($($argument:tt: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            unsafe { $body }
        }
    };
}

unsafe fn answer<T>(to: *mut T, value: T) -> i32 {
    unsafe { to.write(value) };
    SUCCESS
}

unsafe fn fill_with_sixes(to: *mut u8, bytes: usize) {
    let six = 6_f32.to_ne_bytes();
    (0..bytes).for_each(|at| unsafe { to.add(at).write(six[at % 4]) });
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct End {
    offsets: [usize; 2],
    memory_type: u32,
    host: *mut u8,
    device_and_array: [usize; 2],
    pitch: usize,
}

#[repr(C)]
pub struct Copy2d {
    from: End,
    to: End,
    row_bytes: usize,
    rows: usize,
}

unsafe extern "C" {
    fn malloc(bytes: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

export! {
    cuInit, cuCtxSetCurrent, cuDevicePrimaryCtxRelease_v2, cuStreamDestroy_v2, cuStreamWaitEvent,
    cuEventRecord, cuEventDestroy_v2, cuFuncSetAttribute, cuModuleUnload, cuTensorMapEncodeTiled,
    nvrtcDestroyProgram, ncclGetUniqueId, ncclRecv: () { SUCCESS }

    cuDevicePrimaryCtxRetain, cuCtxGetCurrent, cuStreamCreate, cuEventCreate, cuModuleLoadData,
    nvrtcCreateProgram, ncclCommInitRank: (handle: *mut usize) { answer(handle, 1) }

    cuCtxSynchronize, cuStreamSynchronize, cuEventSynchronize: () { log("wait") }
    ncclSend: () { log("send") }

    cuDeviceGetCount: (count: *mut i32) { answer(count, cards() as i32) }
    cuDeviceGet: (card: *mut i32, number: i32) {
        if (number as usize) < cards() { answer(card, number) } else { INVALID_DEVICE }
    }
    cuDeviceGetName: (name: *mut [u8; 9]) { answer(name, *b"Stand-in\0") }
    cuDeviceTotalMem_v2: (bytes: *mut usize) { answer(bytes, card_bytes()) }
    cuGetErrorName, cuGetErrorString: (_: i32, text: *mut *const c_char) {
        answer(text, c"the stand-in has failed".as_ptr())
    }
    cuDeviceGetAttribute: (value: *mut i32, attribute: i32) {
        let capability = variable("STANDIN_SM", 90) as i32;
        // The numbers of `CUdevice_attribute`, and an H100's, an A100's or a V100's values.
        answer(value, match attribute {
            1..=3 => 1024,
            4 => 64,
            5 => i32::MAX,
            6 | 7 => 65_535,
            10 => 32,
            16 => if capability >= 90 { 132 } else { 108 },
            75 => capability / 10,
            76 => capability % 10,
            97 => 1024 * match capability { 90.. => 227, 80.. => 163, _ => 96 },
            _ => 0,
        })
    }

    cuMemGetInfo_v2: (unused: *mut usize, total: *mut usize) {
        let held: usize = ALLOCATED.lock().unwrap().values().sum();
        answer(unused, card_bytes() - held / cards());
        answer(total, card_bytes())
    }
    cuMemAlloc_v2, cuMemAllocAsync: (address: *mut usize, bytes: usize) {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 32);
        let mut allocated = ALLOCATED.lock().unwrap();
        let held = allocated.values().sum::<usize>() + bytes;
        if held > cards() * card_bytes() {
            return OUT_OF_MEMORY;
        }
        let start = NEXT.fetch_add((bytes + 1).next_multiple_of(1024), Relaxed);
        allocated.insert(start, bytes);
        log(&format!("held {held}"));
        answer(address, start)
    }
    cuMemFree_v2, cuMemFreeAsync: (address: usize) {
        ALLOCATED.lock().unwrap().remove(&address);
        SUCCESS
    }
    cuMemAllocHost_v2: (memory: *mut *mut c_void, bytes: usize) { answer(memory, malloc(bytes)) }
    cuMemFreeHost: (memory: *mut c_void) {
        free(memory);
        SUCCESS
    }
    cuMemcpyHtoDAsync_v2: () { log("upload") }
    cuMemcpyDtoHAsync_v2: (to: *mut u8, _: usize, bytes: usize) {
        fill_with_sixes(to, bytes);
        log("download")
    }
    cuMemcpy2DAsync_v2: (copy: *const Copy2d) {
        const HOST: u32 = 1;
        let Copy2d { to, row_bytes, rows, .. } = &*copy;
        if to.memory_type != HOST {
            return log("upload");
        }
        (0..*rows).for_each(|row| fill_with_sixes(to.host.add(row * to.pitch), *row_bytes));
        log("download")
    }

    // A function's handle is its name.
    cuModuleGetFunction: (function: *mut *mut c_char, _: usize, name: *const c_char) {
        answer(function, CString::from(CStr::from_ptr(name)).into_raw())
    }
    cuLaunchKernel: (name: *const c_char, x: u32, y: u32, z: u32, u: u32, v: u32, w: u32) {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(1);
        if LAUNCHES.fetch_add(1, Relaxed) >= variable("STANDIN_BREAK_AT", usize::MAX) {
            return LAUNCH_FAILED;
        }
        let threads: u64 = [x, y, z, u, v, w].map(u64::from).iter().product();
        log(&format!("launch {threads} {}", CStr::from_ptr(name).to_string_lossy()))
    }

    nvrtcVersion: (major: *mut i32, minor: *mut i32) {
        answer(major, 0);
        answer(minor, 0)
    }
    nvrtcCompileProgram: () { log("compile") }
    nvrtcGetPTXSize: (_: usize, bytes: *mut usize) { answer(bytes, 1) }
    nvrtcGetPTX: (_: usize, text: *mut u8) { answer(text, 0) }
}
