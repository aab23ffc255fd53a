//! Progress on standard error: a bar on a terminal, an occasional line in a log.

use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

const SECONDS_BETWEEN_LINES: u64 = 60;

pub struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    lines: AtomicU64,
}

impl Progress {
    pub fn new(label: impl Into<String>, total: usize, unit: &'static str) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {rate}, {eta} left")
                .expect("the template is well formed")
                .with_key("rate", move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                    _ = write!(out, "{:.1} {unit}/s", state.per_sec());
                });
        let bar = ProgressBar::new(total as u64).with_style(style).with_prefix(label.into());
        Self { bar: bar.with_finish(ProgressFinish::AndClear), unit, lines: AtomicU64::new(0) }
    }

    pub fn advance(&self, done: usize) {
        let Self { bar, unit, lines } = self;
        bar.inc(done as u64);
        let due = bar.elapsed().as_secs() / SECONDS_BETWEEN_LINES;
        if bar.is_hidden() && lines.fetch_max(due, Ordering::Relaxed) < due {
            let (done, total) = (bar.position(), bar.length().unwrap_or_default());
            eprintln!(
                "{}: {done}/{total}, {:.1} {unit}/s, {} left",
                bar.prefix(),
                bar.per_sec(),
                HumanDuration(bar.eta())
            );
        }
    }

    /// Replaces the bar by a line with the time that it took.
    pub fn finish(self) {
        self.bar.finish_and_clear();
        eprintln!(
            "{}: {} {} in {:.1} s",
            self.bar.prefix(),
            self.bar.position(),
            self.unit,
            self.bar.elapsed().as_secs_f64()
        );
    }
}
