//! Ending with a message where Rust would abort for want of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

/// The system's allocator, for the `vcr-train` command. Not a stable API.
pub struct Allocator;

// SAFETY: each call goes to the system's allocator unchanged, and no failure unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        or_exit(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}

fn or_exit(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() {
        // Standard error has no buffer, so this allocates nothing.
        _ = writeln!(
            std::io::stderr(),
            "error: out of memory, with {} MB more needed; any checkpoint is intact. Lower `train.micro_tokens`, or `model.width` and the other sizes in `[model]`",
            bytes.div_ceil(1_000_000)
        );
        std::process::exit(1);
    }
    block
}
