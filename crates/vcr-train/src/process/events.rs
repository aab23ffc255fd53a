//! The library never prints. It reports events to whoever has subscribed.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Scores;

macro_rules! note {
    ($($text:tt)*) => { $crate::process::emit($crate::Event::Note(&format!($($text)*))) };
}

macro_rules! warning {
    ($($text:tt)*) => { $crate::process::emit($crate::Event::Warning(&format!($($text)*))) };
}

/// Something that has happened in any of the library's work. Its text may quote a user's files.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// What is being done, or has been chosen.
    Note(&'a str),
    /// What may make a result misleading.
    Warning(&'a str),
    /// A long task has begun or advanced.
    #[non_exhaustive]
    Progress {
        /// Such as "regions of train".
        task: &'a str,
        /// What it counts, such as "images".
        unit: &'a str,
        /// How many are done.
        done: usize,
        /// How many there are.
        total: usize,
    },
    /// That task has ended, whether or not it is complete.
    ProgressEnded,
    /// An update of the weights.
    #[non_exhaustive]
    Step {
        /// The run's folder.
        run: &'a Path,
        /// Counted from 1.
        step: usize,
        /// The whole objective.
        loss: f64,
        /// Before clipping. If it is not finite, the update was skipped.
        gradient_norm: f64,
        /// The optimiser's rate.
        learning_rate: f64,
        /// The weight of alignment.
        lambda: f64,
    },
    /// An epoch has been validated and saved.
    #[non_exhaustive]
    Epoch {
        /// The run's folder.
        run: &'a Path,
        /// Counted from 1.
        epoch: usize,
        /// How many the settings ask for.
        epochs: usize,
        /// The mean objective of its steps.
        loss: f64,
        /// Its steps that were skipped.
        skipped_steps: usize,
        /// How long it took.
        seconds: f64,
        /// The validation scores.
        val: &'a Scores,
    },
}

type Listener = Arc<dyn Fn(Event) + Send + Sync>;

static LISTENERS: Mutex<Vec<Listener>> = Mutex::new(Vec::new());

/// Calls `listener` with every event of this process, on the thread where it happens, until the
/// subscription is dropped.
pub fn subscribe(listener: impl Fn(Event) + Send + Sync + 'static) -> Subscription {
    let listener: Listener = Arc::new(listener);
    LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).push(listener.clone());
    Subscription(listener)
}

/// A listener gets events while this lives.
#[must_use = "dropping it unsubscribes"]
pub struct Subscription(Listener);

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|listener| !Arc::ptr_eq(listener, &self.0));
    }
}

pub fn emit(event: Event) {
    // A copy, so that a listener may call the library itself.
    let listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    listeners.iter().for_each(|listener| listener(event));
}
