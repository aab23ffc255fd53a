//! Joint training of both tasks.

mod adversary;
mod epochs;
mod initial;
mod learner;
mod ledger;
mod link;
mod memory;
mod objective;
mod optimizer;
mod parameters;
mod phases;
mod replicas;
mod saving;
mod state;
mod update;
#[cfg(feature = "gpu")]
mod update_gpu;

use std::path::PathBuf;

use align_losses::Similarity;
use anyhow::{Result, ensure};
use burn::module::{AutodiffModule, Module};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::Part;
use vcr_data::batch::InputShape;
use vcr_data::files::Fingerprint;
use vcr_models::Backbone;

use crate::backend::faults::{self, checked};
use crate::features::{CheckedSplit, Encoders, Features, text_encoding, vocabulary};
use crate::inference::Questions;
use crate::networks::Networks;
use crate::run::{Claim, Inputs, LATEST, check_claim};
use crate::{Run, Settings};
use epochs::Trainer;
use initial::Initial;
pub(crate) use learner::{Learner, Pace};
pub(crate) use objective::Objective;

/// A training run that is about to start. It prepares any missing features first.
pub struct Training<B: AutodiffBackend> {
    data: PathBuf,
    out: PathBuf,
    features: PathBuf,
    settings: Settings,
    resume: bool,
    similarity: Option<Box<dyn Similarity<B>>>,
    /// The first holds the networks and the optimiser.
    devices: Vec<B::Device>,
}

impl<B: AutodiffBackend> Training<B> {
    /// Trains on the `train` split of `data`, validates on `val`, and writes the run to `out`.
    pub fn new(
        data: impl Into<PathBuf>,
        out: impl Into<PathBuf>,
        settings: Settings,
        device: &B::Device,
    ) -> Self {
        Self {
            data: data.into(),
            out: out.into(),
            features: "features".into(),
            settings,
            resume: false,
            similarity: None,
            devices: vec![device.clone()],
        }
    }

    /// The folder of feature stores, in place of `features`.
    pub fn with_features(self, features: impl Into<PathBuf>) -> Self {
        Self { features: features.into(), ..self }
    }

    /// Continues the run in `out`, or starts it if there is none.
    pub fn with_resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Shares each update with further devices. The effective batch stays the same.
    pub fn with_replicas(mut self, devices: &[B::Device]) -> Self {
        self.devices.extend_from_slice(devices);
        self
    }

    /// Aligns with a similarity of your own, in place of `align.similarity`.
    pub fn with_similarity(self, similarity: impl Similarity<B> + 'static) -> Self {
        Self { similarity: Some(Box::new(similarity)), ..self }
    }

    /// Trains the backbone that the settings describe.
    pub fn run(self) -> Result<Run> {
        let initial = Initial::new(&self.settings, self.resume && self.out.join(LATEST).exists());
        let device = self.devices[0].clone();
        checked::<B, _>(&device, || self.train(false, |shape| initial.build::<B>(shape, &device)))
    }

    /// Trains a backbone of your own, which `build` makes, in place of `[model]`.
    pub fn run_with<M>(self, build: impl Fn(&InputShape) -> Result<M>) -> Result<Run>
    where
        M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
    {
        checked::<B, _>(&self.devices[0].clone(), || self.train(true, build))
    }

    fn train<M>(
        self,
        custom_backbone: bool,
        build: impl Fn(&InputShape) -> Result<M>,
    ) -> Result<Run>
    where
        M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
    {
        let Self { data, out, features, settings, resume, similarity, devices } = self;
        let device = &devices[0];
        settings.validate()?;
        for device in &devices {
            crate::backend::check_device::<B>(settings.train.precision, device)?;
        }
        let settings = settings.with_absolute_paths()?;
        check_claim(&out, &settings, resume)?;

        let read =
            |name| CheckedSplit::read_labelled(&data, name, &features, settings.train.skip_invalid);
        // A checkpoint that is only scored needs no training split.
        let (train, val) =
            ((settings.train.epochs > 0).then(|| read("train")).transpose()?, read("val")?);
        let first = train.as_ref().unwrap_or(&val);
        let text = text_encoding(&settings, vocabulary(&settings, &first.split)?);
        let encoders = Encoders::<B::InnerBackend>::load(&settings, device)?;
        let stores = Features::new(&features, &encoders, &settings);
        let shape = stores.shape(first, &text)?;
        ensure!(
            stores.shape(&val, &text)? == shape,
            "the imported features of train and val differ in width; import both from the same source"
        );
        let inputs = Inputs {
            data: std::path::absolute(&data)?,
            features: std::path::absolute(&features)?,
            train_fingerprint: stores.fingerprint(first)?,
            val_fingerprint: stores.fingerprint(&val)?,
            encoders: encoders.ids.clone(),
            shape,
            custom_backbone,
            custom_similarity: similarity.is_some(),
        };

        // The networks come before the features, so that a wrong size is reported at once.
        B::seed(device, derived_seed(settings.train.seed, "weights", 0));
        let networks = Networks::build(settings.train.share_networks, || build(&shape))?;
        describe(networks.0.num_params());
        let objective = Objective::new(&settings.align, similarity);
        let learner = Learner::new(networks, objective, &settings, &devices)?;

        stores.fill(&train.iter().chain([&val]).collect::<Vec<_>>(), Part::WHOLE)?;
        let questions = |split| {
            anyhow::Ok(Questions::new::<B>(stores.examples(split, text.clone())?, &settings))
        };
        let (train, val) = (train.map(questions).transpose()?, questions(val)?);
        drop(encoders);
        checked::<B, _>(device, || Ok(()))?;
        faults::release::<B>(device);

        let claim = Claim::take(&out, settings, inputs, text.vocabulary(), resume)?;
        let trainer = Trainer::new(&claim.run, learner);
        match train {
            Some(train) => trainer.fit(&train, &val)?,
            None => trainer.keep_untrained(&val)?,
        }
        Ok(claim.run)
    }
}

/// A separate stream of randomness for each use, so that resuming needs no generator's state.
fn derived_seed(seed: u64, purpose: &str, index: usize) -> u64 {
    Fingerprint::default().add_number(seed).add(purpose).add_number(index as u64).number()
}

fn describe(parameters: usize) {
    const FULL_SIZE: usize = 5_000_000;
    eprintln!("model: {:.2} M parameters", parameters as f64 / 1e6);
    if parameters > FULL_SIZE && !crate::backend::HAS_GPU {
        eprintln!(
            "note: this build computes on the CPU only, which is slow for a model of this size. \
             For a GPU, build with `--features cuda` (NVIDIA) or `--features wgpu` (any)."
        );
    }
}
