//! The image's tokens, and how the objects' boxes lie on them.

use burn::prelude::*;
use itertools::{iproduct, izip};
use vcr_data::batch::TaskInput;

use super::IMAGE_TOKENS;
use crate::encoders::{TokenGrid, box_coverage};
use crate::layers::exact_product;

/// Boxes are shares of the image, and the thinnest counts as one of so many.
const RESOLUTION: u32 = 1024;

pub struct Image<B: Backend> {
    /// `[batch, tokens, width]`, with zeros after an image that has fewer than another.
    pub tokens: Tensor<B, 3>,
    /// `[batch, objects, tokens]`: the share of each token that each object covers.
    coverage: Tensor<B, 3>,
}

/// The rows and columns of each question's picture.
pub fn tiles_of<B: Backend>(input: &TaskInput<B>) -> Vec<[usize; 2]> {
    input.image_grids.get(IMAGE_TOKENS).cloned().unwrap_or_else(|| vec![[1, 1]; input.dims()[0]])
}

impl<B: Backend> Image<B> {
    /// A model that is shown no image gets one tile of zeros.
    pub fn of(input: &TaskInput<B>, grid: TokenGrid, width: usize) -> Self {
        let ([batch, objects], device) = (input.objects.mask.dims(), input.device());
        let mut tokens = (input.image_inputs.get(IMAGE_TOKENS).cloned())
            .unwrap_or_else(|| Tensor::zeros([batch, grid.tokens([1, 1]), width], &device));
        let (most, tiles) = (tokens.dims()[1], tiles_of(input));
        let layouts = Vec::from_iter(tiles.iter().map(|&tiles| Layout { tiles, side: grid.side }));
        if input.objects.hidden.iter().any(Option::is_some) {
            let lists = izip!(&layouts, &input.objects.hidden, &input.objects.corners);
            let covered = lists.flat_map(|(layout, hidden, others)| {
                padded(hidden.map_or(Vec::new(), |own| layout.own_part(own, others)), most)
            });
            let covered = TensorData::new(covered.collect(), [batch, most, 1]);
            let counts = tiles.iter().map(|&own| grid.tokens(own) as f32).collect();
            let counts = Tensor::from_data(TensorData::new(counts, [batch, 1, 1]), &device);
            let mean = tokens.clone().sum_dim(1) / counts;
            tokens = tokens.clone() + Tensor::from_data(covered, &device) * (mean - tokens);
        }
        let shares = layouts.iter().zip(&input.objects.corners).flat_map(|(layout, boxes)| {
            let rows = boxes.iter().flat_map(|&corners| padded(layout.coverage(corners), most));
            padded(rows.collect(), objects * most)
        });
        let shares = TensorData::new(shares.collect(), [batch, objects, most]);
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

fn padded(mut values: Vec<f32>, length: usize) -> Vec<f32> {
    values.resize(length, 0.0);
    values
}

/// Where an image's tokens lie: those of any tiles row by row, and then those of the whole image.
struct Layout {
    /// Rows and columns.
    tiles: [usize; 2],
    /// Tokens per side of a tile.
    side: usize,
}

impl Layout {
    /// The share of each token that a box covers.
    fn coverage(&self, corners: [f32; 4]) -> Vec<f32> {
        let Self { tiles: [rows, columns], side } = *self;
        let (corners, size) = (corners.map(|at| at * RESOLUTION as f32), [RESOLUTION; 2]);
        let mut shares = Vec::new();
        if rows * columns > 1 {
            let all = Vec::from_iter(box_coverage(corners, size, [columns * side, rows * side]));
            let cells = iproduct!(0..rows, 0..columns, 0..side, 0..side);
            shares.extend(cells.map(|(row, column, y, x)| {
                all[(row * side + y) * columns * side + column * side + x]
            }));
        }
        shares.extend(box_coverage(corners, size, [side; 2]));
        shares
    }

    /// What goes with a `hidden` box. Much smaller ones stay, or hiding a table would hide its dishes,
    /// and the largest box would always seem to matter most.
    fn own_part(&self, hidden: [f32; 4], others: &[[f32; 4]]) -> Vec<f32> {
        let area = |[x1, y1, x2, y2]: [f32; 4]| (x2 - x1) * (y2 - y1);
        let mut shares = self.coverage(hidden);
        for &other in others.iter().filter(|&&other| 2.0 * area(other) < area(hidden)) {
            for (share, taken) in shares.iter_mut().zip(self.coverage(other)) {
                *share *= 1.0 - taken;
            }
        }
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_box_leaves_the_small_ones_on_it() {
        let (table, cup, twin) = ([0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 0.5, 0.5], [0.0, 0.0, 1.0, 0.9]);
        let layout = Layout { tiles: [1, 1], side: 2 };
        assert_eq!(layout.own_part(table, &[cup, twin]), [0.0, 1.0, 1.0, 1.0]);
        assert_eq!(layout.own_part(cup, &[table, twin]), [1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn a_box_lies_on_its_tile_and_on_the_whole_image() {
        let shares = Layout { tiles: [1, 2], side: 2 }.coverage([0.5, 0.5, 0.75, 1.0]);
        let [left, right, whole] = [[0.0; 4], [0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 0.5]];
        assert_eq!(shares, [left, right, whole].concat());
    }
}
