//! A damaged store is named, and never misread.

use std::fs;

use serde_json::Value;
use vcr_data::Part;
use vcr_data::files::Fingerprint;
use vcr_data::store::{FeatureStore, Manifest};

use crate::support::{Store, assert_refused};

/// Shards that are on disk already must go on matching the checksums that are computed.
#[test]
fn the_bytes_of_a_shard_never_change() {
    let store = Store::filled("data");
    store.read_all().unwrap();
    assert_eq!(Fingerprint::default().add_file(&store.shard(1)).unwrap().hex(), "0f789d031a4d53db");
}

#[test]
fn a_changed_value_is_named_and_deleting_its_shard_mends_the_store() {
    for (has_entry_checksums, cause) in [(true, "entry 3 does not"), (false, "it does not")] {
        let store = Store::filled("data");
        if !has_entry_checksums {
            store.drop_entry_checksums(1);
        }
        store.read_all().unwrap();
        let mut bytes = fs::read(store.shard(1)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(store.shard(1), bytes).unwrap();
        assert_refused(store.read_all(), &["shard-00001", cause, "delete it"]);

        fs::remove_file(store.shard(1)).unwrap();
        store.fill(Part::WHOLE, |entries| assert_eq!(entries, 2..4)).unwrap();
        store.read_all().unwrap();
    }
}

#[test]
fn a_nan_is_called_a_nan() {
    let store = Store::filled("data");
    let mut bytes = fs::read(store.shard(0)).unwrap();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xff);
    fs::write(store.shard(0), bytes).unwrap();
    assert_refused(store.read_all(), &["shard-00000", "entry 1", "NaN"]);
}

#[test]
fn a_shard_from_elsewhere_is_refused_on_opening() {
    let (store, other) = (Store::filled("data"), Store::filled("other data"));
    for stranger in [store.shard(2), other.shard(1)] {
        fs::copy(stranger, store.shard(1)).unwrap();
        assert_refused(store.open(), &["shard-00001", "another store"]);
    }
}

fn edit_manifest(store: &Store, field: &str, value: u64) {
    let path = store.folder().join("store.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest[field] = value.into();
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn absurd_counts_are_refused() {
    for field in ["entries", "entries_per_shard", "width"] {
        for count in [1 << 30, u64::MAX] {
            let store = Store::filled("data");
            edit_manifest(&store, field, count);
            let words = ["store.json", field, "delete this store"];
            assert_refused(Manifest::read(store.folder()), &words);
            assert_refused(store.fill(Part::WHOLE, |_| panic!("work began")), &words);
        }
    }
}

#[test]
fn a_manifest_that_lost_whole_shards_is_noticed() {
    let store = Store::filled("data");
    edit_manifest(&store, "entries", 4);
    let manifest = Manifest::read(store.folder()).unwrap();
    assert_refused(FeatureStore::open(store.folder(), &manifest), &["shard-00000"]);
}

#[test]
fn an_entry_past_the_end_is_an_error() {
    assert_refused(Store::filled("data").open().unwrap().entry(8), &["has 8 entries"]);
}
