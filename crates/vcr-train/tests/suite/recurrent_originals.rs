//! What the original R2C and TAB-VCR computed, from the files that their loaders and our importers
//! both read. `tests/originals/README.md` says how.

use std::path::Path;
use std::sync::Arc;

use burn::module::{AutodiffModule, ModuleVisitor, Param, ParamId};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_flex::Flex;
use burn_store::{ModuleSnapshot, SafetensorsStore};
use serde_json::Value;
use vcr_data::batch::{Examples, TextEncoding, Units};
use vcr_data::store::{FeatureStore, Manifest};
use vcr_data::{Split, Vocabulary};
use vcr_models::{Backbone, Model, Prediction};
use vcr_train::Settings;
use vcr_train::backend::Cpu;

use crate::support::{Sandbox, assert_close, numbers, seeded};

const QUESTIONS: [usize; 3] = [0, 1, 2];
const R2C: &str = "width = 8, class_width = 4, head_width = 12";
const TAB_VCR: &str = "width = 8, head_width = 8";
const NEW_TAGS: &str = "--new-tags recurrent/new-tags.h5 --matches recurrent/matches";

struct Original {
    name: &'static str,
    sandbox: Sandbox,
    examples: Examples,
    model: Model<Cpu>,
}

impl Original {
    fn new(name: &'static str, sizes: &str, new_tags: &str) -> Self {
        let sandbox = Sandbox::empty();
        sandbox.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/originals"), ".");
        let import = |source: &str| {
            let stores = sandbox.json(&format!("import {source} --data data --split val"));
            let open = |store: &Value| {
                let store = sandbox.path(store.as_str().unwrap());
                FeatureStore::open(&store, &Manifest::read(&store).unwrap()).unwrap()
            };
            stores["stores"].as_array().unwrap().iter().map(open).collect::<Vec<_>>()
        };
        let mut regions =
            import(&format!("tab-vcr --attributes recurrent/attributes.h5 {new_tags}"));
        let mut words =
            import("r2c --answers recurrent/answers.h5 --rationales recurrent/rationales.h5");
        let split = Split::read(&sandbox.path("data"), "val").unwrap();
        let text = Arc::new(TextEncoding::new(Vocabulary::learn(&split), Units::Words, 64));
        let examples = Examples::new(split, text, regions.remove(0))
            .with_word_features(words.remove(0))
            .with_detections(100);
        let examples = regions.into_iter().fold(examples, Examples::with_new_tags);

        let model = format!("model = {{ {sizes}, dropout = 0, object_dropout = 0 }}");
        sandbox.write("tiny.toml", format!("preset = \"paper-{name}\"\n{model}"));
        let config = Settings::read(&sandbox.path("tiny.toml")).unwrap().model;
        let _turn = seeded::<Cpu>(&Default::default());
        let mut model = config.init("".as_ref(), &examples.shape(), &Default::default()).unwrap();
        let mut weights = SafetensorsStore::from_file(sandbox.path(&file(name, ".safetensors")))
            .skip_enum_variants(true);
        assert!(model.load_from(&mut weights).unwrap().unused.is_empty());
        Self { name, sandbox, examples, model }
    }

    fn expected(&self) -> Value {
        serde_json::from_str(&self.sandbox.read(&file(self.name, ".json"))).unwrap()
    }

    /// Q→A, and QA→R.
    fn evaluate(&self) -> [Prediction<Flex>; 2] {
        let batch = self.examples.batch::<Flex>(&QUESTIONS, &Default::default()).unwrap();
        [batch.answers, batch.rationales].map(|input| self.model.valid().forward(&input))
    }

    fn logits(&self) -> Vec<f64> {
        self.evaluate().into_iter().flat_map(|prediction| host(prediction.scores)).collect()
    }

    /// A training pass over both tasks gives the original's gradient.
    fn assert_same_gradient(&self) {
        let batch = self.examples.batch::<Cpu>(&QUESTIONS, &Default::default()).unwrap();
        let loss = CrossEntropyLossConfig::new().init(&Default::default());
        let loss = loss.forward(self.model.forward(&batch.answers).scores, batch.answer_labels)
            + loss.forward(self.model.forward(&batch.rationales).scores, batch.rationale_labels);
        let mut found =
            Gradients(GradientsParams::from_grads(loss.backward(), &self.model), Vec::new());
        self.model.visit(&mut found);

        let mut expected = self.sandbox.weights(&file(self.name, "-gradient.safetensors"));
        let tensors = self.model.collect(None, None, true);
        for (id, gradient) in found.1 {
            let tensor = tensors.iter().find(|tensor| tensor.tensor_id == Some(id)).unwrap();
            let (_, values) = expected.remove(&tensor.full_path()).unwrap();
            assert_close(&gradient, &values.into_iter().map(f64::from).collect::<Vec<_>>(), 1e-4);
        }
        assert!(expected.is_empty(), "no gradient for {:?}", expected.keys());
    }
}

struct Gradients(GradientsParams, Vec<(ParamId, Vec<f64>)>);

impl ModuleVisitor<Cpu> for Gradients {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<Cpu, D>>) {
        self.1.extend(self.0.get::<Flex, D>(param.id).map(|values| (param.id, host(values))));
    }
}

fn file(model: &str, ending: &str) -> String {
    format!("recurrent/{model}{ending}")
}

fn host<const D: usize>(tensor: Tensor<Flex, D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

#[test]
fn r2c_gives_its_logits_attention_and_gradient() {
    let original = Original::new("r2c", R2C, "");
    let expected = original.expected();
    assert_close(&original.logits(), &numbers(&expected["logits"]), 1e-4);
    let maps = original.evaluate().map(|prediction| host(prediction.maps.unwrap()));
    assert_close(&maps.concat(), &numbers(&expected["maps"]), 1e-4);
    original.assert_same_gradient();
}

#[test]
fn tab_vcr_gives_its_logits_gradient_and_batch_statistics() {
    let original = Original::new("tab-vcr", TAB_VCR, NEW_TAGS);
    let expected = original.expected();
    assert_close(&original.logits(), &numbers(&expected["logits"]), 1e-4);
    original.assert_same_gradient();
    assert_close(&original.logits(), &numbers(&expected["logits_after_training_pass"]), 1e-4);
}

#[test]
fn tab_vcrs_logits_depend_on_the_new_tags() {
    let original = Original::new("tab-vcr", TAB_VCR, "");
    let (found, expected) = (original.logits(), numbers(&original.expected()["logits"]));
    assert!(found.iter().zip(expected).any(|(found, expected)| (found - expected).abs() > 1e-2));
}
