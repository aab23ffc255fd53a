//! RoIAlign as a matrix product. It follows torchvision with `aligned=False`.

use burn::prelude::*;

use crate::layers::exact_product;

/// Bins per side.
pub const BINS: usize = 7;

/// For each bin along one axis, the weight of each cell.
type Axis = Vec<Vec<f32>>;

/// Samples each bin once per cell that it spans, as `sampling_ratio=0` does.
///
/// # Shapes
///
/// - map: `[height, width, channels]`
/// - boxes: `[x1, y1, x2, y2]`, in cells of the map
/// - output: `[boxes, 7, 7, channels]`
pub fn roi_align<B: Backend>(map: Tensor<B, 3>, boxes: &[[f32; 4]]) -> Tensor<B, 4> {
    let [height, width, _] = map.dims();
    let grids = boxes.iter().map(|&[x1, y1, x2, y2]| {
        [
            axis_weights([y1, y2], height, BINS, f32::ceil),
            axis_weights([x1, x2], width, BINS, f32::ceil),
        ]
    });
    sample(map, grids)
}

/// Samples 14 × 14 bins once each, and returns them as `[4 × boxes, 7, 7, channels]`: a box's even
/// rows with its even and then its odd columns, and the same for its odd rows.
pub fn roi_align_interleaved<B: Backend>(map: Tensor<B, 3>, boxes: &[[f32; 4]]) -> Tensor<B, 4> {
    let [height, width, _] = map.dims();
    let half = |span, cells, first| {
        axis_weights(span, cells, 2 * BINS, |_| 1.0).into_iter().skip(first).step_by(2).collect()
    };
    let grids = boxes.iter().flat_map(|&[x1, y1, x2, y2]| {
        [0, 1, 2, 3].map(|grid| [half([y1, y2], height, grid / 2), half([x1, x2], width, grid % 2)])
    });
    sample(map, grids)
}

/// Bilinear sampling on a grid is separable.
fn sample<B: Backend>(map: Tensor<B, 3>, grids: impl Iterator<Item = [Axis; 2]>) -> Tensor<B, 4> {
    let [height, width, channels] = map.dims();
    let mut weights = Vec::new();
    for [rows, columns] in grids {
        for row in &rows {
            for column in &columns {
                weights.extend(row.iter().flat_map(|y| column.iter().map(move |x| y * x)));
            }
        }
    }
    let bins = weights.len() / (height * width);
    let weights =
        Tensor::from_data(TensorData::new(weights, [1, bins, height * width]), &map.device());
    exact_product(weights, map.reshape([1, height * width, channels])).reshape([
        bins / (BINS * BINS),
        BINS,
        BINS,
        channels,
    ])
}

/// `samples` says how often a bin of some size is sampled.
fn axis_weights(
    [start, end]: [f32; 2],
    cells: usize,
    bins: usize,
    samples: fn(f32) -> f32,
) -> Axis {
    let bin_size = (end - start).max(1.0) / bins as f32;
    let samples = samples(bin_size);
    let weights = |bin: usize| {
        let mut weights = vec![0.0; cells];
        for sample in 0..samples as usize {
            let at = start + bin_size * (bin as f32 + (sample as f32 + 0.5) / samples);
            if (-1.0..=cells as f32).contains(&at) {
                let at = at.clamp(0.0, (cells - 1) as f32);
                weights[at as usize] += (1.0 - at.fract()) / samples;
                weights[(at as usize + 1).min(cells - 1)] += at.fract() / samples;
            }
        }
        weights
    };
    (0..bins).map(weights).collect()
}
