//! The cards' allocations. No address is handed out twice, so a use after freeing is seen.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use crate::card::CARD;
use crate::emulator::arena;
use crate::{INVALID_VALUE, SUCCESS, answer, log};

const OUT_OF_MEMORY: i32 = 2;
/// Between two allocations.
const GAP: usize = 4096;

thread_local! {
    /// The card of the calling thread's context.
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
}

struct Allocation {
    card: usize,
    bytes: usize,
}

struct Memory {
    by_start: BTreeMap<usize, Allocation>,
    /// The addresses that have been used, gaps included.
    used: usize,
}

fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: Mutex<Memory> = Mutex::new(Memory { by_start: BTreeMap::new(), used: 0 });
    MEMORY.lock().unwrap()
}

impl Memory {
    fn held(&self) -> usize {
        let own = self.by_start.values().filter(|allocation| allocation.card == CURRENT.get());
        own.map(|allocation| allocation.bytes).sum()
    }
}

/// From `address` to the end of its allocation, or 0 if the current card has none there.
pub fn room_at(address: usize) -> usize {
    match memory().by_start.range(..=address).next_back() {
        Some((start, own)) if own.card == CURRENT.get() => {
            (start + own.bytes).saturating_sub(address)
        }
        _ => 0,
    }
}

export! {
    cuMemGetInfo_v2: (unused: *mut usize, total: *mut usize) {
        answer(unused, CARD.bytes(CURRENT.get()) - memory().held());
        answer(total, CARD.bytes(CURRENT.get()))
    }
    cuMemAlloc_v2, cuMemAllocAsync: (address: *mut usize, bytes: usize) {
        let (mut memory, card) = (memory(), CURRENT.get());
        let held = memory.held() + bytes;
        if held > CARD.bytes(card) {
            return OUT_OF_MEMORY;
        }
        let start = if CARD.computes() {
            arena::claim(memory.used, bytes)
        } else {
            (1 << 32) + memory.used
        };
        memory.used += bytes.next_multiple_of(GAP) + GAP;
        memory.by_start.insert(start, Allocation { card, bytes });
        log(&format!("held {held}"));
        answer(address, start)
    }
    cuMemFree_v2, cuMemFreeAsync: (address: usize) {
        let Some(freed) = memory().by_start.remove(&address) else { return INVALID_VALUE };
        if CARD.computes() {
            arena::release(address, freed.bytes);
        }
        SUCCESS
    }
    cuMemAllocHost_v2: (start: *mut *mut libc::c_void, bytes: usize) {
        if libc::posix_memalign(start, 4096, bytes) == 0 { SUCCESS } else { OUT_OF_MEMORY }
    }
    cuMemFreeHost: (start: *mut libc::c_void) {
        libc::free(start);
        SUCCESS
    }
}
