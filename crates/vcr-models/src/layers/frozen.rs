//! Linear layers of a frozen network, with their weights in the form that is fastest to apply.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use fused_ops::Target;
use fused_ops::math::normal;

use super::{linear, linear_gelu};
use crate::kernels::{self, FixedPoint, Gelu, Layer};

/// Nothing flows back through it.
#[derive(Debug)]
pub struct FrozenLinear<B: Backend> {
    weights: Weights<B>,
    activation: Option<Gelu>,
}

#[derive(Debug)]
enum Weights<B: Backend> {
    Float(Linear<B>),
    Fixed(FixedPoint),
}

impl<B: Backend> FrozenLinear<B> {
    /// `weight` is `[outputs, inputs]`, as PyTorch has it.
    pub fn new(weight: Tensor<B, 2>, bias: Tensor<B, 1>, activation: Option<Gelu>) -> Self {
        if kernels::target::<B>() != Some(Target::Cpu) || !FixedPoint::is_available() {
            return Self::exact(weight, bias, activation);
        }
        let weights = Weights::Fixed(FixedPoint::new(&to_host(weight), to_host(bias.unsqueeze())));
        Self { weights, activation }
    }

    fn exact(weight: Tensor<B, 2>, bias: Tensor<B, 1>, activation: Option<Gelu>) -> Self {
        // Flattening it copies it, row by row.
        let [outputs, inputs] = weight.dims();
        let weight = weight.transpose().flatten::<1>(0, 1).reshape([inputs, outputs]);
        let layer =
            Linear { weight: Param::from_tensor(weight), bias: Some(Param::from_tensor(bias)) };
        Self { weights: Weights::Float(layer.no_grad()), activation }
    }

    pub fn forward(&self, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        match (&self.weights, self.activation) {
            (Weights::Float(layer), None) => linear(layer, rows),
            (Weights::Float(layer), Some(Gelu::Exact)) => linear_gelu(layer, rows),
            (Weights::Float(layer), Some(Gelu::Tanh)) => {
                Gelu::Tanh.apply(vec![linear(layer, rows)])
            }
            (Weights::Fixed(layer), activation) => {
                let ([height, width], device) = (rows.dims(), rows.device());
                let output = layer.apply(
                    &to_host(rows),
                    width,
                    #[inline(always)]
                    |sums| activate(activation, sums),
                );
                Tensor::from_data(TensorData::new(output, [height, layer.outputs()]), &device)
            }
        }
    }
}

#[inline(always)]
fn activate(activation: Option<Gelu>, values: &mut [f32]) {
    match activation {
        None => {}
        Some(Gelu::Exact) => values.iter_mut().for_each(|x| *x *= normal(*x).0),
        Some(Gelu::Tanh) => values.iter_mut().for_each(|x| *x *= Gelu::by_tanh(*x).0),
    }
}

/// On the CPU, a tensor with one owner is not copied.
pub fn to_host<B: Backend>(values: Tensor<B, 2>) -> Vec<f32> {
    values.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}
