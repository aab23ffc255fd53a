//! From an image's patches to a vector for each of its regions.

use burn::prelude::*;
use burn::tensor::activation::softmax;
use vcr_data::AnnotatedImage;

use super::tower::{Mlp, Parts};
use crate::Result;
use crate::layers::{FrozenLinear, LayerNorm, exact_product, select_rows};

/// `[regions, side × side]`: the share of each patch that each region covers.
pub fn coverage(image: &AnnotatedImage, side: usize) -> Vec<f32> {
    let (width, height) = image.pixels.dimensions();
    image
        .regions
        .iter()
        .flat_map(|&corners| box_coverage(corners, [width, height], [side; 2]))
        .collect()
}

/// The same for one box, in an image of so many pixels and cells.
pub fn box_coverage(
    [x1, y1, x2, y2]: [f32; 4],
    [width, height]: [u32; 2],
    [across, down]: [usize; 2],
) -> impl Iterator<Item = f32> {
    let along = move |[start, end]: [f32; 2], pixels: u32, side: usize| {
        // An empty box counts as one pixel.
        let start = start.min(pixels as f32 - 1.0).max(0.0);
        let [start, end] = [start, end.max(start + 1.0)].map(|at| at * side as f32 / pixels as f32);
        (0..side).map(move |cell| (end.min(cell as f32 + 1.0) - start.max(cell as f32)).max(0.0))
    };
    along([y1, y2], height, down)
        .flat_map(move |rows| along([x1, x2], width, across).map(move |columns| rows * columns))
}

/// SigLIP's head: one learnt query attends to the patches.
#[derive(Debug)]
pub struct AttentionPool<B: Backend> {
    /// `[heads, 1, width / heads]`, scaled.
    query: Tensor<B, 3>,
    /// To queries, keys and values.
    projection: FrozenLinear<B>,
    attended: FrozenLinear<B>,
    norm: LayerNorm<B>,
    mlp: Mlp<B>,
}

impl<B: Backend> AttentionPool<B> {
    pub fn load(parts: Parts<B>) -> Result<Self> {
        let (width, heads) = (parts.config.hidden_size, parts.config.num_attention_heads);
        let projection = parts.linear("projection", [3 * width, width])?;
        let probe = parts.tensor("probe", [1, 1, width])?.squeeze_dim(0);
        let query =
            projection.forward(probe).narrow(1, 0, width).reshape([heads, 1, width / heads]);
        let head = Self {
            query: query / ((width / heads) as f64).sqrt(),
            projection,
            attended: parts.linear("attended", [width, width])?,
            norm: parts.norm("norm")?,
            mlp: parts.mlp()?,
        };
        parts.finish().map(|()| head)
    }

    /// Adding the logarithm of a region's coverage to the logits keeps its vector in the text's
    /// space, and leaves that of the whole image as SigLIP has it.
    ///
    /// # Shapes
    ///
    /// - patches: `[images × patches, width]`
    /// - coverage: `[images, most regions, patches]`
    /// - output: `[regions, width]`, for the rows of `coverage` that `real` names
    pub fn forward(
        &self,
        patches: Tensor<B, 2>,
        coverage: Tensor<B, 3>,
        real: &[usize],
    ) -> Tensor<B, 2> {
        let ([images, regions, count], [heads, _, size]) = (coverage.dims(), self.query.dims());
        let projected = self.projection.forward(patches).reshape([images, count, 3 * heads, size]);
        let [keys, values] =
            [1, 2].map(|part| projected.clone().narrow(2, part * heads, heads).swap_dims(1, 2));
        let logits = (keys * self.query.clone().unsqueeze()).sum_dim(3).swap_dims(2, 3);
        let weights = softmax(logits + coverage.clamp_min(1e-30).log().unsqueeze_dim(1), 3);
        let context = exact_product(weights.flatten(0, 1), values.flatten(0, 1));
        let context = context.reshape([images, heads, regions, size]).swap_dims(1, 2);
        let context = context.reshape([images * regions, heads * size]);
        let pooled = self.attended.forward(select_rows(context, real.iter().copied()));
        self.mlp.forward(self.norm.forward(pooled.clone())) + pooled
    }
}
