//! RoIAlign as a matrix product. It follows torchvision with `aligned=False` and
//! `sampling_ratio=0`.

use burn::prelude::*;

/// Bins per side.
const BINS: usize = 7;

/// # Shapes
///
/// - map: `[height, width, channels]`
/// - boxes: `[x1, y1, x2, y2]`, in cells of the map
/// - output: `[boxes, 7, 7, channels]`
pub fn roi_align<B: Backend>(map: Tensor<B, 3>, boxes: &[[f32; 4]]) -> Tensor<B, 4> {
    let [height, width, channels] = map.dims();
    let mut weights = Vec::with_capacity(boxes.len() * BINS * BINS * height * width);
    for &[x1, y1, x2, y2] in boxes {
        // Bilinear sampling on a grid is separable.
        let (rows, columns) = (axis_weights(y1, y2, height), axis_weights(x1, x2, width));
        for row in &rows {
            for column in &columns {
                weights.extend(row.iter().flat_map(|y| column.iter().map(move |x| y * x)));
            }
        }
    }
    let weights = TensorData::new(weights, [boxes.len() * BINS * BINS, height * width]);
    (Tensor::<B, 2>::from_data(weights, &map.device()))
        .matmul(map.reshape([height * width, channels]))
        .reshape([boxes.len(), BINS, BINS, channels])
}

/// For each bin along one axis, the weight of each cell.
fn axis_weights(start: f32, end: f32, cells: usize) -> [Vec<f32>; BINS] {
    let bin_size = (end - start).max(1.0) / BINS as f32;
    let samples = bin_size.ceil();
    std::array::from_fn(|bin| {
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
    })
}
