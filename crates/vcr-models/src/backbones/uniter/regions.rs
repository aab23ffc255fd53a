//! UNITER's embedding of a region.

use burn::nn::Linear;
use burn::prelude::*;
use vcr_data::batch::Objects;

use crate::layers::{BertConfig, LayerNorm, exact_linear, linear};

/// x1, y1, x2, y2, width, height and area.
const GEOMETRY: usize = 7;

#[derive(Module, Debug)]
pub struct RegionEmbeddings<B: Backend> {
    img_linear: Linear<B>,
    img_layer_norm: LayerNorm<B>,
    pos_linear: Linear<B>,
    pos_layer_norm: LayerNorm<B>,
    norm: LayerNorm<B>,
}

impl<B: Backend> RegionEmbeddings<B> {
    pub fn new(config: &BertConfig, feature_width: usize, device: &B::Device) -> Self {
        let width = config.hidden_size;
        Self {
            img_linear: config.linear(feature_width, width, device),
            img_layer_norm: config.layer_norm(width, device),
            pos_linear: config.linear(GEOMETRY, width, device),
            pos_layer_norm: config.layer_norm(width, device),
            norm: config.layer_norm(width, device),
        }
    }

    /// Embeds each region once for all of its question's candidates, before dropout.
    ///
    /// # Shapes
    ///
    /// - type_embedding, output: `[batch × objects, width]`
    pub fn forward(&self, objects: &Objects<B>, type_embedding: Tensor<B, 2>) -> Tensor<B, 2> {
        let corners = objects.boxes.clone().flatten::<2>(0, 1);
        let size = corners.clone().narrow(1, 2, 2) - corners.clone().narrow(1, 0, 2);
        let area = size.clone().narrow(1, 0, 1) * size.clone().narrow(1, 1, 1);
        let place = exact_linear(&self.pos_linear, Tensor::cat(vec![corners, size, area], 1));
        let look = linear(&self.img_linear, objects.features.clone().flatten::<2>(0, 1));
        self.norm.forward(
            self.img_layer_norm.forward(look) + self.pos_layer_norm.forward(place) + type_embedding,
        )
    }
}
