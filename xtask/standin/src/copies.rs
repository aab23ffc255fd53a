//! Copies between the host and a card.

use crate::card::CARD;
use crate::emulator::fault;
use crate::memory::room_at;
use crate::{INVALID_VALUE, log};

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End {
    first_byte: usize,
    first_row: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2d {
    from: End,
    to: End,
    row_bytes: usize,
    rows: usize,
}

impl End {
    fn is_host(&self) -> bool {
        self.memory_type == 1
    }

    fn row(&self, row: usize) -> usize {
        let start = if self.is_host() { self.host } else { self.device };
        start + (self.first_row + row) * self.pitch + self.first_byte
    }
}

fn check_range(on_card: usize, bytes: usize) {
    if room_at(on_card) < bytes {
        fault(0, "a copy runs past its allocation");
    }
}

pub unsafe fn upload(to: usize, from: *const u8, bytes: usize) {
    check_range(to, bytes);
    if CARD.computes() {
        unsafe { from.copy_to(to as *mut u8, bytes) };
    }
}

pub unsafe fn download(to: *mut u8, from: usize, bytes: usize) {
    check_range(from, bytes);
    if CARD.computes() {
        unsafe { to.copy_from(from as *const u8, bytes) };
    } else {
        let six = 6_f32.to_ne_bytes();
        (0..bytes).for_each(|at| unsafe { to.add(at).write(six[at % 4]) });
    }
}

export! {
    cuMemcpyHtoDAsync_v2: (to: usize, from: *const u8, bytes: usize) {
        upload(to, from, bytes);
        log("upload")
    }
    cuMemcpyDtoHAsync_v2: (to: *mut u8, from: usize, bytes: usize) {
        download(to, from, bytes);
        log("download")
    }
    cuMemcpy2DAsync_v2: (copy: &Copy2d) {
        let &Copy2d { ref from, ref to, row_bytes, rows } = copy;
        if rows > 1 && from.pitch.min(to.pitch) < row_bytes {
            return INVALID_VALUE;
        }
        for row in 0..rows {
            if to.is_host() {
                download(to.row(row) as *mut u8, from.row(row), row_bytes);
            } else {
                upload(to.row(row), from.row(row) as *const u8, row_bytes);
            }
        }
        log(if to.is_host() { "download" } else { "upload" })
    }
}
