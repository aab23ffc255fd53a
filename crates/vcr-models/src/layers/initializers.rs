//! Initial weights that Burn's initialisers lack.

use burn::module::{Param, ParamId};
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;

/// Xavier's uniform weights, and a bias of 0.
pub fn xavier<B: Backend>(inputs: usize, outputs: usize, device: &B::Device) -> Linear<B> {
    let config = LinearConfig::new(inputs, outputs).with_bias(false);
    let weights = config.with_initializer(Initializer::XavierUniform { gain: 1.0 }).init(device);
    Linear { bias: Some(Initializer::Zeros.init([outputs], device)), ..weights }
}

/// A layer that multiplies by `scale`. Like Burn's, its weight is made when it is first used.
pub fn identity<B: Backend>(width: usize, scale: f64, device: &B::Device) -> Linear<B> {
    let init = move |device: &B::Device, learns| {
        (Tensor::eye(width, device) * scale).set_require_grad(learns)
    };
    let weight =
        Param::uninitialized(ParamId::new(), init, device.clone(), true, [width; 2].into());
    Linear { weight, bias: None }
}

/// Orthonormal rows, of which there are at most as many as columns. Burn's initialiser takes a
/// tensor operation for each pair of rows.
pub fn orthogonal<B: Backend>(shape: [usize; 2], device: &B::Device) -> Param<Tensor<B, 2>> {
    let drawn = Tensor::<B, 2>::random(shape, Distribution::Normal(0.0, 1.0), device);
    let mut values: Vec<f32> = drawn.into_data().iter().collect();
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let mut rest = &mut values[..];
    while let Some(row) = rest.split_off_mut(..shape[1]) {
        let length = dot(row, row).sqrt();
        row.iter_mut().for_each(|value| *value /= length);
        for later in rest.chunks_mut(shape[1]) {
            let overlap = dot(later, row);
            later.iter_mut().zip(&*row).for_each(|(value, along)| *value -= overlap * along);
        }
    }
    Param::from_data(TensorData::new(values, shape), device)
}

#[cfg(test)]
mod tests {
    use burn::tensor::Tolerance;
    use burn_flex::Flex;

    use super::*;

    #[test]
    fn rows_are_orthonormal() {
        let device = Default::default();
        let rows = orthogonal::<Flex>([6, 24], &device).val();
        let (found, identity) =
            (rows.clone().matmul(rows.transpose()), Tensor::<Flex, 2>::eye(6, &device));
        found.into_data().assert_approx_eq::<f32>(&identity.into_data(), Tolerance::absolute(1e-5));
    }
}
