//! A warp's barrier, shuffles and votes.

use super::clocks::CLOCKS;
use super::threads::{Lanes, State, WarpOperation, pause};
use super::{fault, undefined};
use crate::card::WARP;

/// Waits for the whole warp, which then runs `operation` once, on all its lanes' `arguments`.
#[inline]
pub fn with_warp<T>(operation: &'static WarpOperation, arguments: &mut T, line: i32) {
    pause(State::AtWarp(operation, std::ptr::from_mut(arguments).cast()), line);
}

fn check_mask(mask: u32, line: i32) {
    if mask != u32::MAX {
        fault(line, "not emulated: a mask of some lanes");
    }
}

#[unsafe(no_mangle)]
extern "C" fn emu_sync_warp(line: i32) {
    static SYNC: WarpOperation =
        WarpOperation { run: |_, _| CLOCKS.order_warp(), is_aligned: false };
    with_warp(&SYNC, &mut 0, line);
}

#[derive(Clone, Copy)]
#[repr(C)]
#[expect(dead_code, reason = "the kernels make these")]
enum Shuffle {
    Index,
    Xor,
    Up,
    Down,
}

struct Exchange {
    value: u64,
    source: usize,
    result: u64,
}

unsafe fn exchange(lanes: &Lanes, line: i32) {
    let lanes = lanes.map(|lane| lane.cast::<Exchange>());
    for own in lanes.into_iter().filter(|own| !own.is_null()) {
        unsafe {
            let other = lanes[(*own).source];
            if other.is_null() {
                undefined(line, "shuffle from a lane that has exited or does not exist");
            } else {
                (*own).result = (*other).value;
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn emu_shuffle(kind: Shuffle, mask: u32, value: u64, operand: u32, line: i32) -> u64 {
    static EXCHANGE: WarpOperation = WarpOperation { run: exchange, is_aligned: false };
    check_mask(mask, line);
    let (lane, operand) = (CLOCKS.thread.get() % WARP, operand as usize % WARP);
    let source = match kind {
        Shuffle::Index => operand,
        Shuffle::Xor => lane ^ operand,
        Shuffle::Up => lane.wrapping_sub(operand),
        Shuffle::Down => lane + operand,
    };
    let source = if source < WARP { source } else { lane };
    let mut own = Exchange { value, source, result: u64::MAX };
    with_warp(&EXCHANGE, &mut own, line);
    own.result
}

unsafe fn vote(lanes: &Lanes, _: i32) {
    let present = || lanes.iter().enumerate().filter(|(_, own)| !own.is_null());
    let mask = present().map(|(lane, own)| unsafe { own.cast::<u32>().read() } << lane).sum();
    present().for_each(|(_, own)| unsafe { own.cast::<u32>().write(mask) });
}

#[unsafe(no_mangle)]
extern "C" fn emu_ballot(mask: u32, value: bool, line: i32) -> u32 {
    static VOTE: WarpOperation = WarpOperation { run: vote, is_aligned: false };
    check_mask(mask, line);
    let mut own = u32::from(value);
    with_warp(&VOTE, &mut own, line);
    own
}

#[unsafe(no_mangle)]
extern "C" fn emu_elect(line: i32) -> bool {
    emu_ballot(u32::MAX, true, line).trailing_zeros() as usize == CLOCKS.thread.get() % WARP
}

#[unsafe(no_mangle)]
extern "C" fn emu_active_lanes(line: i32) -> u32 {
    let mut mask = 0;
    pause(State::Converging(&raw mut mask), line);
    mask
}
