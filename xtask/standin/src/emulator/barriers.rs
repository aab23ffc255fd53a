//! PTX's `mbarrier`, which counts arrivals and the bytes of bulk copies.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::clocks::{CLOCKS, MOST_WARPS};
use super::threads::{State, pause};
use super::{OfLaunch, fault};

#[derive(Default)]
struct Barrier {
    count: u32,
    awaited: u32,
    bytes_due: i64,
    /// Of the phase that is under way.
    parity: bool,
    /// What the arrivals have seen of each warp, so far and when the last phase ended.
    arrived: [u64; MOST_WARPS],
    released: [u64; MOST_WARPS],
}

/// By their addresses in shared memory.
static BARRIERS: OfLaunch<RefCell<BTreeMap<usize, Barrier>>> =
    OfLaunch(RefCell::new(BTreeMap::new()));

fn with_barrier<T>(address: usize, line: i32, work: impl FnOnce(&mut Barrier) -> T) -> T {
    match BARRIERS.borrow_mut().get_mut(&address) {
        Some(barrier) => work(barrier),
        None => fault(line, "a barrier that was not initialised"),
    }
}

pub fn clear() {
    BARRIERS.borrow_mut().clear();
}

pub fn has_ended(address: usize, parity: bool) -> bool {
    with_barrier(address, 0, |barrier| barrier.parity != parity)
}

#[unsafe(no_mangle)]
extern "C" fn emu_barrier_init(address: usize, count: u32) {
    BARRIERS.borrow_mut().insert(address, Barrier { count, awaited: count, ..Barrier::default() });
}

/// Hands the barrier all that the running warp has done or seen. Returns the parity of the phase
/// that it arrived in.
#[unsafe(no_mangle)]
pub extern "C" fn emu_barrier_arrive(address: usize, count: u32, bytes: i64, line: i32) -> bool {
    with_barrier(address, line, |barrier| {
        if count > barrier.awaited {
            fault(line, "more arrivals than the barrier counts");
        }
        let parity = barrier.parity;
        barrier.awaited -= count;
        barrier.bytes_due += bytes;
        CLOCKS.order_warp();
        for (arrived, seen) in barrier.arrived.iter_mut().zip(CLOCKS.seen()) {
            *arrived = seen.get().max(*arrived);
        }
        if barrier.awaited == 0 && barrier.bytes_due == 0 {
            (barrier.awaited, barrier.parity) = (barrier.count, !parity);
            barrier.released = barrier.arrived;
        }
        parity
    })
}

#[unsafe(no_mangle)]
extern "C" fn emu_barrier_wait(address: usize, parity: bool, line: i32) {
    if with_barrier(address, line, |barrier| barrier.parity == parity) {
        pause(State::AtBarrier { address, parity }, line);
    }
    with_barrier(address, line, |barrier| {
        for (seen, released) in CLOCKS.seen().iter().zip(barrier.released) {
            seen.set(seen.get().max(released));
        }
    });
}
