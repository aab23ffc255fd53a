//! Progress while CubeCL tunes, and any kernel that tuning finds wrong. Both come as log records.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};

const BETWEEN_LINES: Duration = Duration::from_secs(15);

/// The shapes that have been tuned, and when that was last said.
struct Counter(Mutex<(usize, Option<Instant>)>);

/// Takes the process's logger, unless the calling program has one.
pub fn show_progress() {
    static COUNTER: Counter = Counter(Mutex::new((0, None)));
    if log::set_logger(&COUNTER).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Counter {
    fn enabled(&self, metadata: &Metadata) -> bool {
        match metadata.level() {
            Level::Info => metadata.target() == "cubecl_runtime::tune::tuner",
            Level::Warn => metadata.target().starts_with("vcr_models"),
            _ => false,
        }
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        if record.level() == Level::Warn {
            return warning!("{}", record.args());
        }
        let Ok(mut state) = self.0.lock() else { return };
        state.0 += 1;
        if state.1.is_none_or(|shown| shown.elapsed() >= BETWEEN_LINES) {
            note!("tuning kernels for this card, once for each new shape: shape {}", state.0);
            state.1 = Some(Instant::now());
        }
    }

    fn flush(&self) {}
}
