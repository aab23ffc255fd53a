//! A scratch folder with a small dataset, and the binary to run in it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::prelude::Backend;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use vcr_data::batch::{Examples, TextEncoding, Units};
use vcr_data::scenes::Scenes;
use vcr_data::store::{FeatureStore, Manifest};
use vcr_data::{Part, Split, Vocabulary};
use vcr_train::Settings;

/// The backbones with attention. They have no batch norm either.
pub const ALIGNED: [&str; 5] =
    ["scenes-vanilla", "scenes-uniter", "scenes-villa", "scenes-vl-bert", "scenes-r2c"];
pub const PRESETS: [&str; 6] =
    [ALIGNED[0], ALIGNED[1], ALIGNED[2], ALIGNED[3], ALIGNED[4], "scenes-tab-vcr"];

/// A tiny random SmolVLM, in the place of a preset's name. A sandbox needs [`Sandbox::with_model`].
pub const SMOLVLM: &str = "smolvlm --set text.model=smolvlm --set model.maps=[[1,1],[1,2]]";

/// A tiny random Qwen3-VL whose tower is trained, so that its batches have pixels.
pub const QWEN: &str = "qwen3-vl-2b --set text.model=qwen --set model.maps=[[1,1],[1,2]] \
    --set model.max_pixels=12288 --set model.tower_rank=2";
/// One of each family.
pub const VLMS: [&str; 2] = [SMOLVLM, QWEN];

/// With a large ε, Adam's step follows the gradient's size and not just its sign.
pub const PLAIN_STEPS: &str = "--set train.epochs=1 --set optimizer.epsilon=1 \
    --set optimizer.learning_rate=0.5 --set model.dropout=0";

/// Each tensor's shape and values.
pub type Weights = BTreeMap<String, (Vec<usize>, Vec<f32>)>;
/// Each question's twenty probabilities.
pub type Probabilities = BTreeMap<String, Vec<f64>>;

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn empty() -> Self {
        Self(tempfile::Builder::new().prefix("with space ").tempdir().unwrap())
    }

    /// Holds scenes in `data`: 24 train, 12 val and 9 test questions.
    pub fn new() -> Self {
        let sandbox = Self::empty();
        Scenes::new(24, 12, 9, 0).write(&sandbox.path("data"), |_| ()).unwrap();
        sandbox
    }

    /// Also holds any pretrained model that `preset` names.
    pub fn with_model(preset: &str) -> Self {
        let sandbox = Self::new();
        for (name, _) in ["smolvlm", "qwen"].iter().zip(VLMS).filter(|own| own.1 == preset) {
            let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../vcr-models/tests/encoders");
            sandbox.copy_in(&models.join(name), name);
        }
        sandbox
    }

    /// Also holds one epoch of `preset` in `run`.
    pub fn trained(preset: &str) -> Self {
        let sandbox = Self::with_model(preset);
        sandbox.train("run", &format!("--preset {preset} --epochs 1"));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn remove(&self, name: &str) {
        std::fs::remove_file(self.path(name)).unwrap();
    }

    pub fn copy_in(&self, from: &Path, name: &str) {
        std::fs::create_dir_all(self.path(name)).unwrap();
        for entry in from.read_dir().unwrap().map(Result::unwrap) {
            let name = format!("{name}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                self.copy_in(&entry.path(), &name)
            } else {
                self.write(&name, std::fs::read(entry.path()).unwrap())
            }
        }
    }

    /// The binary on the CPU, kept from the network and from the user's model cache.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vcr-train"));
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("cache"));
        command.env("HF_ASSETS_CACHE", self.path("assets"));
        if !arguments.contains("--backend") {
            command.args(["--backend", "cpu"]);
        }
        command
    }

    /// What a command that must succeed prints with `--json`.
    pub fn json(&self, arguments: &str) -> Value {
        json_of(self.command(arguments).arg("--json"))
    }

    /// The standard error of a command that must succeed.
    pub fn log(&self, arguments: &str) -> String {
        String::from_utf8(ended_with(0, &mut self.command(arguments)).stderr).unwrap()
    }

    /// Asserts that a command is refused as bad input, with all of `words` in its message.
    pub fn refuses(&self, arguments: &str, words: &[&str]) -> String {
        let log = String::from_utf8(ended_with(1, &mut self.command(arguments)).stderr).unwrap();
        let (_, message) = log.split_once("error: ").unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} not in: {message}");
        log
    }

    /// The same, and that no file in `folder` has changed.
    pub fn refuses_and_keeps(&self, folder: &str, arguments: &str, words: &[&str]) {
        let before = files(&self.path(folder));
        self.refuses(arguments, words);
        assert!(files(&self.path(folder)) == before, "`{arguments}` has changed {folder}");
    }

    pub fn train(&self, out: &str, options: &str) -> Value {
        self.json(&format!("train --data data --out {out} --set train.batch=8 {options}"))
    }

    /// What `run` predicts for the val split.
    pub fn predict(&self) -> Probabilities {
        self.json("predict run --split val --out val.csv --overwrite");
        let row = |line: &str| {
            let (id, numbers) = line.split_once(',').unwrap();
            (id.into(), numbers.split(',').map(|number| number.parse().unwrap()).collect())
        };
        self.read("val.csv").lines().skip(1).map(row).collect()
    }

    pub fn write_lines(&self, name: &str, lines: impl IntoIterator<Item = Value>) {
        self.write(name, lines.into_iter().map(|line| format!("{line}\n")).collect::<String>());
    }

    pub fn edit_split(&self, split: &str, edit: impl FnOnce(&mut Vec<Value>)) {
        let name = format!("data/{split}.jsonl");
        let mut records =
            self.read(&name).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        edit(&mut records);
        self.write_lines(&name, records);
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_str(&self.read(name)).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    pub fn weights(&self, name: &str) -> Weights {
        let bytes = std::fs::read(self.path(name)).unwrap();
        let tensor = |(name, view): (String, TensorView)| {
            let values = view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            (name, (view.shape().to_vec(), values.collect()))
        };
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(tensor).collect()
    }

    /// The largest difference between two runs' best weights.
    pub fn weight_gap(&self, run: &str, other: &str) -> f32 {
        let [ours, theirs] =
            [run, other].map(|run| self.weights(&format!("{run}/best.safetensors")));
        let pairs = ours.iter().flat_map(|(name, tensor)| tensor.1.iter().zip(&theirs[name].1));
        pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    }

    pub fn edit_weights(&self, name: &str, edit: impl FnOnce(&mut Weights)) {
        let mut weights = self.weights(name);
        // These are integers, and nothing reads them.
        weights.retain(|name, _| !name.ends_with("num_batches_tracked"));
        edit(&mut weights);
        let views = weights.iter().map(|(name, (shape, values))| {
            (
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    /// The training split as batches for a scenes preset.
    pub fn examples(&self) -> Examples {
        let (data, settings) = (self.path("data"), Settings::preset(PRESETS[0]).unwrap());
        let (features, device) = (self.path("features"), Default::default());
        let stores = vcr_train::prepare::<burn_flex::Flex>(
            &data,
            &features,
            &settings,
            Part::WHOLE,
            &device,
        );
        let store = &stores.unwrap()[0];
        let regions = FeatureStore::open(store, &Manifest::read(store).unwrap()).unwrap();
        let split = Split::read(&data, "train").unwrap();
        let text = TextEncoding::new(Vocabulary::learn(&split), Units::Pieces, 64);
        Examples::new(split, Arc::new(text), regions)
    }
}

/// Every visible file under a folder.
pub fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (name, path) = (PathBuf::from(entry.file_name()), entry.path());
        if path.is_dir() {
            found.extend(files(&path).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else if name != Path::new(".lock") {
            found.extend(std::fs::read(path).map(|bytes| (name, bytes)));
        }
    }
    found
}

pub fn ended_with(status: i32, command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{log}");
    output
}

pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_slice(&ended_with(0, command).stdout).unwrap()
}

/// A backend's generator belongs to the whole process, so tests that draw from it take turns.
pub fn seeded<B: Backend>(device: &B::Device) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    B::seed(device, 0);
    turn
}

/// Every number in a JSON value, in order.
pub fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(values) => values.iter().flat_map(numbers).collect(),
        number => vec![number.as_f64().unwrap()],
    }
}

pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    let gaps = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
    let gap = gaps.max_by(f64::total_cmp).unwrap_or_default();
    println!("off by {gap:.1e}, where {tolerance:.0e} is allowed");
    assert!(gap <= tolerance, "off by {gap:.1e}: {found:?} is not {expected:?}");
}
