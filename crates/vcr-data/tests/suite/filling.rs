//! Several writers of one store. File locks part threads just as they part processes.

use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

use vcr_data::Part;

use crate::support::{Store, names_in};

#[test]
fn overlapping_parts_compute_each_shard_once_and_leave_the_same_files() {
    let (store, alone) = (Store::empty("data"), Store::filled("data"));
    let parts = ["0/2", "0/2", "1/2", "0/3", "1/3", "2/3"];
    let (computed, start) = (Mutex::new(Vec::new()), Barrier::new(parts.len()));
    let work = |part: &str| {
        start.wait();
        let outcome = store.fill(part.parse().unwrap(), |entries| {
            computed.lock().unwrap().push(entries.start);
            // Gives the others time to reach this shard, should nothing stop them.
            thread::sleep(Duration::from_millis(20));
        });
        outcome.unwrap();
    };
    thread::scope(|scope| parts.into_iter().for_each(|part| _ = scope.spawn(move || work(part))));

    let mut computed = computed.into_inner().unwrap();
    computed.sort();
    assert_eq!(computed, [0, 2, 4, 6]);
    assert_eq!(names_in(store.folder()), names_in(alone.folder()));
    for number in 0..4 {
        assert_eq!(fs::read(store.shard(number)).unwrap(), fs::read(alone.shard(number)).unwrap());
    }
}

#[test]
fn filling_clears_what_a_killed_writer_left() {
    let store = Store::empty("data");
    store.fill("0/2".parse().unwrap(), |_| ()).unwrap();
    for name in [".partial-abc123", ".lock-shard-00000.safetensors"] {
        fs::write(store.folder().join(name), "").unwrap();
    }
    store.fill(Part::WHOLE, |_| ()).unwrap();
    assert_eq!(names_in(store.folder()), names_in(Store::filled("data").folder()));
}
