//! A copy of the fixtures that a test may damage, and what the fixtures hold.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vcr_data::import::{BottomUp, Import, Imported, R2c, TabVcr, Uniter};
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Error, Problem, Result, Split, Vocabulary};

/// The first feature of a region says what it is.
pub const WHOLE: f32 = 1.0;
pub const OBJECT: f32 = 2.0;
pub const DETECTION: f32 = 3.0;
/// The number and the object count of each image of `val`.
pub const VAL: [(usize, usize); 2] = [(7, 3), (4, 2)];

pub type Rows = Vec<Vec<f32>>;

pub struct Workspace(TempDir);

impl Workspace {
    pub fn new() -> Self {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/import/fixtures");
        let workspace = Self(tempfile::tempdir().unwrap());
        for file in files_in(&fixtures) {
            let copy = workspace.0.path().join(file.strip_prefix(&fixtures).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, fs::read(file).unwrap()).unwrap();
        }
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn split(&self, name: &str) -> Split {
        Split::read(&self.path("dataset"), name).unwrap()
    }

    /// Replaces every occurrence in a text file.
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(from), "{name} has no {from}");
        fs::write(self.path(name), text.replace(from, to)).unwrap();
    }

    pub fn cut(&self, name: &str, lost: usize) {
        let bytes = fs::read(self.path(name)).unwrap();
        fs::write(self.path(name), &bytes[..bytes.len() - lost]).unwrap();
    }

    pub fn import<T>(&self, split: &str, run: impl FnOnce(Import) -> T) -> T {
        run(Import::new(&self.split(split), split, &self.path("features")))
    }

    pub fn uniter(&self, split: &str, objects: &str, detections: &str) -> Result<Imported> {
        let [objects, detections] = [objects, detections].map(|db| self.path("uniter").join(db));
        let source = Uniter::new(objects).with_detections(detections);
        self.import(split, |import| import.uniter(&source, |_| ()))
    }

    pub fn uniter_with_text(&self, split: &str) -> Result<Imported> {
        let vocabulary = Vocabulary::read(&self.path("dataset/tokenizer.json")).unwrap();
        let source = Uniter::new(self.path("uniter/annotated"))
            .with_text(self.path("uniter/text"), vocabulary);
        self.import(split, |import| import.uniter(&source, |_| ()))
    }

    pub fn bottom_up(&self, objects: &[&str], detections: &[&str]) -> Result<Imported> {
        let path = |name: &&str| self.path("bottom-up").join(name);
        let source = BottomUp::default()
            .with_annotated(objects.iter().map(path))
            .with_detections(detections.iter().map(path));
        self.import("val", |import| import.bottom_up(&source, |_| ()))
    }

    /// The matches are those of the split named second.
    pub fn tab_vcr(&self, split: &str, matches: &str) -> Result<Imported> {
        let file = |kind| self.path(&format!("tab-vcr/{kind}_features_{split}.h5"));
        let matches = self.path(&format!("tab-vcr/{matches}_pickles_first_sense_match"));
        let source = TabVcr::new(file("attribute")).with_new_tags(file("new_tag"), matches);
        self.import(split, |import| import.tab_vcr(&source, |_| ()))
    }

    /// The files are those of the split named second.
    pub fn r2c(&self, split: &str, files: &str) -> Result<Imported> {
        let file = |task| self.path(&format!("r2c/bert_da_{task}_{files}.h5"));
        self.import(split, |import| {
            import.r2c(&R2c::new(file("answer"), file("rationale")), |_| ())
        })
    }

    /// The one problem of a refused import, which must have left no store.
    pub fn refusal(&self, outcome: Result<Imported>) -> Problem {
        let left = self.path("features").read_dir().into_iter().flatten();
        assert_eq!(left.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count(), 0);
        match outcome {
            Err(Error::Invalid(mut problems)) if problems.len() == 1 => problems.remove(0),
            other => panic!("expected one problem, got {other:?}"),
        }
    }
}

#[track_caller]
pub fn assert_names(problem: Problem, file: &str, key: &str, fault: &str) {
    let is_named = problem.file.ends_with(file) && problem.field.as_deref().unwrap_or("") == key;
    assert!(is_named && problem.message.contains(fault), "{problem}");
}

pub fn files_in(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else { return vec![path.into()] };
    let mut files: Vec<_> = entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect();
    files.sort();
    files
}

pub fn entries(folder: &Path) -> Vec<Rows> {
    let manifest = Manifest::read(folder).unwrap();
    let store = FeatureStore::open(folder, &manifest).unwrap();
    let row = |values: &[f16]| values.iter().map(|value| value.to_f32()).collect();
    let entry = |index| store.entry(index).unwrap().chunks(manifest.width).map(row).collect();
    (0..manifest.entries).map(entry).collect()
}

fn row([x1, y1, x2, y2]: [usize; 4], kind: f32, image: usize, index: usize) -> Vec<f32> {
    let share = |pixels: usize, side: f32| f16::from_f32(pixels as f32 / side).to_f32();
    let corners = [share(x1, 64.0), share(y1, 48.0), share(x2, 64.0), share(y2, 48.0)];
    [corners, [kind, image as f32, index as f32, 0.5]].concat()
}

/// The rows that an image of the fixtures should get.
pub fn regions((image, objects): (usize, usize), has_whole: bool, detections: usize) -> Rows {
    let mut whole = row([0, 0, 64, 48], WHOLE, image, 0);
    if !has_whole {
        whole[4..].fill(0.0);
    }
    let pixels = |k: usize, shift: usize| [20 * k + shift, 4 * image, 20 * k + 16 + shift, 44];
    let annotated = (0..objects).map(|k| row(pixels(k, 0), OBJECT, image, k));
    let detected = (0..detections).map(|k| {
        let corners = if k < objects { pixels(objects - 1 - k, 1) } else { [k, 0, k + 1, 1] };
        row(corners, DETECTION, image, k)
    });
    [whole].into_iter().chain(annotated).chain(detected).collect()
}
