//! Frozen convolution and pooling, on maps that have a row of channels for each pixel.

use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::module::{conv2d, max_pool2d};
use burn::tensor::ops::ConvOptions;
use fused_ops::{Layout, Matrix, Operation, Outputs, Target};

use super::{Filter, Layer, cpu, unpack};

/// Images, height and width of a map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid(pub [usize; 3]);

impl Grid {
    /// What a window of odd side gives, padded by half its side.
    pub fn strided(self, stride: usize) -> Self {
        let [images, height, width] = self.0;
        Self([images, height.div_ceil(stride), width.div_ceil(stride)])
    }

    pub(super) fn pixels(self) -> usize {
        self.0.iter().product()
    }

    fn channels_first<B: Backend>(self, rows: Tensor<B, 2>) -> Tensor<B, 4> {
        let ([images, height, width], channels) = (self.0, rows.dims()[1]);
        rows.reshape([images, height, width, channels]).permute([0, 3, 1, 2])
    }
}

fn channels_last<B: Backend>(map: Tensor<B, 4>) -> Tensor<B, 2> {
    map.permute([0, 2, 3, 1]).flatten(0, 2)
}

/// A convolution of odd side, padded by half of it. The inputs are the map and any shortcut, which
/// is added before the ReLU. Without a `filter`, the `[side² × inputs, outputs]` weights and a row
/// of biases follow them.
pub struct Convolve {
    pub grid: Grid,
    pub side: usize,
    pub stride: usize,
    pub is_rectified: bool,
    /// The weights as the CPU kernel wants them.
    pub filter: Option<Arc<Filter>>,
}

impl Layer<2> for Convolve {
    fn plain<B: Backend>(self, mut inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [weight, bias] = unpack(inputs.split_off(inputs.len() - 2));
        let (map, side, outputs) = (inputs.remove(0), self.side, bias.dims()[1]);
        let weight = weight.reshape([side, side, map.dims()[1], outputs]).permute([3, 2, 0, 1]);
        let options = ConvOptions::new([self.stride; 2], [side / 2; 2], [1; 2], 1);
        let bias = Some(bias.squeeze_dim(0));
        let mut output =
            channels_last(conv2d(self.grid.channels_first(map), weight, bias, options));
        if let Some(shortcut) = inputs.pop() {
            output = output + shortcut;
        }
        if self.is_rectified { relu(output) } else { output }
    }
}

impl Operation for Convolve {
    fn has_gradient(&self) -> bool {
        false
    }

    fn runs_on(&self, target: Target) -> bool {
        match target {
            Target::Cpu => self.filter.is_some(),
            Target::Gpu => super::runs_on(target),
        }
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        let (bias, dtype) = &inputs[inputs.len() - 1];
        vec![([self.grid.strided(self.stride).pixels(), bias[1]].into(), *dtype)]
    }

    fn cpu(self, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
        let (map, floor) = (inputs.remove(0), if self.is_rectified { 0.0 } else { f32::MIN });
        let filter = self.filter.expect("`runs_on` has seen it");
        Outputs::constant(vec![filter.apply(&map, self.grid, inputs.pop(), floor)])
    }

    kernels!(gpu convolution::convolve);
}

/// The most in each 3 × 3 window, at stride 2. Burn's own is the GPU's kernel.
pub struct MaxPool(pub Grid);

impl Layer<2> for MaxPool {
    fn plain<B: Backend>(self, mut inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let map = self.0.channels_first(inputs.remove(0));
        channels_last(max_pool2d(map, [3; 2], [2; 2], [1; 2], [1; 2], false))
    }
}

impl Operation for MaxPool {
    fn has_gradient(&self) -> bool {
        false
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([self.0.strided(2).pixels(), inputs[0].0[1]].into(), inputs[0].1)]
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        Outputs::constant(vec![cpu::convolution::max_pool(&inputs[0], self.0)])
    }
}
