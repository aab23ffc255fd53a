//! The image's tokens, and how the objects' boxes lie on them.

use burn::prelude::*;
use itertools::izip;
use vcr_data::batch::TaskInput;

use super::family::{Family, Grid};
use super::{IMAGE_TOKENS, PIXELS};
use crate::layers::exact_product;

pub struct Image<B: Backend> {
    /// For each question, its tokens, and then the mean token within each object's box.
    pub table: Tensor<B, 2>,
    /// Those of a question, with zeros after an image that has fewer than another.
    pub tokens: usize,
    /// `[batch, objects, tokens]`: the share of each token that each object covers.
    coverage: Tensor<B, 3>,
    /// `[batch, objects, 1]`, in tokens.
    areas: Tensor<B, 3>,
}

/// Of each question's picture.
pub fn grids_of<B: Backend>(input: &TaskInput<B>) -> Vec<Grid> {
    let grids = [IMAGE_TOKENS, PIXELS].iter().find_map(|&name| input.image_grids.get(name));
    grids.cloned().unwrap_or_else(|| vec![[1, 1]; input.dims()[0]])
}

impl<B: Backend> Image<B> {
    /// `tokens` are `[batch, tokens, width]`. A model that is shown no image gets the smallest, of zeros.
    pub fn of(input: &TaskInput<B>, tokens: Option<Tensor<B, 3>>, family: &Family) -> Self {
        let ([batch, objects], device) = (input.objects.mask.dims(), input.device());
        let (layout, grids) = (&family.layout, grids_of(input));
        let blank = [batch, layout.tokens([1, 1]), family.tower.output_width()];
        let mut tokens = tokens.unwrap_or_else(|| Tensor::zeros(blank, &device));
        let most = tokens.dims()[1];
        if input.objects.hidden.iter().any(Option::is_some) {
            let lists = izip!(&grids, &input.objects.hidden, &input.objects.corners);
            let covered = lists.flat_map(|(&grid, hidden, others)| {
                let coverage = |corners| layout.coverage(grid, corners);
                padded(hidden.map_or(Vec::new(), |own| own_part(own, others, coverage)), most)
            });
            let covered = TensorData::new(covered.collect(), [batch, most, 1]);
            let counts = grids.iter().map(|&grid| layout.tokens(grid) as f32).collect();
            let counts = Tensor::from_data(TensorData::new(counts, [batch, 1, 1]), &device);
            let mean = tokens.clone().sum_dim(1) / counts;
            tokens = tokens.clone() + Tensor::from_data(covered, &device) * (mean - tokens);
        }
        let shares = grids.iter().zip(&input.objects.corners).flat_map(|(&grid, boxes)| {
            let rows =
                boxes.iter().flat_map(|&corners| padded(layout.coverage(grid, corners), most));
            padded(rows.collect(), objects * most)
        });
        let coverage =
            Tensor::from_data(TensorData::new(shares.collect(), [batch, objects, most]), &device);
        let areas = coverage.clone().sum_dim(2).clamp_min(1e-12);
        let pooled = exact_product(coverage.clone() / areas.clone(), tokens.clone());
        Self {
            table: Tensor::cat(vec![tokens, pooled], 1).flatten(0, 1),
            tokens: most,
            coverage,
            areas,
        }
    }

    /// Where the table has the row `at` of a question.
    pub fn row(&self, question: usize, at: usize) -> usize {
        question * (self.tokens + self.coverage.dims()[1]) + at
    }

    /// From attention on the tokens, `[batch, maps, tokens]`, to maps over the objects. An object's
    /// weight is the squared cosine between the attention and its box: the attention within it
    /// would favour large boxes, and its density small ones.
    pub fn on_objects(&self, attention: Tensor<B, 3>) -> Tensor<B, 3> {
        let attention = attention.clone() / attention.sum_dim(2);
        let within = exact_product(attention, self.coverage.clone().transpose());
        let weights = within.square() / self.areas.clone().transpose();
        weights.clone() / weights.sum_dim(2)
    }
}

fn padded(mut values: Vec<f32>, length: usize) -> Vec<f32> {
    values.resize(length, 0.0);
    values
}

/// What goes with a `hidden` box. Much smaller ones stay, or hiding a table would hide its dishes,
/// and the largest box would always seem to matter most.
fn own_part(
    hidden: [f32; 4],
    others: &[[f32; 4]],
    coverage: impl Fn([f32; 4]) -> Vec<f32>,
) -> Vec<f32> {
    let area = |[x1, y1, x2, y2]: [f32; 4]| (x2 - x1) * (y2 - y1);
    let mut shares = coverage(hidden);
    for &other in others.iter().filter(|&&other| 2.0 * area(other) < area(hidden)) {
        for (share, taken) in shares.iter_mut().zip(coverage(other)) {
            *share *= 1.0 - taken;
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::super::family::coverage_of;
    use super::*;

    #[test]
    fn a_hidden_box_leaves_the_small_ones_on_it() {
        let (table, cup, twin) = ([0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 0.5, 0.5], [0.0, 0.0, 1.0, 0.9]);
        let coverage = |corners| coverage_of(corners, [2, 2]);
        assert_eq!(own_part(table, &[cup, twin], coverage), [0.0, 1.0, 1.0, 1.0]);
        assert_eq!(own_part(cup, &[table, twin], coverage), [1.0, 0.0, 0.0, 0.0]);
    }
}
