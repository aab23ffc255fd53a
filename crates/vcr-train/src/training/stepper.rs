//! Training and evaluation one step at a time, for `cargo xtask`. Not a stable API.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::CHOICES;
use vcr_data::batch::Examples;
use vcr_models::{Model, Prediction, masked_softmax};

use super::memory::fit_micro_batches;
use super::objective::Objective;
pub use super::optimizer::checks::check as check_optimizer;
use super::update::Trainer;
use crate::Settings;
pub use crate::backend::card::trains_in;
use crate::evaluation::inference::Inference;
use crate::inputs::{DataLoader, prefetch};
use crate::run::{Checkpoint, Hyperparameters, Networks};
use crate::settings::Align;

pub struct Stepper<B: AutodiffBackend> {
    trainer: Trainer<B, Model<B>>,
    loader: DataLoader,
    step: Hyperparameters,
}

impl<B: AutodiffBackend> Stepper<B> {
    /// Starts from random weights, around any frozen ones in the folder `text.model`.
    pub fn new(examples: Examples, settings: &Settings, device: &B::Device) -> Result<Self> {
        Self::on(examples, settings, std::slice::from_ref(device))
    }

    /// The same, with a replica on each of `devices`.
    pub fn on(examples: Examples, settings: &Settings, devices: &[B::Device]) -> Result<Self> {
        let device = &devices[0];
        crate::backend::check_device::<B>(settings.train.precision, device)?;
        let frozen = Path::new(&settings.text.model);
        let build = || Ok(settings.model.init(frozen, &examples.shape(), device)?);
        let networks = Networks::build(settings, &settings.model.needs(), false, build)?;
        let objective = Objective::new(settings, None);
        let (learning_rate, lambda) = (settings.optimizer.learning_rate, settings.align.lambda);
        let mut trainer = Trainer::new(networks, objective, settings, devices)?;
        let loader = DataLoader::new::<B>(examples, settings);
        fit_micro_batches(&mut trainer, &loader, settings)?;
        Ok(Self {
            trainer,
            loader,
            step: Hyperparameters { learning_rate, lambda, dropout_seed: 0 },
        })
    }

    /// How training would split one update's questions.
    pub fn micro_batches(&self, questions: &[usize]) -> Vec<Vec<usize>> {
        self.loader.planner.micro_batches(questions, 1)
    }

    /// Takes a step for each list of micro-batches, and returns the last one's loss.
    pub fn train(&mut self, updates: &[Vec<Vec<usize>>]) -> Result<f64> {
        let Self { trainer, loader, step } = self;
        let load = |groups: &Vec<_>| loader.host_batches(groups);
        prefetch::<B, _, _, _>(updates, load, |updates| {
            let mut last = None;
            for batches in updates {
                last = Some(trainer.update(batches?, *step)?);
            }
            Ok(last.context("no update")?.terms.loss)
        })
    }

    /// Takes one step, and returns its loss, and its gradient by the parameters' names.
    pub fn train_with_gradient(
        &mut self,
        passes: &[Vec<usize>],
    ) -> Result<(f64, BTreeMap<String, Vec<f32>>)> {
        let batches = self.loader.host_batches(passes)?;
        let (gradients, outcome) = self.trainer.finite_gradients(batches, self.step)?;
        let gradients = gradients.context("the gradient is not finite")?;
        let (names, scale) =
            (self.trainer.networks.names(), outcome.loss_scale.unwrap_or(1.0) as f32);
        let mut named = BTreeMap::new();
        for (id, values) in &gradients.0 {
            let values = values.clone().try_into_data()?;
            named.insert(names[id].clone(), values.iter::<f32>().map(|own| own / scale).collect());
        }
        self.trainer.apply(gradients, outcome, self.step)?;
        Ok((outcome.terms.loss, named))
    }

    /// What alignment adds to these passes, forward and backward. Timing whole steps with and
    /// without it would drown that in noise, so this times the objective on random predictions.
    pub fn alignment_seconds(&self, passes: &[Vec<usize>], settings: &Settings) -> Result<f64> {
        let device = self.trainer.device();
        let mut unaligned = settings.clone();
        unaligned.align.similarity = Align::None;
        let objectives = [settings, &unaligned].map(|settings| Objective::new(settings, None));
        let mut seconds = [0.0; 2];
        for pass in passes {
            let batch = self.loader.host_batch(pass)?.into_backend::<B>(device);
            let mask = &batch.answers.objects.mask;
            let [questions, objects] = mask.dims();
            let predict = |()| {
                let scores = Tensor::zeros([questions, CHOICES], device).require_grad();
                let shape = [questions, CHOICES, 1, objects];
                let logits = Tensor::random(shape, Distribution::Default, device).require_grad();
                let mask = mask.clone().reshape([questions, 1, 1, objects]);
                Prediction::new(scores).with_maps(masked_softmax(logits, mask))
            };
            for (objective, seconds) in objectives.iter().zip(&mut seconds) {
                let predictions = [(); 2].map(predict).into();
                B::sync(device)?;
                let started = Instant::now();
                objective.forward(predictions, &batch, self.step.lambda)?.total.backward();
                B::sync(device)?;
                *seconds += started.elapsed().as_secs_f64();
            }
        }
        Ok(seconds[0] - seconds[1])
    }

    /// How evaluation would split all questions.
    pub fn inference_batches(&self) -> Vec<Vec<usize>> {
        self.loader.planner.inference_batches()
    }

    pub fn evaluate(&self, batches: &[Vec<usize>]) -> Result<()> {
        let (networks, device) = (&self.trainer.networks.valid(), self.trainer.device());
        let inference = Inference::<B::InnerBackend, _> { networks, loader: &self.loader, device };
        inference.judge_batches("evaluating", batches, |input, _, _| Ok(input)).map(drop)
    }

    /// Writes a reason for the first answer of every question.
    pub fn write(&self, most_tokens: usize) -> Result<Vec<String>> {
        let (networks, device) = (&self.trainer.networks.valid(), self.trainer.device());
        let inference = Inference::<B::InnerBackend, _> { networks, loader: &self.loader, device };
        inference.write(&vec![0; self.loader.planner.questions.len()], most_tokens)
    }

    pub fn read_weights(&mut self, path: &Path) -> Result<()> {
        Checkpoint::read(path, |checkpoint| self.trainer.networks.load(checkpoint.tensors))
    }

    pub fn write_weights(&self, path: &Path) -> Result<()> {
        Checkpoint { tensors: self.trainer.networks.weights()?, state: Default::default() }
            .write(path)
    }
}
