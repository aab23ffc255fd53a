//! Inputs as the commands make them, and comparisons with what a script has written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;
use burn_store::{ModuleSnapshot, SafetensorsStore};
use vcr_data::batch::{Objects, Padding, TaskInput, TextEncoding, Units, region_entry};
use vcr_data::{AnnotatedImage, Record, Task, Vocabulary};
use vcr_models::ModelConfig;
use vcr_models::encoders::SharedEncoder;
use vcr_models::vlm::{IMAGE_TOKENS, PIXELS, Vlm, VlmConfig};

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/encoders")
}

pub fn read_json<T: serde::de::DeserializeOwned>(file: &Path) -> T {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

pub fn tensors(file: &Path) -> BTreeMap<String, Vec<f32>> {
    let bytes = std::fs::read(file).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    let values =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
    tensors.into_iter().map(|(name, view)| (name, values(view.data()))).collect()
}

pub fn tower<B: Backend>(model: &Path, config: &VlmConfig) -> SharedEncoder {
    ModelConfig::Vlm(config.clone()).load_tower::<B>(model, &Default::default()).unwrap()
}

/// One question about each picture, without the pictures. The sizes are rounded, so that there is filler.
pub fn asked<B: Backend>(record: &Record, task: Task, pictures: &[AnnotatedImage]) -> TaskInput<B> {
    let text = TextEncoding::new(Vocabulary::default(), Units::Spans, 512).with_text(true);
    let regions = pictures[0].regions.len();
    let entries = Vec::from_iter(pictures.iter().map(|own| region_entry(own, &vec![0.0; regions])));
    let entries = Vec::from_iter(entries.iter().map(Vec::as_slice));
    let objects = Objects::new(&entries, 1, Padding::Buckets, DType::F32, &Default::default());
    let candidates =
        Vec::from_iter(record.phrasings(task).iter().map(|own| text.encode(own, regions)));
    TaskInput::new(objects, vec![candidates; pictures.len()].concat(), Padding::Buckets)
}

/// What a model with these settings gets of some pictures, before a store would round it.
pub struct Seen {
    name: &'static str,
    pub rows: Vec<Vec<f32>>,
    pub grids: Vec<[usize; 2]>,
    pub width: usize,
}

impl Seen {
    pub fn new<B: Backend>(model: &Path, config: &VlmConfig, pictures: &[AnnotatedImage]) -> Self {
        let tower = tower::<B>(model, config);
        Self {
            name: if config.tower_rank > 0 { PIXELS } else { IMAGE_TOKENS },
            rows: tower.encode(pictures),
            grids: pictures.iter().map(|own| tower.tiling().unwrap().grid(own)).collect(),
            width: tower.dims()[1],
        }
    }

    pub fn added_to<B: Backend>(&self, mut input: TaskInput<B>) -> TaskInput<B> {
        let (mut rows, longest) =
            (self.rows.clone(), self.rows.iter().map(Vec::len).max().unwrap());
        rows.iter_mut().for_each(|own| own.resize(longest, 0.0));
        let rows = TensorData::new(rows.concat(), [rows.len(), longest / self.width, self.width]);
        input.image_inputs.insert(self.name.into(), Tensor::from_data(rows, &Default::default()));
        input.image_grids.insert(self.name.into(), self.grids.clone());
        input
    }
}

/// With the weights in `folder`. Exported, they must be what PEFT has saved there.
pub fn with_trained<B: Backend>(mut model: Vlm<B>, folder: &Path) -> Vlm<B> {
    model.load_from(&mut SafetensorsStore::from_file(folder.join("adapters.safetensors"))).unwrap();
    let exported =
        model.to_peft().1.into_iter().map(|(name, data)| (name, data.into_vec().unwrap()));
    assert!(
        BTreeMap::from_iter(exported) == tensors(&folder.join("peft/adapter_model.safetensors"))
    );
    model
}

/// Against those in `folder`, as a share of each tensor's largest.
pub fn assert_gradients<B: AutodiffBackend>(
    model: &Vlm<B>,
    loss: Tensor<B, 1>,
    folder: &Path,
    tolerance: f32,
) {
    let found = gradients(model, loss);
    let (expected, names) =
        (tensors(&folder.join("gradients.safetensors")), model.collect(None, None, true));
    assert_eq!(names.len(), expected.len());
    let gaps = ["adapters", "tower.adapters", "tower.connectors"].map(|part| {
        let gaps = names.iter().filter(|own| own.full_path().starts_with(part)).map(|tensor| {
            let expected = &expected[&tensor.full_path()];
            gap(&found[&tensor.tensor_id.unwrap()], expected) / largest(expected)
        });
        gaps.max_by(f32::total_cmp).inspect(|gap| println!("gradients of {part}: off by {gap:.1e}"))
    });
    assert!(gaps.into_iter().flatten().all(|gap| gap < tolerance));
}

pub fn gradients<B: AutodiffBackend>(
    model: &Vlm<B>,
    loss: Tensor<B, 1>,
) -> BTreeMap<ParamId, Vec<f32>> {
    let mut found = Gradients::<B>(loss.backward(), BTreeMap::new());
    model.visit(&mut found);
    found.1
}

struct Gradients<B: AutodiffBackend>(B::Gradients, BTreeMap<ParamId, Vec<f32>>);

impl<B: AutodiffBackend> ModuleVisitor<B> for Gradients<B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        self.1.insert(param.id, values(param.grad(&self.0).unwrap()));
    }
}

pub fn values<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    tensor.into_data().into_vec().unwrap()
}

pub fn largest(values: &[f32]) -> f32 {
    values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()
}

pub fn gap(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    largest(&Vec::from_iter(found.iter().zip(expected).map(|(found, expected)| found - expected)))
}

pub fn assert_within(what: &str, gap: f32, tolerance: f32) {
    println!("{what}: off by {gap:.1e}");
    assert!(gap < tolerance, "{what}");
}
