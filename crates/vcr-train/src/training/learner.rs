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
use crate::settings::AdversarialSettings;

pub struct Learner<B: AutodiffBackend, M> {
    pub networks: Networks<M>,
    pub optimizer: Optimizer<B>,
    objective: Objective<B>,
    replicas: Replicas<B>,
    precision: Precision,
    adversarial: AdversarialSettings,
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
            adversarial: settings.adversarial.clone(),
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
    pub fn rehearse(&mut self, micro_batch: Batch<Host>, pace: Pace) -> Result<()> {
        // A forward pass moves batch norm's statistics, which a resumed run would do once more.
        let weights = self.networks.weights()?;
        let share = self.gradients(vec![micro_batch], pace)?;
        Optimizer::norm(&self.networks.0, &share.gradients).try_into_data()?;
        self.networks.load(weights)
    }

    /// The gradient of the mean loss over all questions.
    fn gradients(&self, micro_batches: Vec<Batch<Host>>, pace: Pace) -> Result<Share<B>> {
        let size = |batch: &Batch<Host>| batch.answers.dims()[0] as f64;
        let questions: f64 = micro_batches.iter().map(size).sum();
        let (Self { objective, adversarial, .. }, precision) = (self, self.precision);
        let numbered = micro_batches.into_iter().enumerate().collect();
        self.replicas.sum(&self.networks, numbered, |networks, micro_batches, device| {
            let mut accumulator = GradientsAccumulator::new();
            let mut tally = Tensor::zeros([Tally::TERMS], device);
            for (index, batch) in micro_batches {
                B::seed(device, derived_seed(pace.dropout_seed, "micro-batch", index));
                let (share, batch) = (size(&batch) / questions, batch.into_backend(device));
                let pass =
                    Pass { networks, objective, batch, precision, lambda: pace.lambda, share };
                let mut add = |gradients| accumulator.accumulate(&networks.0, gradients);
                let terms = match adversarial.steps {
                    0 => pass.plain(&mut add)?,
                    _ => pass.adversarial(adversarial, &mut add)?,
                };
                tally = tally + terms.inner() * share;
            }
            Ok(Share { gradients: accumulator.grads(), terms: tally })
        })
    }
}

/// One micro-batch, and its share of the update.
pub struct Pass<'a, B: AutodiffBackend, M> {
    pub networks: &'a Networks<M>,
    pub objective: &'a Objective<B>,
    pub batch: Batch<B>,
    pub precision: Precision,
    pub lambda: f64,
    pub share: f64,
}

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Pass<'_, B, M> {
    /// Hands `add` the gradient, and returns the terms of a [`Tally`].
    fn plain(&self, add: impl FnOnce(GradientsParams)) -> Result<Tensor<B, 1>> {
        let (loss, terms) = Phase::Forward.during(|| {
            let predictions = self.precision.during(|| self.networks.forward(&self.batch));
            let losses = self.objective.forward(predictions, &self.batch, self.lambda)?;
            anyhow::Ok((losses.total * self.share, losses.terms))
        })?;
        add(GradientsParams::from_grads(
            Phase::Backward.during(|| loss.backward()),
            &self.networks.0,
        ));
        Ok(terms)
    }
}
