//! Which accesses are ordered before the running thread's.
//!
//! An access is stamped with the time plus its thread's number. The time rises by `MOST_THREADS` at
//! every synchronisation.

use std::cell::Cell;

use super::OfLaunch;
use crate::card::{MOST_THREADS, WARP};

pub const MOST_WARPS: usize = MOST_THREADS / WARP;

pub struct Clocks {
    now: Cell<u64>,
    pub launch_began: Cell<u64>,
    pub block_began: Cell<u64>,
    pub block_synced: Cell<u64>,
    /// Up to when one warp has seen another's accesses.
    seen: [[Cell<u64>; MOST_WARPS]; MOST_WARPS],
    pub thread: Cell<usize>,
}

pub static CLOCKS: OfLaunch<Clocks> = OfLaunch(Clocks {
    now: Cell::new(0),
    launch_began: Cell::new(0),
    block_began: Cell::new(0),
    block_synced: Cell::new(0),
    seen: [const { [const { Cell::new(0) }; MOST_WARPS] }; MOST_WARPS],
    thread: Cell::new(0),
});

impl Clocks {
    pub fn tick(&self) -> u64 {
        self.now.set(self.now.get() + MOST_THREADS as u64);
        self.now.get()
    }

    #[inline]
    pub fn stamp(&self) -> u64 {
        self.now.get() + self.thread.get() as u64
    }

    #[inline]
    fn warp(&self) -> usize {
        self.thread.get() / WARP
    }

    /// What the running warp has seen of each warp.
    #[inline]
    pub fn seen(&self) -> &[Cell<u64>; MOST_WARPS] {
        &self.seen[self.warp() % MOST_WARPS]
    }

    /// Orders the accesses that the running warp has made before those that it will make.
    pub fn order_warp(&self) {
        self.seen()[self.warp()].set(self.tick());
    }

    #[inline]
    pub fn is_ordered(&self, stamp: u64, in_shared: bool) -> bool {
        if stamp < self.block_began.get() {
            return in_shared || stamp < self.launch_began.get();
        }
        let thread = stamp as usize % MOST_THREADS;
        stamp < self.block_synced.get()
            || thread == self.thread.get()
            || stamp < self.seen()[thread / WARP].get()
    }

    /// The finding for an earlier access that is not ordered.
    pub fn race_with(&self, stamp: u64) -> &'static str {
        if stamp < self.block_began.get() {
            "race between blocks"
        } else if stamp as usize % MOST_THREADS / WARP == self.warp() {
            "race within a warp"
        } else {
            "race between warps"
        }
    }
}
