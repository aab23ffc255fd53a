//! The optimiser, with global-norm clipping and a state that can be stored by name.

pub mod checks;
#[cfg(feature = "gpu")]
mod gpu;
mod kernels;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result};
use burn::module::{ModuleMapper, Param, ParamId};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;

use super::parameters::{Flat, flatten};
use crate::run::Tensors;
use crate::settings::{OptimizerKind, OptimizerSettings};
use kernels::Update;

const MOMENTS: [&str; 2] = ["optimizer.moment_1.", "optimizer.moment_2."];

/// A parameter's moments, each as one row. SGD's second is a single 0.
struct Moments<B: Backend> {
    updates: usize,
    rows: [Tensor<B, 2>; 2],
}

/// Of all gradients together.
#[derive(Clone, Copy)]
pub struct GradientSize {
    /// Without the scale.
    pub norm: f64,
    /// What the loss has been multiplied by.
    pub scale: f64,
}

pub struct Optimizer<B: AutodiffBackend> {
    settings: OptimizerSettings,
    names: HashMap<ParamId, String>,
    /// Those that have the tower's learning rate.
    in_tower: HashSet<ParamId>,
    moments: BTreeMap<String, Moments<B::InnerBackend>>,
}

impl<B: AutodiffBackend> Optimizer<B> {
    pub fn new(settings: &OptimizerSettings, names: HashMap<ParamId, String>) -> Self {
        Self {
            settings: settings.clone(),
            names,
            in_tower: HashSet::new(),
            moments: BTreeMap::new(),
        }
    }

    pub fn with_tower(self, in_tower: HashSet<ParamId>) -> Self {
        Self { in_tower, ..self }
    }

    /// Takes all the memory that a step with these gradients needs, and returns their norm, `[1, 1]`.
    pub fn prepare(&mut self, gradients: &Flat<B>) -> Tensor<B::InnerBackend, 2> {
        for (id, gradient) in &gradients.0 {
            self.moments.entry(self.names[id].clone()).or_insert_with(|| {
                let second = match self.settings.kind {
                    OptimizerKind::Sgd => Tensor::zeros([1, 1], &gradient.device()),
                    _ => gradient.zeros_like(),
                };
                Moments { updates: 0, rows: [gradient.zeros_like(), second] }
            });
        }
        kernels::norm(gradients.0.iter().map(|gradient| gradient.1.clone()).collect())
    }

    /// Undoes [`prepare`](Self::prepare), where no step has followed it.
    pub fn drop_unused(&mut self) {
        self.moments.retain(|_, moments| moments.updates > 0);
    }

    /// Updates `module`, after [`prepare`](Self::prepare) has given the gradients' norm.
    pub fn step<M: Module<B>>(
        &mut self,
        module: M,
        gradients: Flat<B>,
        size: GradientSize,
        rate: f64,
    ) -> M {
        module.map(&mut Step {
            optimizer: self,
            gradients: gradients.0.into_iter().collect(),
            size,
            rate,
        })
    }

    /// Adds the moments to `tensors`, and returns how often each parameter has been updated.
    pub fn store(&self, tensors: &mut Tensors) -> BTreeMap<String, usize> {
        for (name, moments) in &self.moments {
            for (prefix, row) in MOMENTS.iter().zip(&moments.rows) {
                tensors
                    .insert(format!("{prefix}{name}"), row.clone().squeeze_dim::<1>(0).into_data());
            }
        }
        self.moments.iter().map(|(name, moments)| (name.clone(), moments.updates)).collect()
    }

    /// Takes back what [`store`](Self::store) added.
    pub fn restore(
        &mut self,
        tensors: &mut Tensors,
        updates: BTreeMap<String, usize>,
        device: &B::Device,
    ) -> Result<()> {
        for (name, updates) in updates {
            let mut take = |prefix: &str| {
                let key = format!("{prefix}{name}");
                let data = tensors.remove(&key).filter(|data| data.shape.num_dims() == 1);
                let data = data.with_context(|| format!("`{key}` is missing"))?;
                anyhow::Ok(Tensor::<_, 1>::from_data(data, device).unsqueeze())
            };
            let rows = [take(MOMENTS[0])?, take(MOMENTS[1])?];
            self.moments.insert(name, Moments { updates, rows });
        }
        Ok(())
    }
}

struct Step<'a, B: AutodiffBackend> {
    optimizer: &'a mut Optimizer<B>,
    gradients: HashMap<ParamId, Tensor<B::InnerBackend, 2>>,
    size: GradientSize,
    rate: f64,
}

impl<B: AutodiffBackend> ModuleMapper<B> for Step<'_, B> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let Some(gradient) = self.gradients.remove(&param.id) else { return param };
        let ((id, values, mapper), Optimizer { settings, names, in_tower, moments }) =
            (param.consume(), &mut *self.optimizer);
        let Moments { updates, rows: [first, second] } =
            moments.remove(&names[&id]).expect("`prepare` has seen this gradient");
        let mut rate = self.rate;
        if in_tower.contains(&id) {
            rate *= settings.tower_learning_rate / settings.learning_rate;
        }
        let (shape, update) =
            (values.shape(), Update::new(settings, rate, self.size, updates + 1, D > 1));
        let [values, first, second] =
            update.apply([flatten(values.inner()), first, second], gradient);
        moments.insert(names[&id].clone(), Moments { updates: updates + 1, rows: [first, second] });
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
    use burn::optim::GradientsParams;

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
        let gradients =
            Flat::gradients(&layer, GradientsParams::from_grads(loss.backward(), &layer));
        let mut optimizer = Optimizer::new(
            &settings,
            [(layer.weight.id, "weight".into()), (bias.id, "bias".into())].into(),
        );
        let norm: f32 = optimizer.prepare(&gradients).into_scalar();
        let layer =
            optimizer.step(layer, gradients, GradientSize { norm: norm.into(), scale: 1.0 }, 0.1);
        let mut moments = Tensors::new();
        optimizer.store(&mut moments);
        ([layer.weight.val().into_scalar(), layer.bias.unwrap().val().into_scalar()], norm, moments)
    }

    #[test]
    fn clips_by_the_norm_of_all_gradients_together() {
        let (_, norm, moments) =
            stepped(3.0, OptimizerSettings { clip_norm: 1.0, beta1: 0.0, ..Default::default() });
        assert_eq!(norm, 5.0);
        for (name, clipped) in [("weight", 0.6), ("bias", 0.8)] {
            let found = moments[&format!("{}{name}", MOMENTS[0])].to_vec::<f32>().unwrap()[0];
            assert!((found - clipped).abs() < 1e-6, "{name}: {found}");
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
