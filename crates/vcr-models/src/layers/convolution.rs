//! Frozen convolution and pooling on `[images, height, width, channels]`.

use burn::prelude::*;
use burn::tensor::module::{conv2d, max_pool2d};
use burn::tensor::ops::ConvOptions;

use super::fused::{self, Filter, Grid};

const TO_CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];
const TO_CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// A convolution of odd side, padded by half of it. Nothing flows back through it.
#[derive(Debug)]
pub struct Convolution<B: Backend> {
    form: Form<B>,
    stride: usize,
    outputs: usize,
}

#[derive(Debug)]
enum Form<B: Backend> {
    Fused(Filter),
    Plain { weight: Tensor<B, 4>, bias: Tensor<B, 1> },
}

impl<B: Backend> Convolution<B> {
    /// `weight` is `[outputs, inputs, side, side]`.
    pub fn new(weight: Tensor<B, 4>, bias: Tensor<B, 1>, stride: usize) -> Self {
        let [outputs, _, side, _] = weight.dims();
        let form = if fused::is_available::<B>() {
            let weights = weight.permute([2, 3, 1, 0]).into_data().iter().collect();
            Form::Fused(Filter::new(weights, bias.into_data().iter().collect(), side, stride))
        } else {
            Form::Plain { weight, bias }
        };
        Self { form, stride, outputs }
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Whether each call keeps to one thread, so that a caller should run several at once.
    pub fn is_serial(&self) -> bool {
        matches!(self.form, Form::Fused(_))
    }

    pub fn linear(&self, input: Tensor<B, 4>) -> Tensor<B, 4> {
        self.forward(input, None, false)
    }

    /// Adds any shortcut before the ReLU.
    pub fn rectified(&self, input: Tensor<B, 4>, shortcut: Option<Tensor<B, 4>>) -> Tensor<B, 4> {
        self.forward(input, shortcut, true)
    }

    fn forward(
        &self,
        input: Tensor<B, 4>,
        shortcut: Option<Tensor<B, 4>>,
        is_rectified: bool,
    ) -> Tensor<B, 4> {
        match &self.form {
            Form::Fused(filter) => {
                let (grid, floor) = (grid_of(&input), if is_rectified { 0.0 } else { f32::MIN });
                let shortcut = shortcut.map(|shortcut| fused::to_matrix(shortcut.flatten(0, 2)));
                let output = fused::frozen(input.flatten(0, 2), |input| {
                    filter.apply(&input, grid, shortcut, floor)
                });
                on_grid(output, grid.strided(self.stride))
            }
            Form::Plain { weight, bias } => {
                let options =
                    ConvOptions::new([self.stride; 2], [weight.dims()[2] / 2; 2], [1; 2], 1);
                let input = input.permute(TO_CHANNELS_FIRST);
                let output = conv2d(input, weight.clone(), Some(bias.clone()), options);
                let output =
                    shortcut.into_iter().fold(output.permute(TO_CHANNELS_LAST), Tensor::add);
                if is_rectified { burn::tensor::activation::relu(output) } else { output }
            }
        }
    }
}

/// The most in each 3 × 3 window, at stride 2.
pub fn max_pool<B: Backend>(input: Tensor<B, 4>) -> Tensor<B, 4> {
    if !fused::is_available::<B>() {
        return plain_max_pool(input);
    }
    let grid = grid_of(&input);
    let pooled = fused::frozen(input.flatten(0, 2), |input| fused::max_pool(&input, grid));
    on_grid(pooled, grid.strided(2))
}

fn plain_max_pool<B: Backend>(input: Tensor<B, 4>) -> Tensor<B, 4> {
    max_pool2d(input.permute(TO_CHANNELS_FIRST), [3; 2], [2; 2], [1; 2], [1; 2], false)
        .permute(TO_CHANNELS_LAST)
}

fn grid_of<B: Backend>(map: &Tensor<B, 4>) -> Grid {
    let [images, height, width, _] = map.dims();
    Grid([images, height, width])
}

fn on_grid<B: Backend>(rows: Tensor<B, 2>, Grid([images, height, width]): Grid) -> Tensor<B, 4> {
    let channels = rows.dims()[1];
    rows.reshape([images, height, width, channels])
}

#[cfg(test)]
mod tests {
    use burn::tensor::Tolerance;

    use super::fused::testing::{Cpu, numbers};
    use super::*;

    fn map(shape: [usize; 4], salt: usize) -> Tensor<Cpu, 4> {
        numbers([1, shape.iter().product()], salt).reshape(shape)
    }

    fn assert_close(found: Tensor<Cpu, 4>, expected: Tensor<Cpu, 4>) {
        found.into_data().assert_approx_eq::<f32>(&expected.into_data(), Tolerance::absolute(1e-3));
    }

    #[test]
    fn kernels_equal_their_plain_forms() {
        // The second map spans several products, and the first case takes Winograd's way.
        for [images, height, width] in [[3, 7, 7], [1, 47, 54]] {
            for [inputs, outputs, side, stride] in [
                [32, 48, 3, 1],
                [5, 3, 3, 1],
                [16, 16, 3, 2],
                [3, 4, 7, 2],
                [6, 5, 1, 1],
                [6, 5, 1, 2],
            ] {
                let weight = map([outputs, inputs, side, side], 0);
                let bias: Tensor<Cpu, 1> = numbers([1, outputs], 1).squeeze_dim(0);
                let fused = Convolution::new(weight.clone(), bias.clone(), stride);
                let plain = Convolution { form: Form::Plain { weight, bias }, stride, outputs };
                assert!(fused.is_serial());

                let input = map([images, height, width, inputs], 2);
                let expected = plain.linear(input.clone());
                let shortcut = Some(map(expected.dims(), 3));
                assert_close(fused.linear(input.clone()), expected);
                assert_close(
                    fused.rectified(input.clone(), shortcut.clone()),
                    plain.rectified(input.clone(), shortcut),
                );
                assert_close(max_pool(input.clone()), plain_max_pool(input));
            }
        }
    }
}
