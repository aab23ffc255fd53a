//! Burn's Adam and AdamW, and SGD, with global-norm clipping and a state that can be stored by name.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;

use anyhow::{Context, Result};
use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{
    AdamConfig, AdamState, AdamWConfig, AdamWState, AdaptiveMomentumState, GradientsParams,
    SimpleOptimizer,
};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;

use crate::run::Tensors;
use crate::settings::{OptimizerKind, OptimizerSettings};

const FIRST_MOMENT: &str = "optimizer.moment_1.";
const SECOND_MOMENT: &str = "optimizer.moment_2.";

/// A parameter's moments, flattened so that all have one type. SGD's second is a single 0.
type Moments<B> = AdaptiveMomentumState<<B as AutodiffBackend>::InnerBackend, 1>;

pub struct Optimizer<B: AutodiffBackend> {
    settings: OptimizerSettings,
    names: HashMap<ParamId, String>,
    moments: BTreeMap<String, Moments<B>>,
}

impl<B: AutodiffBackend> Optimizer<B> {
    pub fn new(settings: &OptimizerSettings, names: HashMap<ParamId, String>) -> Self {
        Self { settings: settings.clone(), names, moments: BTreeMap::new() }
    }

    /// The norm of all gradients together, `[1]`.
    pub fn norm(
        module: &impl Module<B>,
        gradients: &GradientsParams,
    ) -> Tensor<B::InnerBackend, 1> {
        let mut visitor = SquaredNorms::<B> { gradients, sums: Vec::new(), backend: PhantomData };
        module.visit(&mut visitor);
        Tensor::cat(visitor.sums, 0).sum().sqrt()
    }

    /// Updates `module`, given its gradients and their [`norm`](Self::norm). If that is not
    /// finite, weights and moments stay as they are. The device decides, so nothing is read back.
    pub fn step<M: Module<B>>(
        &mut self,
        module: M,
        gradients: GradientsParams,
        norm: Tensor<B::InnerBackend, 1>,
        rate: f64,
    ) -> M {
        let is_skipped = norm.clone().is_finite().bool_not();
        let scale = match self.settings.clip_norm {
            0.0 => norm.ones_like(),
            limit => norm.clamp_min(limit).recip() * limit,
        };
        module.map(&mut Step { optimizer: self, gradients, scale, is_skipped, rate })
    }

    fn update(
        &mut self,
        id: ParamId,
        values: Tensor<B::InnerBackend, 1>,
        gradient: Tensor<B::InnerBackend, 1>,
        is_skipped: Tensor<B::InnerBackend, 1, Bool>,
        rate: f64,
        is_matrix: bool,
    ) -> Tensor<B::InnerBackend, 1> {
        let OptimizerSettings { kind, beta1, beta2, epsilon, weight_decay, .. } = self.settings;
        let [beta1, beta2, epsilon, decay] =
            [beta1, beta2, epsilon, weight_decay].map(|value| value as f32);
        let name = &self.names[&id];
        let moments = self.moments.remove(name);
        let (old_values, is_skipped) = (values.clone(), is_skipped.expand(values.shape()));
        let old = (moments.clone()).unwrap_or_else(|| {
            AdaptiveMomentumState::new(0, values.zeros_like(), values.zeros_like())
        });
        let (values, moments) = match kind {
            OptimizerKind::Adam => {
                let config =
                    AdamConfig::new().with_beta_1(beta1).with_beta_2(beta2).with_epsilon(epsilon);
                let adam = config
                    .with_weight_decay((decay > 0.0).then(|| WeightDecayConfig::new(decay)))
                    .build();
                let (values, state) =
                    adam.step(rate, values, gradient, moments.map(AdamState::new));
                (values, state.map(|state| state.momentum))
            }
            OptimizerKind::AdamW => {
                let config =
                    AdamWConfig::new().with_beta_1(beta1).with_beta_2(beta2).with_epsilon(epsilon);
                let adamw = config.with_weight_decay(if is_matrix { decay } else { 0.0 }).build();
                let (values, state) =
                    adamw.step(rate, values, gradient, moments.map(AdamWState::new));
                (values, state.map(|state| state.momentum))
            }
            OptimizerKind::Sgd => {
                let velocity = old.moment_1.clone() * beta1 + gradient + values.clone() * decay;
                let kept = velocity.clone().mask_where(is_skipped.clone(), old.moment_1.clone());
                let unused = Tensor::zeros([1], &values.device());
                self.moments
                    .insert(name.clone(), AdaptiveMomentumState::new(old.time + 1, kept, unused));
                (values - velocity * rate, None)
            }
        };
        let unless_skipped = |new: Tensor<_, 1>, old| new.mask_where(is_skipped.clone(), old);
        if let Some(new) = moments {
            let first = unless_skipped(new.moment_1, old.moment_1);
            let second = unless_skipped(new.moment_2, old.moment_2);
            self.moments.insert(name.clone(), AdaptiveMomentumState::new(new.time, first, second));
        }
        unless_skipped(values, old_values)
    }

    /// Adds the moments to `tensors`, and returns how often each parameter has been updated.
    pub fn store(&self, tensors: &mut Tensors) -> BTreeMap<String, usize> {
        for (name, moments) in &self.moments {
            tensors.insert(format!("{FIRST_MOMENT}{name}"), moments.moment_1.to_data());
            tensors.insert(format!("{SECOND_MOMENT}{name}"), moments.moment_2.to_data());
        }
        self.moments.iter().map(|(name, moments)| (name.clone(), moments.time)).collect()
    }

    /// Takes back what [`store`](Self::store) added.
    pub fn restore(
        &mut self,
        tensors: &mut Tensors,
        updates: BTreeMap<String, usize>,
        device: &B::Device,
    ) -> Result<()> {
        for (name, time) in updates {
            let mut take = |prefix: &str| {
                let key = format!("{prefix}{name}");
                let data = tensors.remove(&key).filter(|data| data.shape.num_dims() == 1);
                anyhow::Ok(Tensor::from_data(
                    data.with_context(|| format!("`{key}` is missing"))?,
                    device,
                ))
            };
            let moments =
                AdaptiveMomentumState::new(time, take(FIRST_MOMENT)?, take(SECOND_MOMENT)?);
            self.moments.insert(name, moments);
        }
        Ok(())
    }
}

struct SquaredNorms<'a, B: AutodiffBackend> {
    gradients: &'a GradientsParams,
    sums: Vec<Tensor<B::InnerBackend, 1>>,
    backend: PhantomData<B>,
}

impl<B: AutodiffBackend> ModuleVisitor<B> for SquaredNorms<'_, B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        // Rows first: the order of one huge sum would depend on the CPU's threads.
        let gradient = self.gradients.get::<B::InnerBackend, D>(param.id);
        self.sums.extend(gradient.map(|gradient| gradient.square().sum_dim(D - 1).sum()));
    }
}

struct Step<'a, B: AutodiffBackend> {
    optimizer: &'a mut Optimizer<B>,
    gradients: GradientsParams,
    scale: Tensor<B::InnerBackend, 1>,
    is_skipped: Tensor<B::InnerBackend, 1, Bool>,
    rate: f64,
}

impl<B: AutodiffBackend> ModuleMapper<B> for Step<'_, B> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let Some(gradient) = self.gradients.remove::<B::InnerBackend, D>(param.id) else {
            return param;
        };
        let (id, values, mapper) = param.consume();
        let shape = values.shape();
        let flat = [shape.num_elements()];
        let values = self.optimizer.update(
            id,
            values.inner().reshape(flat),
            gradient.reshape(flat) * self.scale.clone(),
            self.is_skipped.clone(),
            self.rate,
            D > 1,
        );
        Param::from_mapped_value(
            id,
            Tensor::from_inner(values.reshape(shape)).require_grad(),
            mapper,
        )
    }
}

#[cfg(test)]
mod tests {
    use burn::nn::Linear;

    use super::*;
    use crate::backend::Cpu;

    /// A layer of ones, stepped once with the gradients `first` and 4.
    fn stepped(first: f32, settings: OptimizerSettings) -> ([f32; 2], f32, Tensors) {
        let device = Default::default();
        let layer = Linear::<Cpu> {
            weight: Param::from_data([[1.0]], &device),
            bias: Some(Param::from_data([1.0], &device)),
        };
        let bias = layer.bias.clone().unwrap();
        let loss = layer.weight.val().sum() * first + bias.val() * 4.0;
        let gradients = GradientsParams::from_grads(loss.backward(), &layer);
        let norm = Optimizer::norm(&layer, &gradients);
        let mut optimizer = Optimizer::new(
            &settings,
            [(layer.weight.id, "weight".into()), (bias.id, "bias".into())].into(),
        );
        let layer = optimizer.step(layer, gradients, norm.clone(), 0.1);
        let mut moments = Tensors::new();
        optimizer.store(&mut moments);
        (
            [layer.weight.val().into_scalar(), layer.bias.unwrap().val().into_scalar()],
            norm.into_scalar(),
            moments,
        )
    }

    #[test]
    fn clips_by_the_norm_of_all_gradients_together() {
        let (_, norm, moments) =
            stepped(3.0, OptimizerSettings { clip_norm: 1.0, beta1: 0.0, ..Default::default() });
        assert_eq!(norm, 5.0);
        for (name, clipped) in [("weight", 0.6), ("bias", 0.8)] {
            let found = moments[&format!("{FIRST_MOMENT}{name}")].to_vec::<f32>().unwrap()[0];
            assert!((found - clipped).abs() < 1e-6, "{name}: {found}");
        }
    }

    #[test]
    fn a_gradient_that_is_not_finite_changes_nothing() {
        for gradient in [f32::NAN, f32::INFINITY] {
            let (weights, _, moments) = stepped(gradient, OptimizerSettings::default());
            assert_eq!(weights, [1.0; 2]);
            assert!(moments.values().all(|moment| moment.to_vec::<f32>().unwrap() == [0.0]));
        }
    }

    #[test]
    fn adamw_decays_matrices_and_spares_biases() {
        let ([weight, bias], ..) = stepped(
            3.0,
            OptimizerSettings {
                kind: OptimizerKind::AdamW,
                weight_decay: 0.5,
                ..Default::default()
            },
        );
        assert!((weight - 0.85).abs() < 1e-5 && (bias - 0.9).abs() < 1e-5, "{weight} {bias}");
    }
}
