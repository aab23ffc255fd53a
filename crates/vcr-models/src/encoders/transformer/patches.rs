//! From an image's pixels to a vector for each of its patches.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use rayon::prelude::*;

use super::config::TowerConfig;
use crate::Result;
use crate::layers::linear;
use crate::weights::Weights;

#[derive(Debug)]
pub struct Patches<B: Backend> {
    /// Pixels per side of a patch.
    pub size: usize,
    layer: Linear<B>,
}

impl<B: Backend> Patches<B> {
    pub fn load(weights: &Weights, config: &TowerConfig, device: &B::Device) -> Result<Self> {
        let (width, size) = (config.hidden_size, config.patch());
        let filters = weights.of_shape::<B, 4>("patches.weight", [width, 3, size, size], device)?;
        let layer = Linear {
            weight: Param::from_data(
                filters.permute([2, 3, 1, 0]).flatten::<2>(0, 2).into_data(),
                device,
            ),
            bias: Some(Param::from_tensor(weights.of_shape("patches.bias", [width], device)?)),
        };
        Ok(Self { size, layer: layer.no_grad() })
    }

    /// `[images, patches, width]`. `pixels` gives an image as `[side, side, 3]`, and any strip that
    /// is narrower than a patch is left out.
    pub fn forward<T: Sync>(
        &self,
        images: &[T],
        side: usize,
        pixels: impl Fn(&T) -> Vec<f32> + Sync,
    ) -> Tensor<B, 3> {
        let (size, grid, line) = (self.size, side / self.size, 3 * self.size);
        let cut_up = |image| {
            let mut rows = Vec::new();
            for band in pixels(image).chunks_exact(3 * side * size) {
                for column in 0..grid {
                    rows.extend(
                        band.chunks(3 * side).flat_map(|row| &row[column * line..][..line]),
                    );
                }
            }
            rows
        };
        let rows: Vec<f32> = images.par_iter().map(cut_up).collect::<Vec<_>>().concat();
        let rows = TensorData::new(rows, [images.len() * grid * grid, line * size]);
        let embedded = linear(&self.layer, Tensor::from_data(rows, &self.layer.weight.device()));
        embedded.reshape([images.len() as i32, (grid * grid) as i32, -1])
    }
}
