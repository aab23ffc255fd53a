//! [LoRA](https://arxiv.org/abs/2106.09685) adapters, which are all that training changes.

use std::collections::BTreeMap;

use burn::module::Param;
use burn::nn::Initializer;
use burn::prelude::*;

use super::llama::{PREFIX, PROJECTIONS, Projection};
use crate::kernels::{Adapted, Prepared};
use crate::layers::product_type;

/// The adapters of one [`Projection`]'s parts. Fewer and larger tensors mean fewer launches.
#[derive(Module, Debug)]
pub struct Adapter<B: Backend> {
    /// `[parts × rank, inputs]`
    down: Param<Tensor<B, 2>>,
    /// `[rank, outputs]`
    up: Param<Tensor<B, 2>>,
    scale: f32,
}

impl<B: Backend> Adapter<B> {
    /// As PEFT starts it, so that it changes nothing yet.
    pub fn new(frozen: &Projection, rank: usize, scale: f32, device: &B::Device) -> Self {
        let [outputs, inputs] = frozen.weight.dims();
        let bound = (inputs as f64).sqrt().recip();
        let uniform = Initializer::Uniform { min: -bound, max: bound };
        Self {
            down: uniform.init([frozen.parts.len() * rank, inputs], device),
            up: Initializer::Zeros.init([rank, outputs], device),
            scale,
        }
    }

    pub fn operation(&self, frozen: &Projection, may_round: bool, exact_rows: &[usize]) -> Adapted {
        Adapted {
            weight: frozen.weight.clone(),
            parts: frozen.parts.clone(),
            scale: self.scale,
            factors: product_type(),
            may_round,
            exact_rows: exact_rows.into(),
            is_replayed: false,
            prepared: Prepared::of(self.up.id, [0; 3]),
        }
    }

    pub fn parameters(&self) -> [Tensor<B, 2>; 2] {
        [self.down.val(), self.up.val()]
    }
}

/// One layer's adapters, by PEFT's names and in its shapes.
pub fn in_peft_layout<B: Backend>(
    layer: usize,
    adapters: &[Adapter<B>],
    frozen: &[Projection],
) -> BTreeMap<String, TensorData> {
    let mut tensors = BTreeMap::new();
    for ((adapter, frozen), names) in adapters.iter().zip(frozen).zip(PROJECTIONS) {
        let [down, up] = adapter.parameters();
        for ((name, down), outputs) in
            names.iter().zip(down.chunk(names.len(), 0)).zip(&frozen.parts)
        {
            let up = up.clone().slice_dim(1, outputs.clone()).transpose();
            for (factor, values) in [("A", down), ("B", up)] {
                let name =
                    format!("base_model.model.{PREFIX}layers.{layer}.{name}.lora_{factor}.weight");
                tensors.insert(name, values.into_data());
            }
        }
    }
    tensors
}

/// PEFT's pattern for the adapted modules. The image tower has modules of the same names.
pub fn target_modules() -> String {
    let escaped = |name: &str| name.replace('.', r"\.");
    format!(r"{}layers\.\d+\.({})", escaped(PREFIX), escaped(&PROJECTIONS.concat().join("|")))
}
