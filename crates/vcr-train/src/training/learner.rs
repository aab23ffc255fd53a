//! One update: from batches on the host to new weights, without waiting for the device.

use anyhow::Result;
use burn::module::AutodiffModule;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::batch::Batch;
use vcr_models::{Backbone, Precision};

use super::derived_seed;
use super::objective::{Objective, Tally};
use super::optimizer::Optimizer;
use super::phases::Phase;
use super::replicas::{Replicas, Share};
use crate::Settings;
use crate::backend::Host;
use crate::networks::Networks;

pub struct Learner<B: AutodiffBackend, M> {
    pub networks: Networks<M>,
    pub optimizer: Optimizer<B>,
    objective: Objective<B>,
    replicas: Replicas<B>,
    precision: Precision,
}

/// What changes from step to step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub learning_rate: f64,
    pub lambda: f64,
    pub dropout_seed: u64,
}

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Learner<B, M> {
    /// The networks are on the first of `devices`.
    pub fn new(
        networks: Networks<M>,
        objective: Objective<B>,
        settings: &Settings,
        devices: &[B::Device],
    ) -> Result<Self> {
        Ok(Self {
            optimizer: Optimizer::new(&settings.optimizer, networks.names()),
            networks,
            objective,
            replicas: Replicas::new(devices)?,
            precision: settings.train.precision,
        })
    }

    pub fn device(&self) -> &B::Device {
        self.replicas.main()
    }

    pub fn replicas(&self) -> usize {
        self.replicas.count()
    }

    /// Updates the networks, unless the gradient is not finite. Returns the terms of a [`Tally`]
    /// and then the gradient's norm, still on the device.
    pub fn step(
        &mut self,
        micro_batches: Vec<Batch<Host>>,
        pace: Pace,
    ) -> Result<Tensor<B::InnerBackend, 1>> {
        let Share { gradients, terms } = self.gradients(micro_batches, pace)?;
        let norm = Optimizer::norm(&self.networks.0, &gradients);
        let networks = std::mem::take(&mut self.networks.0);
        self.networks.0 =
            self.optimizer.step(networks, gradients, norm.clone(), pace.learning_rate);
        Ok(Tensor::cat(vec![terms, norm], 0))
    }

    /// Does all of a step but the update, and waits for it.
    pub fn rehearse(&self, micro_batch: Batch<Host>, pace: Pace) -> Result<()> {
        let share = self.gradients(vec![micro_batch], pace)?;
        Optimizer::norm(&self.networks.0, &share.gradients).try_into_data()?;
        Ok(())
    }

    /// The gradient of the mean loss over all questions.
    fn gradients(&self, micro_batches: Vec<Batch<Host>>, pace: Pace) -> Result<Share<B>> {
        let size = |batch: &Batch<Host>| batch.answers.dims()[0] as f64;
        let questions: f64 = micro_batches.iter().map(size).sum();
        let Self { objective, precision, .. } = self;
        let numbered = micro_batches.into_iter().enumerate().collect();
        self.replicas.sum(&self.networks, numbered, |networks, micro_batches, device| {
            let mut accumulator = GradientsAccumulator::new();
            let mut tally = Tensor::zeros([Tally::TERMS], device);
            for (index, batch) in micro_batches {
                B::seed(device, derived_seed(pace.dropout_seed, "micro-batch", index));
                let (share, batch) = (size(&batch) / questions, batch.into_backend(device));
                let (loss, terms) = Phase::Forward.during(|| {
                    let predictions = precision.during(|| networks.forward(&batch));
                    let (loss, terms) = objective.forward(predictions, &batch, pace.lambda)?;
                    anyhow::Ok((loss * share, terms))
                })?;
                let gradients = Phase::Backward.during(|| loss.backward());
                let gradients = GradientsParams::from_grads(gradients, &networks.0);
                accumulator.accumulate(&networks.0, gradients);
                tally = tally + terms.inner() * share;
            }
            Ok(Share { gradients: accumulator.grads(), terms: tally })
        })
    }
}
