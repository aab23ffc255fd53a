//! One library that takes the place of `libcuda`, `libnvrtc` and `libnccl`.
//!
//! It writes a line for each request to a log. By default it only counts: no kernel runs, and every
//! read gives f32 sixes, which is what the start-up probe expects. With `STANDIN_EMULATE` it also
//! [runs the kernels](emulator). Every call has finished when it returns.
//!
//! | Variable | Default | Sets |
//! |---|--:|---|
//! | `STANDIN_LOG` | | the file of requests and findings |
//! | `STANDIN_SOURCES` | | a folder that keeps each kernel's CUDA source |
//! | `STANDIN_CARDS` | 1 | how many cards there are |
//! | `STANDIN_SM` | 90 | their compute capability |
//! | `STANDIN_MIB` | 81,920 | the memory of each, or a list with commas |
//! | `STANDIN_MULTIPROCESSORS` | by the capability | how many each has |
//! | `STANDIN_DRIVER` | 13000 | the newest CUDA that the driver knows, as `cuDriverGetVersion` gives it |
//! | `STANDIN_INIT` | 0 | the error of `cuInit` |
//! | `STANDIN_BREAK_AT` | never | the first launch that fails |
//! | `STANDIN_BREAK_NCCL` | 0 | 1 makes every receive fail |
//! | `STANDIN_COMPILE_MS` | 0 | how long a compilation takes |
//! | `STANDIN_EMULATE` | | a folder for the kernels as compiled for the host; needs `STANDIN_SOURCES` |
//! | `STANDIN_REPEATS` | | a folder for the outputs of slow launches, which are then not computed twice |
//! | `STANDIN_EXACT` | 0 | 1 keeps all 23 bits in TF32 |
//! | `STANDIN_REVERSE` | 0 | 1 runs blocks, warps and lanes from the last to the first |
//! | `STANDIN_PLANT` | | `KERNEL\|\|\|PATTERN\|\|\|REPLACEMENT` edits the first match in such kernels' source |

#![cfg(target_os = "linux")]
#![allow(non_snake_case, reason = "these are NVIDIA's functions")]

/// Defines C functions that return a status. Their callers keep all pointers valid.
macro_rules! export {
    ($($($name:ident),+: $arguments:tt $body:block)*) => {$($(export!(@ $name $arguments $body);)+)*};
    (@ $name:ident ($($argument:tt: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            unsafe { $body }
        }
    };
}

mod card;
mod copies;
mod driver;
mod emulator;
mod memory;
mod nccl;
mod nvrtc;

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

const SUCCESS: i32 = 0;
const INVALID_VALUE: i32 = 1;

/// Appends a line to the log.
fn log(event: &str) -> i32 {
    static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
        File::options().append(true).create(true).open(std::env::var_os("STANDIN_LOG")?).ok()
    });
    if let Some(mut file) = LOG.as_ref() {
        _ = file.write_all(format!("{event}\n").as_bytes());
    }
    SUCCESS
}

unsafe fn answer<T>(to: *mut T, value: T) -> i32 {
    unsafe { to.write(value) };
    SUCCESS
}
