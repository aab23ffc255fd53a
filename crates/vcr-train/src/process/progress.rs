//! Counting a long task's work, from any thread.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use super::{Event, emit};

pub struct Progress {
    task: String,
    unit: &'static str,
    done: AtomicUsize,
    total: usize,
    started: Instant,
}

impl Progress {
    pub fn new(task: impl Into<String>, total: usize, unit: &'static str) -> Self {
        let progress =
            Self { task: task.into(), unit, done: 0.into(), total, started: Instant::now() };
        progress.advance(0);
        progress
    }

    pub fn advance(&self, count: usize) {
        let done = self.done.fetch_add(count, Ordering::Relaxed) + count;
        emit(Event::Progress { task: &self.task, unit: self.unit, done, total: self.total });
    }

    /// Ends the task with a note of the time that it took.
    pub fn finish(self) {
        let Self { task, unit, total, started, .. } = &self;
        note!("{task}: {total} {unit} in {:.1} s", started.elapsed().as_secs_f64());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        emit(Event::ProgressEnded);
    }
}
