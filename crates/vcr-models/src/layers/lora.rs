//! [LoRA](https://arxiv.org/abs/2106.09685) adapters on frozen linear layers, by the layers' names.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::module::Param;
use burn::nn::Initializer;
use burn::prelude::*;
use itertools::Itertools;

use super::starts;
use crate::Result;
use crate::kernels::{Adapted, Constant, Prepared};
use crate::weights::Weights;

/// Frozen linear layers that read the same input, as one product.
pub struct Projection {
    weight: Constant,
    bias: Option<Constant>,
    /// Each layer's name in the checkpoint, and its outputs.
    layers: Vec<(String, Range<usize>)>,
}

impl Projection {
    /// `layers` are names under `prefix`, each with the number of its outputs.
    pub(crate) fn load(
        weights: &Weights,
        prefix: &str,
        inputs: usize,
        layers: &[(&str, usize)],
    ) -> Result<Self> {
        let sizes = Vec::from_iter(layers.iter().map(|&(_, outputs)| outputs));
        let layers = Vec::from_iter(
            (layers.iter().zip(starts(&sizes)))
                .map(|((name, size), at)| (format!("{prefix}.{name}"), at..at + size)),
        );
        let parts =
            layers.iter().map(|(name, own)| (format!("{name}.weight"), [own.len(), inputs]));
        Ok(Self { weight: weights.stacked(parts.collect())?, bias: None, layers })
    }

    /// Loads its layers' biases too.
    pub(crate) fn with_bias(self, weights: &Weights) -> Result<Self> {
        let parts = self.layers.iter().map(|(name, own)| (format!("{name}.bias"), own.len()));
        Ok(Self {
            bias: Some(weights.vectors(&Vec::from_iter(parts), self.weight.dims()[0])?),
            ..self
        })
    }

    /// The operation with its own among `adapters`, if it has one, and that one's parameters.
    pub fn adapted<B: Backend>(
        &self,
        adapters: &[Adapter<B>],
        rounding: Rounding,
    ) -> (Adapted, Vec<Tensor<B, 2>>) {
        let frozen = Adapted {
            exact_rows: rounding.exact_rows.into(),
            ..Adapted::frozen(self.weight.clone(), self.bias.clone(), rounding.is_allowed)
        };
        let Some(Adapter { down, up, scale, .. }) =
            adapters.iter().find(|adapter| adapter.layers == self.layers)
        else {
            return (frozen, Vec::new());
        };
        let operation = Adapted {
            parts: self.layers.iter().map(|(_, outputs)| outputs.clone()).collect(),
            scale: *scale,
            prepared: Prepared::of(up.id, [0; 3]),
            ..frozen
        };
        (operation, vec![down.val(), up.val()])
    }
}

/// Whether the CPU's forward pass may multiply by frozen weights in 16-bit integers.
#[derive(Clone, Copy)]
pub struct Rounding<'a> {
    pub is_allowed: bool,
    /// Rows that stay in f32 even so.
    pub exact_rows: &'a [usize],
}

/// The adapters of one [`Projection`]'s layers. Fewer and larger tensors mean fewer launches.
#[derive(Module, Debug)]
pub struct Adapter<B: Backend> {
    /// `[layers × rank, inputs]`
    down: Param<Tensor<B, 2>>,
    /// `[rank, outputs]`
    up: Param<Tensor<B, 2>>,
    scale: f32,
    #[module(skip)]
    layers: Vec<(String, Range<usize>)>,
}

impl<B: Backend> Adapter<B> {
    /// As PEFT starts it, so that it changes nothing yet.
    pub fn new(frozen: &Projection, rank: usize, scale: f32, device: &B::Device) -> Self {
        let [outputs, inputs] = frozen.weight.dims();
        let bound = (inputs as f64).sqrt().recip();
        let uniform = Initializer::Uniform { min: -bound, max: bound };
        Self {
            down: uniform.init([frozen.layers.len() * rank, inputs], device),
            up: Initializer::Zeros.init([rank, outputs], device),
            scale,
            layers: frozen.layers.clone(),
        }
    }
}

/// The adapters' weights, by PEFT's names and in its shapes.
pub fn in_peft_layout<'a, B: Backend>(
    adapters: impl Iterator<Item = &'a Adapter<B>>,
) -> BTreeMap<String, TensorData> {
    let mut tensors = BTreeMap::new();
    for Adapter { down, up, layers, .. } in adapters {
        for ((name, outputs), down) in layers.iter().zip(down.val().chunk(layers.len(), 0)) {
            let up = up.val().slice_dim(1, outputs.clone()).transpose();
            for (factor, values) in [("A", down), ("B", up)] {
                let name = format!("base_model.model.{name}.lora_{factor}.weight");
                tensors.insert(name, values.into_data());
            }
        }
    }
    tensors
}

/// PEFT's pattern for the adapted layers. It has their whole names, since an image tower's end alike.
pub fn target_modules<'a, B: Backend>(adapters: impl Iterator<Item = &'a Adapter<B>>) -> String {
    let pattern = |name: &str| {
        let is_number = |part: &str| part.parse::<usize>().is_ok();
        name.split('.').map(|part| if is_number(part) { r"\d+" } else { part }).join(r"\.")
    };
    adapters.flat_map(|adapter| &adapter.layers).map(|(name, _)| pattern(name)).unique().join("|")
}
