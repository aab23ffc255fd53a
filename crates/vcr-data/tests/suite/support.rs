//! A tiny dataset and a tiny store, each in a scratch folder.

use std::fmt::Debug;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Error, ImageCheck, Part, Result, Split};

pub const IMAGE: &str = "vcr1images/a film/0.jpg";
pub const METADATA: &str = "vcr1images/a film/0.json";

/// A val split of six questions on three images: 0 1 2 0 1 2.
pub struct Dataset(TempDir);

impl Dataset {
    pub fn new() -> Self {
        let dataset = Self(tempfile::Builder::new().prefix("my données ").tempdir().unwrap());
        std::fs::create_dir_all(dataset.path("vcr1images/a film")).unwrap();
        for (number, image) in ["baseline.jpg", "grey.jpg", "cmyk.jpg"].into_iter().enumerate() {
            dataset.write(&format!("vcr1images/a film/{number}.jpg"), fixture(image));
            dataset.write(&format!("vcr1images/a film/{number}.json"), metadata().to_string());
        }
        dataset.edit_records(|_| ());
        dataset
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes the split afresh, with this change.
    pub fn edit_records(&self, edit: impl FnOnce(&mut Vec<Value>)) {
        let mut records = records();
        edit(&mut records);
        self.write("val.jsonl", lines(&records));
    }

    /// Writes the first image's metadata afresh, with this change.
    pub fn edit_metadata(&self, edit: impl FnOnce(&mut Value)) {
        let mut metadata = metadata();
        edit(&mut metadata);
        self.write(METADATA, metadata.to_string());
    }

    pub fn read(&self) -> Result<Split> {
        Split::read(self.folder(), "val")
    }

    pub fn check(&self) -> ImageCheck {
        self.read().unwrap().check_images(|| ())
    }

    /// The fingerprints of the text and of the images, which must have no problem.
    pub fn fingerprints(&self) -> [String; 2] {
        let check = self.check();
        assert_eq!(check.problems, []);
        [self.read().unwrap().text_fingerprint().into(), check.fingerprint]
    }

    #[track_caller]
    pub fn assert_image_problem(&self, words: &[&str]) {
        let problems = self.check().problems;
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert_refused(Err::<(), _>(Error::Invalid(problems)), words);
    }
}

pub fn records() -> Vec<Value> {
    let record = |number: usize| {
        json!({
            "annot_id": format!("val-{number}"),
            "img_fn": format!("a film/{}.jpg", number % 3),
            "metadata_fn": format!("a film/{}.json", number % 3),
            "objects": ["person", "cell phone"],
            "question": ["Why", "is", [0], format!("here{number}"), "?"],
            "answer_choices": [["a", [1]], ["b"], ["c"], [[0, 1], "d"]],
            "rationale_choices": [["e"], ["f", [0]], ["g"], ["h"]],
            "answer_label": 3,
            "rationale_label": number % 4,
        })
    };
    (0..6).map(record).collect()
}

pub fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

pub fn metadata() -> Value {
    json!({
        "width": 19,
        "height": 13,
        "names": ["person", "cell phone"],
        "boxes": [[1, 2, 9, 12, 0.9], [10.5, 0, 19, 6, 0.8]],
        "segms": [[[[1, 2], [9, 2], [9, 12]]], []],
    })
}

pub fn fixture(name: &str) -> Vec<u8> {
    let images = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/fixtures/images");
    std::fs::read(images.join(name)).unwrap()
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "wanted {words:?} in: {message}");
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Eight entries in four shards of the same shape.
pub struct Store {
    folder: TempDir,
    pub manifest: Manifest,
}

impl Store {
    pub const WIDTH: usize = 3;

    pub fn empty(data: &str) -> Self {
        let mut manifest =
            Manifest::new("regions", 8, Self::WIDTH).with_encoder("test", "1").with_data(data);
        manifest.entries_per_shard = 2;
        Self { folder: tempfile::tempdir().unwrap(), manifest }
    }

    pub fn filled(data: &str) -> Self {
        let store = Self::empty(data);
        store.fill(Part::WHOLE, |_| ()).unwrap();
        store
    }

    /// Tells `computing` of each shard's entries.
    pub fn fill(&self, part: Part, mut computing: impl FnMut(Range<usize>)) -> Result<()> {
        FeatureStore::fill(self.folder(), &self.manifest, part, |entries| {
            computing(entries.clone());
            Ok(entries.map(Self::entry).collect())
        })
    }

    pub fn entry(index: usize) -> Vec<f16> {
        let values = 0..(1 + index % 2) * Self::WIDTH;
        values.map(|value| f16::from_f32((10 * index + value) as f32)).collect()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn shard(&self, number: usize) -> PathBuf {
        self.folder().join(format!("shard-{number:05}.safetensors"))
    }

    pub fn open(&self) -> Result<FeatureStore> {
        FeatureStore::open(self.folder(), &self.manifest)
    }

    /// Reads every entry, and panics if one is given out with other values than were stored.
    pub fn read_all(&self) -> Result<()> {
        let store = self.open()?;
        for index in 0..self.manifest.entries {
            assert_eq!(store.entry(index)?, Self::entry(index));
        }
        Ok(())
    }

    /// Rewrites a shard with `values`, `offsets` and the header's checksum alone.
    pub fn drop_entry_checksums(&self, number: usize) {
        use safetensors::SafeTensors;
        let bytes = std::fs::read(self.shard(number)).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let kept = ["values", "offsets"].map(|name| (name, tensors.tensor(name).unwrap()));
        let sum = vcr_data::files::Fingerprint::default()
            .add(kept[1].1.data())
            .add(kept[0].1.data())
            .hex();
        let notes = Some([("checksum".into(), sum)].into());
        std::fs::write(self.shard(number), safetensors::serialize(kept, notes).unwrap()).unwrap();
    }
}
