//! Layers that treat each row alone: a kernel where there is one, and otherwise the plain form.

use burn::module::Param;
use burn::nn::{Dropout, Linear};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;

use super::fused::{self, Mask};
use super::product;

pub fn linear<B: Backend>(layer: &Linear<B>, input: Tensor<B, 2>) -> Tensor<B, 2> {
    affine(input, layer.weight.val(), layer.bias.as_ref().map(Param::val))
}

/// `input · weight + bias`
pub fn affine<B: Backend>(
    input: Tensor<B, 2>,
    weight: Tensor<B, 2>,
    bias: Option<Tensor<B, 1>>,
) -> Tensor<B, 2> {
    if fused::is_available::<B>() {
        let bias = bias.unwrap_or_else(|| Tensor::zeros([weight.dims()[1]], &weight.device()));
        return fused::run([input, weight, bias.unsqueeze()], fused::affine);
    }
    bias.into_iter().fold(product(input, weight), |sum, bias| sum + bias.unsqueeze())
}

pub fn gelu<B: Backend>(input: Tensor<B, 2>) -> Tensor<B, 2> {
    match fused::is_available::<B>() {
        true => fused::run([input], fused::gelu),
        false => plain_gelu(input),
    }
}

/// On a GPU, Burn's GELU takes its gradient from the tanh approximation, which is off by 1e-3.
fn plain_gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    ((x.clone() * std::f64::consts::FRAC_1_SQRT_2).erf() * 0.5 + 0.5) * x
}

/// Whether `layer` drops anything: only in training.
pub fn is_active<B: Backend>(layer: &Dropout, device: &B::Device) -> bool {
    B::ad_enabled(device) && layer.prob > 0.0
}

pub fn dropout<B: Backend>(layer: &Dropout, input: Tensor<B, 2>) -> Tensor<B, 2> {
    match fused::is_available::<B>() && is_active::<B>(layer, &input.device()) {
        true => fused::run([input], |input| fused::dropout(input, Mask::draw(layer.prob))),
        false => layer.forward(input),
    }
}

/// Burn's own hides its ε from a kernel. `burn-store` knows this one by the same names.
#[derive(Module, Debug)]
pub struct LayerNorm<B: Backend> {
    gamma: Param<Tensor<B, 1>>,
    beta: Param<Tensor<B, 1>>,
    epsilon: f64,
}

impl<B: Backend> LayerNorm<B> {
    pub fn new(width: usize, epsilon: f64, device: &B::Device) -> Self {
        let gamma = Param::from_tensor(Tensor::ones([width], device));
        Self { gamma, beta: Param::from_tensor(Tensor::zeros([width], device)), epsilon }
    }

    pub fn with_gain(self, gain: f64) -> Self {
        Self { gamma: Param::from_tensor(self.gamma.val().full_like(gain)), ..self }
    }

    pub fn forward(&self, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let inputs = [input, self.gamma.val().unsqueeze(), self.beta.val().unsqueeze()];
        match fused::is_available::<B>() {
            true => fused::run(inputs, |inputs| fused::layer_norm(inputs, self.epsilon as f32)),
            false => plain_layer_norm(inputs, self.epsilon),
        }
    }
}

fn plain_layer_norm<B: Backend>(
    [input, gain, shift]: [Tensor<B, 2>; 3],
    epsilon: f64,
) -> Tensor<B, 2> {
    let [gain, shift] = [gain, shift].map(|row| row.squeeze_dim::<1>(0).into_primitive().tensor());
    let output = B::layer_norm(input.into_primitive().tensor(), gain, Some(shift), epsilon);
    Tensor::from_primitive(TensorPrimitive::Float(output))
}

#[cfg(test)]
mod tests {
    use super::super::fused::testing::{Cpu, assert_same};
    use super::*;

    /// The second spans several of a kernel's chunks.
    const SHAPES: [[usize; 2]; 2] = [[3, 5], [2000, 37]];

    #[test]
    fn kernels_equal_their_plain_forms() {
        assert!(fused::is_available::<Cpu>());
        for shape @ [_, width] in SHAPES {
            assert_same(
                [shape, [width, 70], [1, 70]],
                |[x, weight, bias]| affine(x, weight, Some(bias.squeeze_dim(0))),
                |[x, weight, bias]| x.matmul(weight) + bias,
            );
            assert_same([shape], |[x]| gelu(x * 6.0), |[x]| plain_gelu(x * 6.0));
            assert_same(
                [shape, [1, width], [1, width]],
                |inputs| fused::run(inputs, |inputs| fused::layer_norm(inputs, 0.01)),
                |inputs| plain_layer_norm(inputs, 0.01),
            );
            let masked = |x| fused::run([x], |x| fused::dropout(x, Mask::new([1, 2], 0.3)));
            assert_same([shape], |[x]| masked(x), |[x]| masked(x.ones_like()) * x);
        }
    }
}
