//! The addresses that hold the cards' memory. A block's shared memory comes first.

use std::sync::LazyLock;

use super::fault;

pub const BYTES: usize = 32 << 30;
pub const SHARED_BYTES: usize = 1 << 20;
/// In every byte of fresh memory. It makes a NaN in each float type.
pub const UNWRITTEN: u8 = 0xff;

pub static START: LazyLock<usize> = LazyLock::new(|| reserve(BYTES));

/// Zeros, which take no memory until they are written.
pub fn reserve(bytes: usize) -> usize {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the system chooses addresses that nothing else has.
    let start = unsafe {
        libc::mmap(std::ptr::null_mut(), bytes, access, kind | libc::MAP_NORESERVE, -1, 0)
    };
    if start == libc::MAP_FAILED {
        fault(0, "the emulator cannot reserve its address space");
    }
    start as usize
}

/// Fresh memory, at `offset` among all that has been allocated.
pub fn claim(offset: usize, bytes: usize) -> usize {
    if SHARED_BYTES + offset + bytes > BYTES {
        fault(0, "the emulator has used up its address space");
    }
    let start = *START + SHARED_BYTES + offset;
    // SAFETY: it lies within the arena.
    unsafe { (start as *mut u8).write_bytes(UNWRITTEN, bytes) };
    start
}

pub fn release(start: usize, bytes: usize) {
    // SAFETY: `claim` has given these pages, and they stay mapped.
    unsafe { libc::madvise(start as *mut _, bytes, libc::MADV_DONTNEED) };
}

#[inline]
pub fn is_shared(address: usize) -> bool {
    address.wrapping_sub(*START) < SHARED_BYTES
}

#[unsafe(no_mangle)]
extern "C" fn emu_shared() -> usize {
    *START
}
