//! From an image's patches to a vector for each of its regions.

use burn::module::Param;
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use vcr_data::AnnotatedImage;

use super::config::TowerConfig;
use super::tower::Mlp;
use crate::layers::{LayerNorm, exact_product, linear};

/// `[regions, side × side]`: the share of each patch that each region covers.
pub fn coverage(image: &AnnotatedImage, side: usize) -> Vec<f32> {
    let along = |[start, end]: [f32; 2], pixels: u32| {
        // An empty box counts as one pixel.
        let start = start.min(pixels as f32 - 1.0).max(0.0);
        let [start, end] = [start, end.max(start + 1.0)].map(|at| at * side as f32 / pixels as f32);
        (0..side).map(move |cell| (end.min(cell as f32 + 1.0) - start.max(cell as f32)).max(0.0))
    };
    let (width, height) = image.pixels.dimensions();
    let shares = |&[x1, y1, x2, y2]: &[f32; 4]| {
        along([y1, y2], height)
            .flat_map(move |rows| along([x1, x2], width).map(move |columns| rows * columns))
    };
    image.regions.iter().flat_map(shares).collect()
}

/// SigLIP's head: one learnt query attends to the patches.
#[derive(Module, Debug)]
pub struct AttentionPool<B: Backend> {
    probe: Param<Tensor<B, 3>>,
    /// To queries, keys and values.
    projection: Linear<B>,
    attended: Linear<B>,
    norm: LayerNorm<B>,
    mlp: Mlp<B>,
    heads: usize,
}

impl<B: Backend> AttentionPool<B> {
    pub fn new(config: &TowerConfig, device: &B::Device) -> Self {
        let width = config.hidden_size;
        Self {
            probe: Initializer::Zeros.init([1, 1, width], device),
            projection: LinearConfig::new(width, 3 * width).init(device),
            attended: LinearConfig::new(width, width).init(device),
            norm: LayerNorm::new(width, config.epsilon(), device),
            mlp: Mlp::new(config, device),
            heads: config.num_attention_heads,
        }
    }

    /// Adding the logarithm of a region's coverage to the logits keeps its vector in the text's
    /// space, and leaves that of the whole image as SigLIP has it.
    ///
    /// # Shapes
    ///
    /// - patches: `[patches, width]`
    /// - coverage: `[regions, patches]`
    /// - output: `[regions, width]`
    pub fn forward(&self, patches: Tensor<B, 2>, coverage: Tensor<B, 2>) -> Tensor<B, 2> {
        let ([count, width], regions) = (patches.dims(), coverage.dims()[0]);
        let projected = linear(
            &self.projection,
            Tensor::cat(vec![patches, self.probe.val().squeeze_dim(0)], 0),
        );
        let by_head = |part: usize, first, rows| {
            let part = projected.clone().narrow(0, first, rows).narrow(1, part * width, width);
            part.reshape([rows, self.heads, width / self.heads]).swap_dims(0, 1)
        };
        let query = by_head(0, count, 1) / ((width / self.heads) as f64).sqrt();
        let logits = exact_product(query, by_head(1, 0, count).transpose());
        let weights = softmax(logits + coverage.clamp_min(1e-30).log().unsqueeze(), 2);
        let context = exact_product(weights, by_head(2, 0, count)).swap_dims(0, 1);
        let pooled = linear(&self.attended, context.reshape([regions, width]));
        self.mlp.forward(self.norm.forward(pooled.clone())) + pooled
    }
}
