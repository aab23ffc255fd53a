//! Frozen convolution and pooling on `[images, height, width, channels]`.

use std::sync::Arc;

use burn::prelude::*;
use fused_ops::Target;

use crate::kernels::{self, Convolve, Filter, Grid, Layer, MaxPool};

/// A convolution of odd side, padded by half of it. Nothing flows back through it.
#[derive(Debug)]
pub struct Convolution<B: Backend> {
    /// The CPU kernel's form of the weights, and otherwise the weights and the bias as tensors.
    filter: Option<Arc<Filter>>,
    tensors: Vec<Tensor<B, 2>>,
    side: usize,
    stride: usize,
    outputs: usize,
}

impl<B: Backend> Convolution<B> {
    /// `weight` is `[outputs, inputs, side, side]`.
    pub fn new(weight: Tensor<B, 4>, bias: Tensor<B, 1>, stride: usize) -> Self {
        let [outputs, _, side, _] = weight.dims();
        let (weight, bias) = (weight.permute([2, 3, 1, 0]).flatten(0, 2), bias.unsqueeze());
        if kernels::target::<B>() != Some(Target::Cpu) {
            return Self { filter: None, tensors: vec![weight, bias], side, stride, outputs };
        }
        let [weight, bias] = [weight, bias].map(|values| values.into_data().iter().collect());
        let filter = Some(Arc::new(Filter::new(weight, bias, side, stride)));
        Self { filter, tensors: Vec::new(), side, stride, outputs }
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Whether each call keeps to one thread, so that a caller should run several at once.
    pub fn is_serial(&self) -> bool {
        self.filter.is_some()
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
        let (&Self { side, stride, .. }, grid) = (self, grid_of(&input));
        let maps = [input].into_iter().chain(shortcut).map(|map| map.flatten(0, 2));
        let inputs = maps.chain(self.tensors.iter().cloned()).collect();
        let convolve = Convolve { grid, side, stride, is_rectified, filter: self.filter.clone() };
        on_grid(convolve.apply(inputs), grid.strided(stride))
    }
}

/// The most in each 3 × 3 window, at stride 2.
pub fn max_pool<B: Backend>(input: Tensor<B, 4>) -> Tensor<B, 4> {
    let grid = grid_of(&input);
    on_grid(MaxPool(grid).apply(vec![input.flatten(0, 2)]), grid.strided(2))
}

fn grid_of<B: Backend>(map: &Tensor<B, 4>) -> Grid {
    let [images, height, width, _] = map.dims();
    Grid([images, height, width])
}

fn on_grid<B: Backend>(rows: Tensor<B, 2>, Grid([images, height, width]): Grid) -> Tensor<B, 4> {
    let channels = rows.dims()[1];
    rows.reshape([images, height, width, channels])
}
