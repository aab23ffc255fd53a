//! A backbone from outside the crates, with inputs and frozen weights of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::module::Param;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_flex::Flex;
use vcr_data::AnnotatedImage;
use vcr_data::batch::{InputShape, TaskInput};
use vcr_models::encoders::{ImageEncoder, RegionEncoder};
use vcr_models::{Backbone, Needs, Prediction};
use vcr_train::backend::Cpu;
use vcr_train::{Question, Run, Scores, Settings, Training};

use crate::support::{Sandbox, files, seeded};

/// The mean colour of each half of an image, times the number in a file.
struct Halves(PathBuf);

impl ImageEncoder for Halves {
    fn dims(&self) -> [usize; 2] {
        [2, 3]
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let gain: f32 = std::fs::read_to_string(&self.0).unwrap().parse().unwrap();
        let means = |half: &[u8]| {
            let sum =
                |channel| half.iter().skip(channel).step_by(3).map(|&v| f32::from(v)).sum::<f32>();
            [0, 1, 2].map(|channel| gain * sum(channel) / (85 * half.len()) as f32)
        };
        let halves = |image: &AnnotatedImage| {
            image.pixels.chunks(image.pixels.len() / 2).flat_map(means).collect()
        };
        images.iter().map(halves).collect()
    }

    fn files(&self) -> Vec<PathBuf> {
        vec![self.0.clone()]
    }
}

/// Each region's width.
struct Widths;

impl RegionEncoder for Widths {
    fn width(&self) -> usize {
        1
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let widths = |image: &AnnotatedImage| {
            image.regions.iter().map(|at| (at[2] - at[0]) / 100.0).collect()
        };
        images.iter().map(widths).collect()
    }
}

/// Its token is the number of bytes in a response.
#[derive(Module, Debug)]
struct Own<B: Backend> {
    tower: Linear<B>,
    regions: Linear<B>,
    tokens: Embedding<B>,
}

impl<B: Backend> Own<B> {
    fn new(shape: &InputShape, frozen: &Path, device: &B::Device) -> Result<Self> {
        let weights: [[f32; 2]; 6] =
            serde_json::from_slice(&std::fs::read(frozen.join("tower.json"))?)?;
        Ok(Self {
            tower: Linear { weight: Param::from_data(weights, device), bias: None },
            regions: LinearConfig::new(shape.object_width, 2).init(device),
            tokens: EmbeddingConfig::new(64, 2).init(device),
        })
    }
}

impl<B: Backend> Backbone<B> for Own<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let lengths =
            input.candidates.iter().map(|c| c.text.as_ref().unwrap().response.len() as i32);
        let tokens =
            Tensor::from_data(TensorData::new(lengths.collect(), input.dims()), &input.device());
        let image = self.tower.forward(input.image_inputs["halves"].clone().flatten::<2>(1, 2));
        let regions = self.regions.forward(input.objects.features.clone().sum_dim(1));
        let scores = self.tokens.forward(tokens) * (image.unsqueeze_dim(1) + regions);
        Prediction::new(scores.sum_dim(2).squeeze_dim(2))
    }
}

struct Lab(Sandbox);

impl Lab {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        std::fs::create_dir(sandbox.path("base")).unwrap();
        sandbox.write("base/tower.json", "[[1,0],[0,1],[1,1],[0,2],[2,0],[1,-1]]");
        sandbox.write("gain", "1");
        Self(sandbox)
    }

    fn needs(&self) -> Needs {
        let mut needs = Needs::default()
            .with_region_encoder("widths", Widths)
            .with_image_input("halves", Halves(self.0.path("gain")))
            .with_frozen(self.0.path("base").to_str().unwrap(), &["tower.json"], &["tower"]);
        (needs.reads_text, needs.has_maps) = (true, false);
        needs
    }

    fn train(&self, run: &str, epochs: &str, similarity: &str) -> Result<Run> {
        let settings = Settings::preset("scenes-vanilla")?
            .with("train.epochs", epochs)?
            .with("train.batch", "8")?
            .with("align.similarity", similarity)?;
        let device = Default::default();
        Training::<Cpu>::new(self.0.path("data"), self.0.path(run), settings, &device)
            .with_features(self.0.path("features"))
            .with_resume(true)
            .run_declared(self.needs(), |shape, frozen| Own::<Cpu>::new(shape, frozen, &device))
    }

    fn evaluate(&self, run: &Run) -> Result<Scores> {
        let build = |shape: &_, frozen: &_| Own::<Flex>::new(shape, frozen, &Default::default());
        run.load_declared(&Default::default(), self.needs(), build)?.evaluate(&run.source("val"))
    }
}

#[test]
fn it_trains_resumes_and_is_evaluated() {
    let (lab, device) = (Lab::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    let error = lab.train("run", "1", "dot").unwrap_err().to_string();
    assert!(error.contains("align.similarity") && error.contains("no attention"), "{error}");

    lab.train("whole", "2", "none").unwrap();
    lab.train("run", "1", "none").unwrap();
    let first = lab.0.weights("run/latest.safetensors");
    let run = lab.train("run", "2", "none").unwrap();
    let last = lab.0.weights("run/latest.safetensors");
    assert!(last == lab.0.weights("whole/latest.safetensors") && last != first);
    assert!(last.keys().all(|name| !name.contains("tower")), "{:?}", last.keys());
    // The tower is loaded anew, so the scores agree only if training has left it alone.
    assert_eq!(lab.evaluate(&run).unwrap(), run.validation_scores().unwrap());

    let build = |shape: &_, frozen: &_| Own::<Flex>::new(shape, frozen, &device);
    let trained = run.load_declared(&device, lab.needs(), build).unwrap();
    let record = vcr_data::Split::read(&lab.0.path("data"), "val").unwrap().records()[0].clone();
    // The backbone reads VCR's tokens with spaces between them.
    let answers: Vec<_> =
        record.answer_choices.iter().map(|own| own.to_string().replace('.', " .")).collect();
    let file = |name: &str| lab.0.path(&format!("data/vcr1images/{name}"));
    let question = Question::new(file(&record.img_fn), "What?", &answers)
        .with_boxes(file(&record.metadata_fn));
    let (asked, predicted) =
        (trained.ask(&question).unwrap(), trained.predict(&run.source("val")).unwrap());
    crate::support::assert_close(&asked.answers.probabilities, &predicted[0].groups[0], 1e-5);
}

#[test]
fn a_change_of_its_encoder_or_its_frozen_weights_is_noticed() {
    let (lab, device) = (Lab::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    let run = lab.train("run", "1", "none").unwrap();
    let before = files(&lab.0.path("run"));
    for (file, cause) in [("gain", "another encoder"), ("base/tower.json", "frozen weights")] {
        let text = lab.0.read(file);
        lab.0.write(file, text.replace('1', "3"));
        for error in [lab.evaluate(&run).unwrap_err(), lab.train("run", "2", "none").unwrap_err()] {
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
        lab.0.write(file, text);
    }
    assert!(files(&lab.0.path("run")) == before);

    let random = |shape: &_, frozen: &_| {
        let tower = LinearConfig::new(6, 2).with_bias(false).init(&device);
        Ok(Own { tower, ..Own::<Flex>::new(shape, frozen, &device)? })
    };
    let error = run.load_declared(&device, lab.needs(), random).err().unwrap();
    assert!(error.to_string().contains("frozen weights"), "{error}");
}

#[test]
fn a_backbone_is_not_held_to_the_limits_of_its_presets_model() {
    let (sandbox, device) = (Sandbox::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    let uniter = Settings::preset("scenes-uniter").unwrap().model;
    let mut settings =
        Settings::preset("scenes-tab-vcr").unwrap().with("align.similarity", "dot").unwrap();
    (settings.train.epochs, settings.adversarial.steps) = (1, 1);
    assert!(settings.validate().is_err());
    Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings, &device)
        .with_features(sandbox.path("features"))
        .run_with(|shape| Ok(uniter.init::<Cpu>("".as_ref(), shape, &device)?))
        .unwrap();
    let run = Run::open(sandbox.path("run")).unwrap();
    let trained = run
        .load_with(&device, |shape| Ok(uniter.init::<Flex>("".as_ref(), shape, &device)?))
        .unwrap();
    assert_eq!(trained.evaluate(&run.source("val")).unwrap(), run.validation_scores().unwrap());
}
