//! Runs a grid. Blocks take turns, and a block's threads are fibres. Each lane and each warp runs as
//! far ahead of the others as its barriers allow, so a missing one gives wrong values.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::null_mut;

use corosensei::stack::{DefaultStack, Stack, StackPointer};
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::arena::{self, UNWRITTEN};
use super::clocks::CLOCKS;
use super::{Kernel, Launch, OfLaunch, barriers, fault, note};
use crate::card::{CARD, WARP};

const STACK_BYTES: usize = 4 << 20;

/// CUDA's built-in variables. `kernel.h` has the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place {
    thread_index: [u32; 3],
    block_index: [u32; 3],
    block_size: [u32; 3],
    grid_size: [u32; 3],
}

/// Each lane's arguments, which are null for a lane that has exited.
pub type Lanes = [*mut c_void; WARP];

/// What a warp does together.
pub struct WarpOperation {
    pub run: unsafe fn(&Lanes, line: i32),
    /// Whether it needs all 32 lanes at the same line.
    pub is_aligned: bool,
}

#[derive(Clone, Copy)]
pub enum State {
    Ready,
    Exited,
    AtWarp(&'static WarpOperation, *mut c_void),
    AtBlock,
    AtBarrier {
        address: usize,
        parity: bool,
    },
    /// Waits to be told which lanes are at the same line.
    Converging(*mut u32),
}

type Pause = (State, i32);

static YIELDER: OfLaunch<Cell<*const Yielder<(), Pause>>> = OfLaunch(Cell::new(std::ptr::null()));
static SPARE_STACKS: OfLaunch<RefCell<Vec<StaggeredStack>>> = OfLaunch(RefCell::new(Vec::new()));

/// Its top is lowered by an offset, which keeps the stacks in different sets of the cache.
struct StaggeredStack(DefaultStack, usize);

// SAFETY: the offset is a multiple of 16, and far smaller than the stack.
unsafe impl Stack for StaggeredStack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.0.base().get() - self.1).expect("a stack is not at 0")
    }

    fn limit(&self) -> StackPointer {
        self.0.limit()
    }
}

struct Thread {
    fibre: Coroutine<(), Pause, (), StaggeredStack>,
    state: State,
    line: i32,
}

/// Hands over to the other threads, until `state` is over.
#[inline]
pub fn pause(state: State, line: i32) {
    let own = YIELDER.get();
    // SAFETY: it is null, or the running fibre has set it.
    let Some(yielder) = (unsafe { own.as_ref() }) else {
        fault(line, "the translation did not see that this kernel's threads cooperate")
    };
    yielder.suspend((state, line));
    YIELDER.set(own);
}

#[unsafe(no_mangle)]
extern "C" fn emu_sync_block(line: i32) {
    pause(State::AtBlock, line);
}

fn in_turn(count: usize) -> impl Iterator<Item = usize> {
    let is_reversed = CARD.is_reversed;
    (0..count).map(move |turn| if is_reversed { count - 1 - turn } else { turn })
}

fn position(index: usize, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(|size| size as usize);
    [index % x, index / x % y, index / x / y].map(|place| place as u32)
}

pub fn run_grid(kernel: &'static Kernel, launch: &Launch) {
    let &Launch { grid, block, shared_bytes, arguments } = launch;
    let at_start = |thread| Place {
        thread_index: position(thread, block),
        block_index: [0; 3],
        block_size: block,
        grid_size: grid,
    };
    let mut places: Vec<_> = (0..launch.threads()).map(at_start).collect();
    // SAFETY: the program has passed the arguments that the kernel declares.
    let run_thread = move |place: Place| unsafe { (kernel.run)(arguments, &place) };
    CLOCKS.launch_began.set(CLOCKS.tick());
    for index in in_turn(launch.blocks()) {
        let block_index = position(index, grid);
        places.iter_mut().for_each(|place| place.block_index = block_index);
        // SAFETY: the arena begins with room for any card's shared memory.
        unsafe { (*arena::START as *mut u8).write_bytes(UNWRITTEN, shared_bytes) };
        CLOCKS.block_began.set(CLOCKS.tick());
        if kernel.cooperates {
            run_as_fibres(&places, run_thread);
        } else {
            for thread in in_turn(places.len()) {
                CLOCKS.thread.set(thread);
                run_thread(places[thread]);
            }
        }
    }
}

fn run_as_fibres(places: &[Place], run_thread: impl Fn(Place) + Copy + 'static) {
    let start = |(number, &place): (usize, &Place)| {
        let stack = SPARE_STACKS.borrow_mut().pop().unwrap_or_else(|| {
            let stack = DefaultStack::new(STACK_BYTES).expect("there is room for a stack");
            StaggeredStack(stack, number % 256 * 1088)
        });
        let fibre = Coroutine::with_stack(stack, move |yielder: &Yielder<(), Pause>, ()| {
            YIELDER.set(yielder);
            run_thread(place);
        });
        Thread { fibre, state: State::Ready, line: 0 }
    };
    let mut threads: Vec<_> = places.iter().enumerate().map(start).collect();
    barriers::clear();
    loop {
        let mut has_run = false;
        for warp in in_turn(threads.len().div_ceil(WARP)) {
            let lanes = warp * WARP..threads.len().min((warp + 1) * WARP);
            has_run |= run_warp(&mut threads[lanes], warp * WARP);
        }
        if !has_run && !pass_block_barrier(&mut threads) {
            break;
        }
    }
    YIELDER.set(std::ptr::null());
    let stacks = threads.into_iter().rev().map(|thread| thread.fibre.into_stack());
    SPARE_STACKS.borrow_mut().extend(stacks);
}

/// Returns whether any lane ran.
fn run_warp(lanes: &mut [Thread], first_thread: usize) -> bool {
    let mut has_run = false;
    loop {
        let mut runs = false;
        for lane in in_turn(lanes.len()) {
            let thread = &mut lanes[lane];
            match thread.state {
                State::Ready => {}
                State::AtBarrier { address, parity } if barriers::has_ended(address, parity) => {}
                _ => continue,
            }
            CLOCKS.thread.set(first_thread + lane);
            (thread.state, thread.line) = match thread.fibre.resume(()) {
                CoroutineResult::Yield(pause) => pause,
                CoroutineResult::Return(()) => (State::Exited, 0),
            };
            runs = true;
        }
        has_run |= runs;
        if !run_warp_operation(lanes, first_thread) && !converge(lanes) && !runs {
            return has_run;
        }
    }
}

/// Carries out a warp's operation, if every lane that has not exited waits for it.
fn run_warp_operation(lanes: &mut [Thread], first_thread: usize) -> bool {
    if !lanes.iter().all(|lane| matches!(lane.state, State::AtWarp(..) | State::Exited)) {
        return false;
    }
    let (mut arguments, mut first) = ([null_mut(); WARP], None);
    for (lane, thread) in lanes.iter_mut().enumerate() {
        let State::AtWarp(own, own_arguments) = thread.state else { continue };
        let (operation, line) = *first.get_or_insert((own, thread.line));
        if !std::ptr::eq(own, operation) || (thread.line != line && own.is_aligned) {
            fault(line, &format!("another lane of the warp is at line {}", thread.line));
        }
        // PTX allows this from Volta on.
        if thread.line != line {
            note(line, "a warp's lanes meet at different lines");
        }
        (arguments[lane], thread.state) = (own_arguments, State::Ready);
    }
    let Some((operation, line)) = first else { return false };
    if operation.is_aligned && arguments.contains(&null_mut()) {
        fault(line, "a matrix operation in a warp of fewer than 32 lanes");
    }
    CLOCKS.thread.set(first_thread);
    // SAFETY: each lane has passed this operation's arguments, and waits while they are used.
    unsafe { (operation.run)(&arguments, line) };
    true
}

/// Of the lanes that wait to converge, those at the earliest line go on, since the others have
/// skipped a branch.
fn converge(lanes: &mut [Thread]) -> bool {
    let waits = |lane: &Thread| matches!(lane.state, State::Converging(_));
    let Some(line) = lanes.iter().filter(|lane| waits(lane)).map(|lane| lane.line).min() else {
        return false;
    };
    let bit =
        |(number, lane): (usize, &Thread)| u32::from(waits(lane) && lane.line == line) << number;
    let mask = lanes.iter().enumerate().map(bit).sum();
    for lane in lanes.iter_mut().filter(|lane| lane.line == line) {
        if let State::Converging(answer) = lane.state {
            // SAFETY: it is a variable of that lane, which is waiting.
            unsafe { answer.write(mask) };
            lane.state = State::Ready;
        }
    }
    true
}

/// No thread can run, so those that are left must be at one `__syncthreads`. Returns whether any are.
fn pass_block_barrier(threads: &mut [Thread]) -> bool {
    let (mut first, mut has_exits) = (None, false);
    for thread in threads {
        match thread.state {
            State::Exited => has_exits = true,
            State::AtBlock => {
                let line = *first.get_or_insert(thread.line);
                if thread.line != line {
                    fault(
                        line,
                        &format!("another thread is at the barrier in line {}", thread.line),
                    );
                }
                thread.state = State::Ready;
            }
            _ => fault(thread.line, "deadlock: what this thread waits for never comes"),
        }
    }
    // PTX releases such a barrier, though the programming guide does not promise it.
    if let Some(line) = first.filter(|_| has_exits) {
        note(line, "__syncthreads after some threads have exited");
    }
    CLOCKS.block_synced.set(CLOCKS.tick());
    first.is_some()
}
