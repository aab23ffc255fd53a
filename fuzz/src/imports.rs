//! The importers' fixtures, in which one file at a time is replaced.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vcr_data::import::{BottomUp, Import, Uniter};
use vcr_data::{Result, Split, Vocabulary};

/// The sources that our own code takes apart.
pub const SOURCES: [&str; 3] =
    ["uniter/annotated/feat_numbb100/data.mdb", "uniter/text/data.mdb", "bottom-up/detections.tsv"];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../crates/vcr-data/tests/import/fixtures")
        .join(name)
}

pub fn import(source: &str, bytes: &[u8]) -> Result<()> {
    let (folder, split) = (TempDir::new().unwrap(), Split::read(&fixture("dataset"), "val")?);
    let (path, features) = (folder.path().join(source), folder.path().join("features"));
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
    let import = Import::new(&split, "images", &features);
    if source == SOURCES[0] {
        import.uniter(&Uniter::new(folder.path().join("uniter/annotated")), |_| ())
    } else if source == SOURCES[1] {
        let vocabulary = Vocabulary::read(&fixture("dataset/tokenizer.json"))?;
        let source = Uniter::new(fixture("uniter/annotated"));
        import.uniter(&source.with_text(folder.path().join("uniter/text"), vocabulary), |_| ())
    } else {
        import.bottom_up(&BottomUp::default().with_detections([path]), |_| ())
    }
    .map(drop)
}
