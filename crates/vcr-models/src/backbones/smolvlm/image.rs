//! The image's tokens, and how the objects' boxes lie on them.

use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::IMAGE_TOKENS;
use crate::encoders::box_coverage;
use crate::layers::exact_product;

/// Boxes are shares of the image, and the thinnest counts as one of so many.
const RESOLUTION: u32 = 1024;

pub struct Image<B: Backend> {
    /// `[batch, tokens, width]`
    pub tokens: Tensor<B, 3>,
    /// `[batch, objects, tokens]`: the share of each token that each object covers.
    coverage: Tensor<B, 3>,
}

impl<B: Backend> Image<B> {
    /// A model that is shown no image gets zeros.
    pub fn of(input: &TaskInput<B>, side: usize, width: usize) -> Self {
        let ([batch, objects], device) = (input.objects.mask.dims(), input.device());
        let mut tokens = (input.image_inputs.get(IMAGE_TOKENS).cloned())
            .unwrap_or_else(|| Tensor::zeros([batch, side * side, width], &device));
        if input.objects.hidden.iter().any(Option::is_some) {
            let lists = input.objects.hidden.iter().zip(&input.objects.corners);
            let covered =
                lists.flat_map(|(hidden, others)| own_part(*hidden, others, side)).collect();
            let covered =
                Tensor::from_data(TensorData::new(covered, [batch, 1, side * side]), &device);
            tokens =
                tokens.clone() + Tensor::transpose(covered) * (tokens.clone().mean_dim(1) - tokens);
        }
        let mut shares = Vec::new();
        for (number, boxes) in (1..).zip(&input.objects.corners) {
            shares.extend(boxes.iter().flat_map(|&corners| coverage(corners, side)));
            shares.resize(number * objects * side * side, 0.0);
        }
        let shares = TensorData::new(shares, [batch, objects, side * side]);
        Self { tokens, coverage: Tensor::from_data(shares, &device) }
    }

    /// `[batch, objects, 1]`, in tokens.
    fn areas(&self) -> Tensor<B, 3> {
        self.coverage.clone().sum_dim(2).clamp_min(1e-12)
    }

    /// `[batch, objects, width]`: the mean token within each box.
    pub fn pooled(&self) -> Tensor<B, 3> {
        exact_product(self.coverage.clone() / self.areas(), self.tokens.clone())
    }

    /// From attention on the tokens, `[batch, maps, tokens]`, to maps over the objects. An object's
    /// weight is the squared cosine between the attention and its box: the attention within it
    /// would favour large boxes, and its density small ones.
    pub fn on_objects(&self, attention: Tensor<B, 3>) -> Tensor<B, 3> {
        let attention = attention.clone() / attention.sum_dim(2);
        let within = exact_product(attention, self.coverage.clone().transpose());
        let weights = within.square() / self.areas().transpose();
        weights.clone() / weights.sum_dim(2)
    }
}

/// The share of each token that a box covers.
fn coverage(corners: [f32; 4], side: usize) -> Vec<f32> {
    box_coverage(corners.map(|at| at * RESOLUTION as f32), [RESOLUTION; 2], side).collect()
}

/// What goes with a `hidden` box. Much smaller ones stay, or hiding a table would hide its dishes, and
/// the largest box would always seem to matter most.
fn own_part(hidden: Option<[f32; 4]>, others: &[[f32; 4]], side: usize) -> Vec<f32> {
    let Some(hidden) = hidden else { return vec![0.0; side * side] };
    let area = |[x1, y1, x2, y2]: [f32; 4]| (x2 - x1) * (y2 - y1);
    let mut shares = coverage(hidden, side);
    for &other in others.iter().filter(|&&other| 2.0 * area(other) < area(hidden)) {
        for (share, taken) in shares.iter_mut().zip(coverage(other, side)) {
            *share *= 1.0 - taken;
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_box_leaves_the_small_ones_on_it() {
        let (table, cup, twin) = ([0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 0.5, 0.5], [0.0, 0.0, 1.0, 0.9]);
        assert_eq!(own_part(Some(table), &[cup, twin], 2), [0.0, 1.0, 1.0, 1.0]);
        assert_eq!(own_part(Some(cup), &[table, twin], 2), [1.0, 0.0, 0.0, 0.0]);
        assert_eq!(own_part(None, &[cup], 2), [0.0; 4]);
    }
}
