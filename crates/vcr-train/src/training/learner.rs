//! One update: from batches on the host to new weights, without reading anything back.

use anyhow::{Context, Result};
use burn::module::{AutodiffModule, Module};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::batch::Batch;
use vcr_models::{Backbone, Precision, with_fixed_weights};

use super::derived_seed;
use super::objective::{Objective, Tally};
use super::optimizer::Optimizer;
use super::parameters::Flat;
use super::phases::Phase;
use super::replicas::{Replicas, Share};
use crate::Settings;
use crate::backend::{Host, card, faults};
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

/// An update that has been computed, and has changed no weight yet.
pub struct Pending<B: AutodiffBackend> {
    gradients: Flat<B>,
    norm: Tensor<B::InnerBackend, 2>,
    /// The terms of a [`Tally`], and then the norm.
    terms: Tensor<B::InnerBackend, 1>,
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

    pub fn devices(&self) -> &[B::Device] {
        &self.replicas.devices
    }

    pub fn parameter_count(&self) -> usize {
        self.networks.0.num_params()
    }

    /// The first half of a step, which takes all the memory. If it fails, nothing has changed.
    pub fn compute(&mut self, micro_batches: Vec<Batch<Host>>, pace: Pace) -> Result<Pending<B>> {
        let (device, statistics) = (self.device().clone(), Flat::statistics(&self.networks.0));
        let pending = faults::checked::<B, _>(&device, || {
            let Share { gradients, terms } = self.gradients(micro_batches, pace)?;
            let norm = self.optimizer.prepare(&gradients);
            let terms = Tensor::cat(vec![terms, norm.clone().squeeze_dim(0)], 0);
            Ok(Pending { gradients, norm, terms })
        });
        if pending.is_err() {
            self.undo(&statistics);
        }
        pending
    }

    /// The second half: updates the networks, unless the gradient is not finite. Returns the terms
    /// of a [`Tally`] and then the gradient's norm, still on the device.
    pub fn apply(&mut self, pending: Pending<B>, pace: Pace) -> Result<Tensor<B::InnerBackend, 1>> {
        let (Pending { gradients, norm, terms }, device) = (pending, self.device().clone());
        let update = || {
            let networks = std::mem::take(&mut self.networks.0);
            self.networks.0 = self.optimizer.step(networks, gradients, norm, pace.learning_rate);
            Ok(terms)
        };
        faults::checked::<B, _>(&device, update).context("cannot update the weights")
    }

    /// Does all of a step but the update.
    pub fn rehearse(&mut self, micro_batch: Batch<Host>, pace: Pace) -> Result<()> {
        let statistics = Flat::statistics(&self.networks.0);
        self.compute(vec![micro_batch], pace)?;
        self.undo(&statistics);
        Ok(())
    }

    /// The bytes that a forward pass keeps on a GPU for its backward pass.
    pub fn bytes_held_by(&mut self, batch: Batch<Host>) -> Result<Option<u64>> {
        let (device, statistics) = (self.device(), Flat::statistics(&self.networks.0));
        let in_use = || card::memory(device).map(|memory| memory.in_use);
        let forward = || {
            let predictions = self
                .precision
                .during(|| self.networks.forward(&batch.clone().into_backend(device)));
            (predictions, in_use())
        };
        // The first pass also makes what all passes share, such as the weights in bf16.
        let passes = || Phase::Forward.during(|| with_fixed_weights(|| [forward(), forward()]));
        let held = faults::checked::<B, _>(device, || {
            let [(_, once), (_, twice)] = passes();
            Ok(twice.zip(once).map(|(twice, once)| twice.saturating_sub(once)))
        });
        self.undo(&statistics);
        held.inspect(|_| self.replicas.release())
    }

    /// Frees what a failed step has left, and forgets its fault.
    pub fn recover(&self) -> Result<()> {
        self.replicas.release();
        faults::clear();
        faults::checked::<B, _>(self.device(), || Ok(()))
    }

    /// A forward pass moves batch norm's statistics, which a second try would do once more.
    fn undo(&mut self, statistics: &Flat<B>) {
        statistics.put_into(self.networks.0.clone());
        self.optimizer.drop_unused();
    }

    /// The gradient of the mean loss over all questions.
    fn gradients(&self, micro_batches: Vec<Batch<Host>>, pace: Pace) -> Result<Share<B>> {
        let size = |batch: &Batch<Host>| batch.answers.dims()[0] as f64;
        let questions: f64 = micro_batches.iter().map(size).sum();
        let (Self { objective, adversarial, .. }, precision) = (self, self.precision);
        let numbered = micro_batches.into_iter().enumerate().collect();
        self.replicas.sum(&self.networks, numbered, |networks, micro_batches, device| {
            with_fixed_weights(|| {
                let mut accumulator = GradientsAccumulator::new();
                let mut tally = Tensor::zeros([Tally::TERMS], device);
                for (index, batch) in micro_batches {
                    let seed = derived_seed(pace.dropout_seed, "micro-batch", index);
                    // The layers' kernels draw their masks on the host.
                    Host::seed(&Default::default(), seed);
                    B::seed(device, seed);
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
                Ok(Share {
                    gradients: Flat::gradients(&networks.0, accumulator.grads()),
                    terms: tally,
                })
            })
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
