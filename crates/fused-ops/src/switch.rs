//! Thread-local settings that hold for the length of a call.

use std::cell::RefCell;
use std::thread::LocalKey;

/// Runs `work` with `switch` set to `value`, and sets it back even after a panic.
pub fn with_switch<V, T>(
    switch: &'static LocalKey<RefCell<V>>,
    value: V,
    work: impl FnOnce() -> T,
) -> T {
    let _restore = scopeguard::guard(switch.replace(value), |before| switch.set(before));
    work()
}
