//! Ctrl-C and SIGTERM: a run in training first saves a checkpoint. Anything else ends at once,
//! since its files appear whole or not at all.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

struct Flags {
    /// The number of the signal that has come, or 0.
    received: Arc<AtomicUsize>,
    /// Whether SIGINT, and whether SIGTERM, ends the process at once.
    is_fatal: [Arc<AtomicBool>; 2],
}

static FLAGS: LazyLock<Flags> = LazyLock::new(|| Flags {
    received: Arc::default(),
    is_fatal: [(); 2].map(|()| Arc::new(AtomicBool::new(true))),
});

/// Makes training answer Ctrl-C and SIGTERM with a checkpoint and the error [`Interrupted`]. The
/// `vcr-train` command calls this.
pub fn checkpoint_on_signals() -> std::io::Result<()> {
    for (signal, is_fatal) in [SIGINT, SIGTERM].into_iter().zip(&FLAGS.is_fatal) {
        flag::register_conditional_default(signal, is_fatal.clone())?;
        flag::register_usize(signal, FLAGS.received.clone(), signal as usize)?;
    }
    // A second Ctrl-C means now. A scheduler may repeat SIGTERM without meaning that.
    flag::register(SIGINT, FLAGS.is_fatal[0].clone()).map(drop)
}

/// Training has stopped for a signal.
#[derive(Clone, Copy, Debug)]
pub struct Interrupted(usize);

impl Interrupted {
    /// What a shell reports for a process that this signal has ended.
    pub fn exit_status(self) -> u8 {
        128 + self.0 as u8
    }
}

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(
            "interrupted, with nothing lost; `train --resume`, or the same `study`, goes on",
        )
    }
}

impl std::error::Error for Interrupted {}

pub(crate) fn check() -> Result<(), Interrupted> {
    match FLAGS.received.load(SeqCst) {
        0 => Ok(()),
        signal => Err(Interrupted(signal)),
    }
}

/// While this lives, a signal waits for [`check`].
pub(crate) struct Deferral(());

impl Deferral {
    pub fn begin() -> Self {
        FLAGS.is_fatal.iter().for_each(|flag| flag.store(false, SeqCst));
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        FLAGS.is_fatal.iter().for_each(|flag| flag.store(true, SeqCst));
    }
}
