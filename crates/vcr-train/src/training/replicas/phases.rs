//! Keeps one thread's backward pass away from another's forward pass.
//!
//! After each backward pass, Burn frees every graph in the process that no tensor refers to. Its
//! `cat` lets go of its inputs before it records its output, so a graph that another thread is
//! extending can look like that, and would silently lose a gradient. Passes of one kind may overlap.

use std::sync::{Condvar, Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Forward,
    Backward,
}

/// The current phase, and how many threads are in it.
static CURRENT: Mutex<(Phase, usize)> = Mutex::new((Phase::Forward, 0));
static ENDED: Condvar = Condvar::new();

impl Phase {
    /// Runs `pass` once no thread is in the other phase. Calls must not nest.
    pub fn during<T>(self, pass: impl FnOnce() -> T) -> T {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.lock().unwrap_or_else(PoisonError::into_inner).1 -= 1;
                ENDED.notify_all();
            }
        }
        let current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let mut current = (ENDED
            .wait_while(current, |(phase, inside)| *inside > 0 && *phase != self))
        .unwrap_or_else(PoisonError::into_inner);
        *current = (self, current.1 + 1);
        drop(current);
        let _leave = Leave;
        pass()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn forward_and_backward_passes_never_overlap() {
        let inside = &[AtomicUsize::new(0), AtomicUsize::new(0)];
        std::thread::scope(|scope| {
            for phase in [Phase::Forward, Phase::Backward].repeat(2) {
                let pass = move || {
                    inside[phase as usize].fetch_add(1, SeqCst);
                    std::thread::yield_now();
                    assert_eq!(inside[1 - phase as usize].load(SeqCst), 0);
                    inside[phase as usize].fetch_sub(1, SeqCst);
                };
                scope.spawn(move || (0..500).for_each(|_| phase.during(pass)));
            }
        });
    }
}
