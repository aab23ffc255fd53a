//! One update, from batches on the host to new weights.

use anyhow::{Result, anyhow};
use burn::module::AutodiffModule;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::batch::Batch;
use vcr_models::{Backbone, Precision, with_fixed_weights, with_gradient_checkpointing};

use super::objective::Objective;
use super::optimizer::{GradientSize, Optimizer};
use super::parameters::Flat;
use super::replicas::{Phase, ReplicaGradients, Replicas};
use super::{adversary, derived_seed};
use crate::Settings;
use crate::backend::{Host, faults};
use crate::run::{Hyperparameters, LossScale, Networks, StepOutcome, Terms};
use crate::settings::{AdversarialSettings, Checkpointing};

pub struct Trainer<B: AutodiffBackend, M> {
    pub networks: Networks<M>,
    pub optimizer: Optimizer<B>,
    pub replicas: Replicas<B>,
    pub is_checkpointing: bool,
    /// Only in f16.
    pub loss_scale: Option<LossScale>,
    objective: Objective<B>,
    precision: Precision,
    adversarial: AdversarialSettings,
}

/// One micro-batch on its device, with all that gives its loss.
pub struct MicroBatch<'a, B: AutodiffBackend, M> {
    pub networks: &'a Networks<M>,
    pub objective: &'a Objective<B>,
    pub batch: Batch<B>,
    pub precision: Precision,
    pub lambda: f64,
    /// Its share of the update's questions, times any loss scale.
    pub weight: f64,
}

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Trainer<B, M> {
    /// The networks are on the first of `devices`.
    pub fn new(
        networks: Networks<M>,
        objective: Objective<B>,
        settings: &Settings,
        devices: &[B::Device],
    ) -> Result<Self> {
        Ok(Self {
            optimizer: Optimizer::new(&settings.optimizer, networks.names())
                .with_tower(networks.in_tower()),
            networks,
            objective,
            replicas: Replicas::new(devices, settings.train.nccl)?,
            is_checkpointing: settings.train.gradient_checkpointing == Checkpointing::Always,
            loss_scale: (settings.train.precision == Precision::F16)
                .then(|| LossScale::new(settings.train.loss_scale)),
            precision: settings.train.precision,
            adversarial: settings.adversarial.clone(),
        })
    }

    pub fn device(&self) -> &B::Device {
        self.replicas.main()
    }

    /// If this runs out of memory, or the gradient is not finite, nothing has changed.
    pub fn update(
        &mut self,
        micro_batches: Vec<Batch<Host>>,
        step: Hyperparameters,
    ) -> Result<StepOutcome> {
        let (gradients, outcome) = self.finite_gradients(micro_batches, step)?;
        if let Some(gradients) = gradients {
            self.apply(gradients, outcome, step)?;
        }
        Ok(outcome)
    }

    /// Tries again at a lower loss scale while they overflow, so that no question is lost to that.
    pub fn finite_gradients(
        &mut self,
        mut micro_batches: Vec<Batch<Host>>,
        step: Hyperparameters,
    ) -> Result<(Option<Flat<B>>, StepOutcome)> {
        let (statistics, first_scale) = (Flat::statistics(&self.networks.list), self.loss_scale);
        loop {
            let lower = self.loss_scale.and_then(LossScale::after_overflow);
            let batches = match lower {
                Some(_) => micro_batches.clone(),
                None => std::mem::take(&mut micro_batches),
            };
            let failed = match self.gradients(batches, step) {
                Ok((gradients, outcome)) if outcome.gradient_norm.is_finite() => {
                    return Ok((Some(gradients), outcome));
                }
                failed => failed.map(|(_, outcome)| outcome),
            };
            self.undo(&statistics);
            // No scale mends a forward pass that has overflowed.
            if lower.is_none()
                || !failed.as_ref().is_ok_and(|outcome| outcome.terms.loss.is_finite())
            {
                self.loss_scale = first_scale;
                return failed.map(|outcome| (None, outcome));
            }
            self.loss_scale = lower;
        }
    }

    pub fn apply(
        &mut self,
        gradients: Flat<B>,
        found: StepOutcome,
        step: Hyperparameters,
    ) -> Result<()> {
        let size =
            GradientSize { norm: found.gradient_norm, scale: found.loss_scale.unwrap_or(1.0) };
        let applied = faults::checked::<B, _>(&self.device().clone(), || {
            let networks = std::mem::take(&mut self.networks.list);
            self.networks.list = self.optimizer.step(networks, gradients, size, step.learning_rate);
            Ok(())
        });
        self.loss_scale = self.loss_scale.map(LossScale::after_good_step);
        // No longer a fault, which the caller would answer by trying again.
        applied.map_err(|error| anyhow!("cannot update the weights: {error}"))
    }

    /// The gradient of the mean loss over all questions, times any loss scale. This takes all the
    /// memory of an update.
    fn gradients(
        &mut self,
        micro_batches: Vec<Batch<Host>>,
        step: Hyperparameters,
    ) -> Result<(Flat<B>, StepOutcome)> {
        let Self {
            networks,
            optimizer,
            replicas,
            objective,
            precision,
            adversarial,
            is_checkpointing,
            loss_scale,
        } = self;
        let loss_scale = loss_scale.map(|own| own.scale);
        let scale = loss_scale.unwrap_or(1.0);
        let (objective, precision, adversarial) = (&*objective, *precision, &*adversarial);
        let size = |batch: &Batch<Host>| batch.answers.dims()[0] as f64;
        let questions: f64 = micro_batches.iter().map(size).sum();
        let with_rationales = micro_batches.iter().filter(|batch| batch.tasks().count() > 1);
        let share_with_rationales = with_rationales.map(size).sum::<f64>() / questions;

        // Each device takes some of the micro-batches, and accumulates their gradients.
        let accumulate = |networks: &Networks<M>,
                          micro_batches: Vec<(usize, Batch<Host>)>,
                          device: &B::Device| {
            let mut accumulator = GradientsAccumulator::new();
            let mut add = |gradients| accumulator.accumulate(&networks.list, gradients);
            let mut sums = Tensor::zeros([6], device);
            for (index, batch) in micro_batches {
                let seed = derived_seed(step.dropout_seed, "micro-batch", index);
                // The layers' kernels draw their masks on the host.
                Host::seed(&Default::default(), seed);
                B::seed(device, seed);
                let (weight, batch) = (size(&batch) / questions, batch.into_backend(device));
                let micro_batch = MicroBatch {
                    networks,
                    objective,
                    batch,
                    precision,
                    lambda: step.lambda,
                    weight: weight * scale,
                };
                let terms = if adversarial.steps == 0 {
                    forward_and_backward(&micro_batch, &mut add)?
                } else {
                    adversary::forward_and_backward(&micro_batch, adversarial, &mut add)?
                };
                sums = sums + terms.inner() * weight;
            }
            Ok(ReplicaGradients {
                gradients: Flat::gradients(&networks.list, accumulator.grads()),
                terms: sums,
            })
        };

        faults::checked::<B, _>(replicas.main(), || {
            let numbered = micro_batches.into_iter().enumerate().collect();
            let ReplicaGradients { gradients, terms } =
                replicas.sum(networks, numbered, |networks, shard, device| {
                    let passes = || with_fixed_weights(|| accumulate(networks, shard, device));
                    with_gradient_checkpointing(*is_checkpointing, passes)
                })?;
            let norm = optimizer.prepare(&gradients).squeeze_dim(0);
            let values: Vec<f64> =
                Tensor::cat(vec![norm, terms], 0).try_into_data()?.iter().collect();
            let (gradient_norm, mut terms) =
                (values[0] / scale, Terms::from_array(values[1..].try_into()?));
            // Means over the questions that have the task, and so NaN if none has.
            terms.rationale_loss /= share_with_rationales;
            terms.qa_r /= share_with_rationales;
            terms.align_loss /= share_with_rationales.max(f64::MIN_POSITIVE);
            Ok((gradients, StepOutcome { gradient_norm, terms, loss_scale }))
        })
    }

    /// Takes the memory of an update with this micro-batch on each device, and changes nothing.
    pub fn dry_run(&mut self, micro_batch: Batch<Host>, step: Hyperparameters) -> Result<()> {
        let statistics = Flat::statistics(&self.networks.list);
        let micro_batches = vec![micro_batch; self.replicas.devices.len()];
        let outcome = self.gradients(micro_batches, step).map(drop);
        self.undo(&statistics);
        outcome
    }

    /// A forward pass moves batch norm's statistics, even if no update follows.
    pub fn undo(&mut self, statistics: &Flat<B>) {
        statistics.put_into(self.networks.list.clone());
        self.optimizer.drop_unused();
    }
}

/// Hands `add` the gradient, and returns the [`Terms`].
fn forward_and_backward<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    MicroBatch { networks, objective, batch, precision, lambda, weight }: &MicroBatch<B, M>,
    add: impl FnOnce(GradientsParams),
) -> Result<Tensor<B, 1>> {
    let (loss, terms) = Phase::Forward.during(|| {
        let predictions = precision.during(|| networks.forward(batch));
        let losses = objective.forward(predictions, batch, *lambda)?;
        anyhow::Ok((losses.total * *weight, losses.terms))
    })?;
    let gradients = Phase::Backward.during(|| loss.backward());
    add(GradientsParams::from_grads(gradients, &networks.list));
    Ok(terms)
}
