//! Tuning launches each large product many times over. With the same inputs the emulator would find
//! the same output, so it copies that from the first time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::{Kernel, Launch, OfLaunch, text};

const WORTH_KEEPING: Duration = Duration::from_millis(100);
/// More than there are candidates.
const KEPT: usize = 8;

/// The digest of a launch with its inputs, and its output.
type Known = (u128, Vec<u8>);

static KNOWN: OfLaunch<RefCell<VecDeque<Known>>> = OfLaunch(RefCell::new(VecDeque::new()));

pub fn run_unless_known(kernel: &Kernel, launch: &Launch, run: impl FnOnce()) {
    let arguments =
        kernel.arrays().iter().filter(|array| !super::arena::is_shared(array.start.get()));
    let (outputs, inputs): (Vec<_>, Vec<_>) = arguments.partition(|array| array.is_writable);
    // A product only writes its output, and never reads it.
    let (true, [output]) = (kernel.name().starts_with("matmul_entry"), &outputs[..]) else {
        return run();
    };
    let mut digest = Xxh3::new();
    digest.update(format!("{:?}", (text(kernel.file), launch.grid, output.start.get())).as_bytes());
    inputs.iter().for_each(|input| digest.update(input.content()));
    let digest = digest.digest128();

    if let Some((_, values)) = KNOWN.borrow().iter().find(|known| known.0 == digest) {
        // SAFETY: the values were read from this very array.
        unsafe { values.as_ptr().copy_to(output.start.get() as *mut u8, values.len()) };
        return;
    }
    let started = Instant::now();
    run();
    if started.elapsed() > WORTH_KEEPING {
        let mut known = KNOWN.borrow_mut();
        known.push_front((digest, output.content().to_vec()));
        known.truncate(KEPT);
    }
}
