//! An input's first byte picks a parser, and the rest is what that parser reads. A refusal is
//! fine; a panic, a hang or a wrong value from a store is a finding.

#![no_main]

mod bench;
mod imports;

use std::sync::LazyLock;

use bench::{Bench, FILES, stored_entry};
use imports::SOURCES;
use libfuzzer_sys::fuzz_target;
use vcr_data::store::{FeatureStore, Manifest};
use vcr_data::{Metadata, Result, Sentence, Split, Task, leaderboard, read_outlines};

const FIRST_SOURCE: usize = FILES.len();
const TYPED: usize = FIRST_SOURCE + SOURCES.len();

static BENCH: LazyLock<Bench> = LazyLock::new(Bench::new);

fuzz_target!(init: BENCH.seed_corpus(), |input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    match usize::from(choice) {
        choice @ ..FIRST_SOURCE => BENCH.with_file(FILES[choice], bytes, || _ = read(FILES[choice])),
        choice @ ..TYPED => _ = imports::import(SOURCES[choice - FIRST_SOURCE], bytes),
        _ => read_typed(&String::from_utf8_lossy(bytes)),
    }
});

fn read(name: &str) -> Result<()> {
    let path = BENCH.path(name);
    match name {
        bench::SPLIT => read_split(),
        bench::METADATA => read_outlines(&path, Metadata::read(&path)?.boxes.len()).map(drop),
        bench::IMAGE => BENCH.split.load_image(0).map(drop),
        bench::LEADERBOARD => leaderboard::read(&path, &BENCH.split).map(drop),
        _ => read_store(),
    }
}

fn read_split() -> Result<()> {
    let (split, _) = Split::read_leniently(&BENCH.path(""), "val")?;
    split.text_fingerprint();
    for record in split.records() {
        record.phrasings(Task::Answer);
        record.phrasings(Task::Rationale(record.labels.map_or(0, |labels| labels.answer)));
    }
    Ok(())
}

fn read_store() -> Result<()> {
    let folder = BENCH.path("store");
    let store = FeatureStore::open(&folder, &Manifest::read(&folder)?)?;
    for index in 0..store.manifest().entries {
        assert_eq!(store.entry(index)?, stored_entry(index));
    }
    Ok(())
}

fn read_typed(text: &str) {
    assert_eq!(Sentence::from_text(text).to_string(), text);
}
