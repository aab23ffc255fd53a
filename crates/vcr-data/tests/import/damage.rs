//! Whatever happens to a file, an import ends in a store or in an error.

use std::fs;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use vcr_data::Result;
use vcr_data::import::Imported;

use crate::workspace::{Workspace, entries, files_in};

const TRIALS_PER_FILE: u64 = 60;
/// A trial takes milliseconds.
const PATIENCE: Duration = Duration::from_secs(60);

/// Damages, in turn, each file of `val` under `sources`.
fn survives(sources: &'static [&str], import: fn(&Workspace) -> Result<Imported>) {
    let (starting, trials) = channel();
    std::thread::spawn(move || {
        let work = Workspace::new();
        let files = sources.iter().flat_map(|source| files_in(&work.path(source)));
        for file in files {
            let name = file.strip_prefix(work.path("")).unwrap().to_string_lossy();
            if name.contains("train") || name.contains("test") {
                continue;
            }
            let intact = fs::read(&file).unwrap();
            for seed in 0..TRIALS_PER_FILE {
                starting.send(Some(format!("{name} with seed {seed}"))).unwrap();
                let bytes = damaged(&intact, seed);
                fs::write(&file, &bytes).unwrap();
                if let Ok(imported) = import(&work) {
                    // A table that ends between two rows is a whole table.
                    assert!(bytes.len() == intact.len() || name.ends_with(".tsv"), "was accepted");
                    assert!(imported.stores.iter().all(|store| !entries(store).is_empty()));
                    fs::remove_dir_all(work.path("features")).unwrap();
                }
            }
            fs::write(&file, intact).unwrap();
        }
        import(&work).expect("the refusals have left nothing in the way");
        starting.send(None).unwrap();
    });
    let mut latest = String::new();
    loop {
        match trials.recv_timeout(PATIENCE) {
            Ok(Some(trial)) => latest = trial,
            Ok(None) => return assert!(!latest.is_empty(), "no file was tried"),
            Err(RecvTimeoutError::Timeout) => panic!("hung on {latest}"),
            Err(RecvTimeoutError::Disconnected) => panic!("panicked on {latest}"),
        }
    }
}

fn damaged(intact: &[u8], seed: u64) -> Vec<u8> {
    let (mut random, mut bytes) = (ChaCha8Rng::seed_from_u64(seed), intact.to_vec());
    if seed.is_multiple_of(4) {
        bytes.truncate(random.random_range(0..bytes.len()));
        return bytes;
    }
    // Most of a page is unused zeros, so aim at and just after the other bytes.
    let used: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
    for _ in 0..random.random_range(1..=6) {
        let at = used[random.random_range(0..used.len())] + random.random_range(0..8);
        bytes[at % intact.len()] ^= random.random_range(1..=u8::MAX);
    }
    bytes
}

#[test]
fn uniter_image_databases() {
    survives(&["uniter/annotated", "uniter/detections"], |work| {
        work.uniter("val", "annotated", "detections")
    });
    survives(&["uniter/annotated-compressed", "uniter/detections-all"], |work| {
        work.uniter("val", "annotated-compressed", "detections-all")
    });
}

#[test]
fn uniter_text_database() {
    survives(&["uniter/text"], |work| work.uniter_with_text("val"));
}

#[test]
fn archives() {
    survives(&["bottom-up/annotated", "bottom-up/detections"], |work| {
        work.bottom_up(&["annotated"], &["detections"])
    });
    survives(&["bottom-up/pixels"], |work| work.bottom_up(&[], &["pixels"]));
}

#[test]
fn tables() {
    survives(&["bottom-up/annotated.tsv"], |work| work.bottom_up(&["annotated.tsv"], &[]));
    survives(&["bottom-up/detections.tsv"], |work| work.bottom_up(&[], &["detections.tsv"]));
}

#[test]
fn tab_vcr_files() {
    survives(&["tab-vcr"], |work| work.tab_vcr("val", "val"));
}

#[test]
fn r2c_files() {
    survives(&["r2c"], |work| work.r2c("val", "val"));
}
