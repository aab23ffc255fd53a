//! Joint training of both tasks. This file checks and prepares a run, `epochs` is its loop, and
//! `update` is one step of that loop.

mod adversary;
mod attention;
mod data;
mod diagnosis;
mod epochs;
mod memory;
mod objective;
mod optimizer;
mod parameters;
mod replicas;
mod start;
#[doc(hidden)]
pub mod stepper;
mod update;

use std::path::{Path, PathBuf};

use align_losses::Similarity;
use anyhow::{Context, Result, ensure};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::batch::{InputShape, Units};
use vcr_data::files::Fingerprint;
use vcr_data::scenes::Scenes;
use vcr_data::{Part, Vocabulary};
use vcr_models::{Backbone, Needs};

use crate::backend::faults::{self, checked};
use crate::inputs::{
    Artifacts, DataLoader, Dataset, Encoders, Features, data_digest, text_encoding,
};
use crate::run::{Inputs, Networks, RunLock, State, settings_to_resume};
use crate::{Run, Settings};
use data::TrainingData;
use epochs::Epochs;
use objective::Objective;
pub(crate) use start::Start;
use update::Trainer;

/// A training run that is about to start. It prepares any missing features first.
pub struct Training<B: AutodiffBackend> {
    data: Dataset,
    out: PathBuf,
    features: PathBuf,
    settings: Settings,
    resume: bool,
    similarity: Option<Box<dyn Similarity<B>>>,
    /// The first holds the networks and the optimiser.
    devices: Vec<B::Device>,
    /// Of other runs, whose revisions of hub models a new run takes too.
    pub(crate) pinned: Artifacts,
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
            data: Dataset { name: data.into(), columns: Vec::new() },
            out: out.into(),
            features: "features".into(),
            settings,
            resume: false,
            similarity: None,
            devices: vec![device.clone()],
            pinned: Artifacts::default(),
        }
    }

    /// The folder of feature stores, in place of `features`.
    pub fn with_features(self, features: impl Into<PathBuf>) -> Self {
        Self { features: features.into(), ..self }
    }

    /// Our keys, each with the column of a published dataset that holds it.
    pub fn with_columns(mut self, columns: &[(String, String)]) -> Self {
        self.data.columns = columns.into();
        self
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
        let (needs, device) = (self.settings.model.needs(), self.devices[0].clone());
        let build = |shape: &InputShape, start: &Start| start.build::<B>(shape, &device);
        checked::<B, _>(&device, || self.train(false, &needs, build))
    }

    /// Trains a backbone of your own, which `build` makes, in place of `[model]`.
    pub fn run_with<M>(self, build: impl Fn(&InputShape) -> Result<M>) -> Result<Run>
    where
        M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
    {
        let needs = self.settings.undeclared_needs();
        self.run_declared(needs, |shape, _| build(shape))
    }

    /// The same for a backbone that says what it needs, such as an input of its own. `build` also
    /// gets the folder of its [frozen weights](Needs::with_frozen), if it has any.
    pub fn run_declared<M>(
        self,
        needs: Needs,
        build: impl Fn(&InputShape, &Path) -> Result<M>,
    ) -> Result<Run>
    where
        M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
    {
        let build =
            |shape: &InputShape, start: &Start| build(shape, start.artifacts.frozen_folder());
        checked::<B, _>(&self.devices[0].clone(), || self.train(true, &needs, build))
    }

    fn train<M>(
        self,
        custom_backbone: bool,
        needs: &Needs,
        build: impl Fn(&InputShape, &Start) -> Result<M>,
    ) -> Result<Run>
    where
        M: Backbone<B> + AutodiffModule<B, InnerModule: Backbone<B::InnerBackend>>,
    {
        let Self { data, out, features, settings, resume, similarity, devices, pinned } = self;
        let device = &devices[0];
        let cannot_resume = || format!("cannot resume {}", out.display());

        // Check the settings, the folder and the data.
        settings.validate_for(needs)?;
        for device in &devices {
            crate::backend::check_device::<B>(settings.train.precision, device)?;
        }
        let settings = settings_to_resume(settings.with_absolute_paths()?, &out)?;
        note!("preset: {}", settings.preset);
        let (lock, earlier) = RunLock::existing(&out, &settings, resume)?;
        if let Some(earlier) = &earlier {
            earlier.state()?.check_is_within(&settings).with_context(cannot_resume)?;
        }
        let data = data.folder_with(Some(settings.splits()[0]))?;
        let TrainingData { first, val, boxes, answers_only } = TrainingData::read::<B::InnerBackend>(
            &data,
            &features,
            &settings,
            needs,
            earlier.as_ref(),
            device,
        )?;

        // Find the other inputs, and compare all of them with the run's record.
        let start = match &earlier {
            Some(earlier) => Start::resumed(earlier, &settings, needs)?,
            None => Start::new(&settings, needs, custom_backbone, &pinned)?,
        };
        let vocabulary = match &start.tokenizer {
            Some(file) => Vocabulary::read(file)?,
            None if needs.units == Units::Spans => Vocabulary::default(),
            None => Vocabulary::learn(&first.split),
        };
        let text = text_encoding(&settings, needs, vocabulary);
        let encoders =
            Encoders::<B::InnerBackend>::load(&start.artifacts, &settings, needs, device)?;
        let stores = Features::new(&features, &encoders, &settings);
        let shape = stores.shape(&first, &text)?;
        ensure!(
            stores.shape(val.as_ref().unwrap_or(&first), &text)? == shape,
            "the imported features of train and val differ in width; import both from the same source"
        );
        let digest = |split| data_digest(split, &features, &settings, needs);
        let (of_train, of_val) = (digest(&first)?, digest(val.as_ref().unwrap_or(&first))?);
        let inputs = Inputs {
            data: std::path::absolute(&data)?,
            published: Dataset::behind(&data),
            features: std::path::absolute(&features)?,
            made_rationales: first.split.made_rationales().map(|made| made.fingerprint),
            train_fingerprint: of_train.fingerprint,
            val_fingerprint: of_val.fingerprint,
            details: of_train.details.zip(of_val.details).map(Into::into),
            boxes: Some(boxes),
            has_tags: first.split.has_tags(),
            is_generated: Scenes::has_made(&first.split.records()[0]),
            artifacts: start.artifacts.clone(),
            shape,
            custom_backbone,
            custom_similarity: similarity.is_some(),
            answers_only,
        };
        inputs.to_json()?;
        if let Some(earlier) = &earlier {
            earlier.inputs.check_same(&inputs).with_context(cannot_resume)?;
        }

        // Build the networks and load any checkpoint, which can still fail at once.
        B::seed(device, derived_seed(settings.train.seed, "weights", 0));
        let mut networks =
            Networks::build(&settings, needs, answers_only, || build(&shape, &start))?;
        memory::check_model_size(&networks, &settings)?;
        start.load_run(&mut networks)?;
        let objective = Objective::new(&settings, similarity);
        let mut trainer = Trainer::new(networks, objective, &settings, &devices)?;
        let state = match &earlier {
            Some(earlier) => {
                checked::<B, _>(device, || epochs::restore(&mut trainer, earlier, &settings))?
            }
            None => State::default(),
        };

        // Only now compute the features, and then write the run.
        stores.fill(&Vec::from_iter([&first].into_iter().chain(&val)), Part::WHOLE)?;
        let loader = |split| {
            let examples = stores.examples(split, text.clone())?.with_answers_only(answers_only);
            anyhow::Ok(DataLoader {
                has_fixed_passes: needs.has_batch_norm,
                ..DataLoader::new::<B>(examples, &settings)
            })
        };
        let (train, val) = match val {
            Some(val) => (Some(loader(first)?), loader(val)?),
            None if settings.train.holdout == 0.0 => (None, loader(first)?),
            None => {
                let [train, held_out] = loader(first)?.hold_out(settings.train.holdout)?;
                ((settings.train.epochs > 0).then_some(train), held_out)
            }
        };
        drop(encoders);
        checked::<B, _>(device, || Ok(()))?;
        faults::release::<B>(device);

        let lock = lock.map_or_else(|| RunLock::new(&out), Ok)?;
        let run = Run::create(&lock, settings.clone(), inputs, text.vocabulary())?;
        let epochs = Epochs::new(&run, trainer, state)?;
        match train {
            Some(train) => epochs.train(&train, &val)?,
            None => epochs.keep_untrained(&val)?,
        }
        Ok(run)
    }
}

/// Frees what a failed run has left on `device`, and forgets its fault. Fails if the device has.
pub(crate) fn recover<B: AutodiffBackend>(device: &B::Device) -> Result<()> {
    checked::<B, _>(device, || {
        replicas::Replicas::<B>::new(std::slice::from_ref(device), false)?.recover()
    })
}

/// A separate stream of randomness for each use, so that resuming needs no generator's state.
fn derived_seed(seed: u64, purpose: &str, index: usize) -> u64 {
    Fingerprint::default().add_number(seed).add(purpose).add_number(index as u64).number()
}
