//! Signals that end a process: a run in training first saves a checkpoint. Anything else ends at
//! once, since its files appear whole or not at all.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

struct Flags {
    /// The number of the signal that has come, or 0.
    received: Arc<AtomicUsize>,
    /// Whether SIGINT, and whether any other signal, ends the process at once.
    is_fatal: [Arc<AtomicBool>; 2],
    /// How many [`Deferral`]s live.
    deferrals: AtomicUsize,
}

static FLAGS: LazyLock<Flags> = LazyLock::new(|| Flags {
    received: Arc::default(),
    is_fatal: [(); 2].map(|()| Arc::new(AtomicBool::new(true))),
    deferrals: AtomicUsize::new(0),
});

/// Makes training answer Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 with a checkpoint and the
/// error [`Interrupted`]. The `vcr-train` command calls this.
pub fn checkpoint_on_signals() -> std::io::Result<()> {
    for signal in [SIGINT, SIGTERM].into_iter().chain(further_signals()) {
        let is_fatal = &FLAGS.is_fatal[usize::from(signal != SIGINT)];
        flag::register_conditional_default(signal, is_fatal.clone())?;
        flag::register_usize(signal, FLAGS.received.clone(), signal as usize)?;
    }
    // A second Ctrl-C means now. A scheduler may repeat its signal without meaning that.
    flag::register(SIGINT, FLAGS.is_fatal[0].clone()).map(drop)
}

/// What schedulers and closing terminals send. One that is ignored, as under `nohup`, stays so.
#[cfg(unix)]
fn further_signals() -> Vec<c_int> {
    // SAFETY: without a new action, `sigaction` only writes the current one, which may be all zeros.
    let is_heeded = |&signal: &c_int| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction != libc::SIG_IGN
    };
    [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2].into_iter().filter(is_heeded).collect()
}

#[cfg(not(unix))]
fn further_signals() -> Vec<c_int> {
    Vec::new()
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
            "interrupted, with nothing lost; `train --resume`, or the same `study` or `detect`, goes on",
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

/// While this lives, a signal waits for [`check`]. Afterwards it is forgotten, so that a program
/// which catches [`Interrupted`] can go on.
pub(crate) struct Deferral(());

impl Deferral {
    pub fn begin() -> Self {
        FLAGS.deferrals.fetch_add(1, SeqCst);
        FLAGS.is_fatal.iter().for_each(|flag| flag.store(false, SeqCst));
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        if FLAGS.deferrals.fetch_sub(1, SeqCst) == 1 {
            FLAGS.is_fatal.iter().for_each(|flag| flag.store(true, SeqCst));
            FLAGS.received.store(0, SeqCst);
        }
    }
}
