//! Making batches on worker threads while the device computes.

use std::sync::mpsc::sync_channel;

use burn::prelude::Backend;

/// Hands `consume` the results of `make`, in the order of `items`. Each worker stays one item
/// ahead, which bounds the memory.
pub fn prefetch<B: Backend, T: Sync, U: Send, R>(
    items: &[T],
    make: impl Fn(&T) -> U + Sync,
    consume: impl FnOnce(&mut dyn Iterator<Item = U>) -> R,
) -> R {
    // On the CPU, a worker only has to hide the wait for the disk.
    let workers = if crate::backend::is_cpu::<B>() { 1 } else { 4 };
    std::thread::scope(|scope| {
        let spawn = |worker| {
            let ((sender, receiver), make) = (sync_channel(0), &make);
            let mut own = items.iter().skip(worker).step_by(workers);
            scope.spawn(move || own.try_for_each(|item| sender.send(make(item)).ok()));
            receiver
        };
        let receivers: Vec<_> = (0..workers).map(spawn).collect();
        // A worker that panics ends the items early, and the scope then passes its panic on.
        consume(&mut receivers.iter().cycle().map_while(|receiver| receiver.recv().ok()))
    })
}
