//! The checks of every access to memory: bounds, alignment and races.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::LazyLock;

use super::arena::{self, UNWRITTEN, is_shared};
use super::clocks::CLOCKS;
use super::{Kernel, Launch, OfLaunch, fault, note, running, text, undefined};
use crate::memory::room_at;

/// The length of a tensor of which the kernel is told none.
const UNKNOWN: usize = usize::MAX;

/// An argument of a kernel, or one of its shared arrays. `kernel.h` has the same layout.
#[repr(C)]
pub struct Array {
    name: *const c_char,
    scalar_bytes: usize,
    is_float: bool,
    pub is_writable: bool,
    /// An argument that is passed by value.
    pub is_on_host: bool,
    /// Whether any thread of this launch can write to it, under this name or another.
    pub can_race: Cell<bool>,
    pub start: Cell<usize>,
    pub bytes: Cell<usize>,
}

impl Array {
    #[inline]
    fn holds(&self, at: usize, bytes: usize) -> bool {
        let room = self.bytes.get();
        bytes <= room && at.wrapping_sub(self.start.get()) <= room - bytes
    }

    fn overlaps(&self, other: &Self) -> bool {
        let end = |array: &Self| array.start.get() + array.bytes.get();
        self.start.get() < end(other) && other.start.get() < end(self)
    }

    /// Only between launches.
    pub fn content(&self) -> &[u8] {
        // SAFETY: `bind` has cut it to its allocation.
        unsafe { std::slice::from_raw_parts(self.start.get() as *const u8, self.bytes.get()) }
    }
}

/// The stamps of a scalar's last write, and of its first read that is not ordered before the rest.
struct History {
    written: u64,
    read: u64,
}

/// One for each scalar of the arena, for scalars of 1, 2, and 4 or more bytes.
static HISTORIES: LazyLock<[usize; 3]> = LazyLock::new(|| {
    [1, 2, 4].map(|bytes| arena::reserve(arena::BYTES / bytes * size_of::<History>()))
});

static SHARED_BYTES: OfLaunch<Cell<usize>> = OfLaunch(Cell::new(0));
/// The smallest of the launch, since shared arrays of different types can lie in the same place.
static SHARED_SCALAR_BYTES: OfLaunch<Cell<usize>> = OfLaunch(Cell::new(0));

pub fn bind(kernel: &Kernel, launch: &Launch) {
    SHARED_BYTES.set(launch.shared_bytes);
    SHARED_SCALAR_BYTES.set(4);
    // SAFETY: the program has passed the arguments that the kernel declares.
    unsafe { (kernel.bind)(launch.arguments) };
    let on_card = || kernel.arrays().iter().filter(|array| !array.is_on_host);
    for array in on_card() {
        let (bytes, room) = (array.bytes.get(), mapped_from(array.start.get()));
        if bytes != UNKNOWN && bytes > room {
            undefined(0, "an array is longer than its allocation, or is on another card");
        }
        array.bytes.set(bytes.min(room));
        if is_shared(array.start.get()) {
            SHARED_SCALAR_BYTES.set(SHARED_SCALAR_BYTES.get().min(array.scalar_bytes));
        }
    }
    for array in on_card() {
        array.can_race.set(on_card().any(|other| other.is_writable && other.overlaps(array)));
    }
}

/// The bytes from `at` on that a card would not fault at. CubeCL shares an allocation among many
/// tensors.
pub fn mapped_from(at: usize) -> usize {
    if is_shared(at) { SHARED_BYTES.get().saturating_sub(at - *arena::START) } else { room_at(at) }
}

#[cold]
fn out_of_bounds(name: &str, at: usize, bytes: usize, writes: bool, line: i32) {
    if mapped_from(at) < bytes {
        fault(line, &format!("illegal address in {name}"));
    }
    undefined(line, if writes { "write out of bounds" } else { "read out of bounds" });
}

#[derive(Clone, Copy)]
enum Access<'a> {
    Read,
    /// With what is about to be written, if that is known.
    Write(Option<&'a [u8]>),
}

#[inline(always)]
fn check_races(array: &Array, at: usize, bytes: usize, access: Access, line: i32) {
    if !array.can_race.get() {
        return;
    }
    let in_shared = is_shared(at);
    let scalar_bytes = if in_shared { SHARED_SCALAR_BYTES.get() } else { array.scalar_bytes };
    let shift = (scalar_bytes / 2).min(2);
    // SAFETY: `at` is mapped, so it is in the arena, and the histories cover all of that.
    let (histories, before) = unsafe {
        let first = (HISTORIES[shift] as *mut History).add((at - *arena::START) >> shift);
        let before = std::slice::from_raw_parts(at as *const u8, bytes);
        (std::slice::from_raw_parts_mut(first, bytes >> shift), before)
    };
    let stamp = CLOCKS.stamp();
    for history in histories {
        if !CLOCKS.is_ordered(history.written, in_shared) {
            match access {
                Access::Write(Some(value)) if value == before => {
                    note(line, "several threads write the same value");
                }
                _ => undefined(line, CLOCKS.race_with(history.written)),
            }
        }
        match (access, CLOCKS.is_ordered(history.read, in_shared)) {
            (Access::Read, true) => history.read = stamp,
            (Access::Read, false) => {}
            (Access::Write(_), follows_reads) => {
                if !follows_reads {
                    undefined(line, CLOCKS.race_with(history.read));
                }
                history.written = stamp;
            }
        }
    }
}

#[inline(always)]
fn check(array: &Array, at: usize, bytes: usize, access: Access, line: i32) {
    if at & (bytes.min(16) - 1) != 0 {
        fault(line, &format!("misaligned address in {}", text(array.name)));
    }
    if !array.holds(at, bytes) {
        out_of_bounds(text(array.name), at, bytes, matches!(access, Access::Write(_)), line);
    }
    check_races(array, at, bytes, access, line);
}

/// Checks an access that the running thread makes through a pointer into any of the arrays.
pub fn touch(at: usize, bytes: usize, writes: bool, line: i32) {
    match running().arrays().iter().find(|array| array.holds(at, bytes)) {
        Some(array) if writes => check_races(array, at, bytes, Access::Write(None), line),
        Some(array) => check_races(array, at, bytes, Access::Read, line),
        None => out_of_bounds("a matrix operation or bulk copy", at, bytes, writes, line),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emu_read(array: &Array, at: *const u8, bytes: usize, line: i32) -> *const u8 {
    check(array, at as usize, bytes, Access::Read, line);
    // SAFETY: the check has found it mapped, and a float has two bytes or more.
    if array.is_float && unsafe { at.add(bytes - 2).cast::<[u8; 2]>().read() } == [UNWRITTEN; 2] {
        note(line, "read of memory that nothing has written");
    }
    at
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emu_write(
    array: &Array,
    at: *mut u8,
    from: *const u8,
    bytes: usize,
    line: i32,
) {
    // SAFETY: `from` is the kernel's own variable, and the check finds `at` mapped.
    unsafe {
        let value = std::slice::from_raw_parts(from, bytes);
        check(array, at as usize, bytes, Access::Write(Some(value)), line);
        at.copy_from_nonoverlapping(from, bytes);
    }
}

#[unsafe(no_mangle)]
extern "C" fn emu_bad_local_index(line: i32) -> usize {
    undefined(line, "index out of bounds in a local array");
    0
}
