//! A valid dataset, leaderboard file and store, in which one file at a time is replaced.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vcr_data::leaderboard::{self, Probabilities};
use vcr_data::scenes::Scenes;
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Error, Part, Split};

use crate::imports::{SOURCES, fixture};

pub const SPLIT: &str = "val.jsonl";
pub const METADATA: &str = "vcr1images/val/000000.json";
pub const IMAGE: &str = "vcr1images/val/000000.jpg";
pub const LEADERBOARD: &str = "val.csv";
pub const FILES: [&str; 6] =
    [SPLIT, METADATA, IMAGE, LEADERBOARD, "store/store.json", "store/shard-00000.safetensors"];

pub struct Bench {
    folder: TempDir,
    pub split: Split,
}

pub fn stored_entry(index: usize) -> Vec<f16> {
    vec![f16::from_f32(index as f32); 2 * index]
}

impl Bench {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        Scenes::new(1, 2, 1, 0).write(root, |_| ()).unwrap();
        let split = Split::read(root, "val").unwrap();
        let rows = split
            .records()
            .iter()
            .map(|record| Probabilities::new(&record.annot_id, vec![vec![0.25; 4]; 5]));
        leaderboard::write(&root.join(LEADERBOARD), &split, &Vec::from_iter(rows)).unwrap();
        let manifest = Manifest::new("regions", 3, 2);
        FeatureStore::fill::<Error>(&root.join("store"), &manifest, Part::WHOLE, |entries| {
            Ok(entries.map(stored_entry).collect())
        })
        .unwrap();
        Self { folder, split }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn with_file(&self, name: &str, bytes: &[u8], read: impl FnOnce()) {
        let (path, aside) = (self.path(name), self.path("aside"));
        fs::rename(&path, &aside).unwrap();
        fs::write(&path, bytes).unwrap();
        read();
        fs::remove_file(&path).unwrap();
        fs::rename(&aside, &path).unwrap();
    }

    /// Starts the search from each valid file, every kind of image and a typed question.
    pub fn seed_corpus(&self) {
        let home = Path::new(env!("CARGO_MANIFEST_DIR"));
        let images = home.join("../crates/vcr-data/tests/suite/fixtures/images").read_dir();
        let images = (images.unwrap().map(|entry| entry.unwrap().path()))
            .filter(|path| path.extension().is_some_and(|extension| extension != "rgb"))
            .map(|path| (IMAGE, path));
        let files = FILES.map(|name| (name, self.path(name))).into_iter().chain(images);
        let files =
            files.map(|(name, path)| (FILES.iter().position(|&file| file == name).unwrap(), path));
        let seeds = files
            .chain((crate::FIRST_SOURCE..).zip(SOURCES.map(fixture)))
            .map(|(choice, path)| [vec![choice as u8], fs::read(path).unwrap()].concat());
        fs::create_dir_all(home.join("corpus")).unwrap();
        for (number, seed) in seeds.chain(["?Why's [0] by [1, 2]?".into()]).enumerate() {
            fs::write(home.join(format!("corpus/seed-{number}")), seed).unwrap();
        }
    }
}
