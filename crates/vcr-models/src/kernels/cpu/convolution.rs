//! Frozen convolutions on channels-last maps. Each runs on one thread, since images are many.

use std::array::from_fn;

use fused_ops::Matrix;
use pulp::Arch;

use super::product::View;
use crate::kernels::Grid;

/// Pixels or tiles per product: enough to repay reading the weights, few enough for the cache.
const ROWS_PER_PRODUCT: usize = 576;
const LANES: usize = 16;
type Lanes = [f32; LANES];

impl Grid {
    fn place(self, row: usize) -> [usize; 3] {
        let [_, height, width] = self.0;
        [row / (height * width), row / width % height, row % width]
    }

    /// The row of a pixel whose coordinates are too large by `margin`; none for padding.
    fn row(self, [image, y, x]: [usize; 3], margin: usize) -> Option<usize> {
        let ([_, height, width], y, x) = (self.0, y.checked_sub(margin)?, x.checked_sub(margin)?);
        (y < height && x < width).then_some((image * height + y) * width + x)
    }
}

#[derive(Debug)]
pub struct Filter {
    side: usize,
    stride: usize,
    /// `[taps, inputs, outputs]`, or 16 transformed taps for Winograd's method.
    weights: Vec<f32>,
    bias: Vec<f32>,
    is_winograd: bool,
}

impl Filter {
    /// `weights` is `[side, side, inputs, outputs]`.
    pub fn new(mut weights: Vec<f32>, bias: Vec<f32>, side: usize, stride: usize) -> Self {
        let tap = weights.len() / (side * side);
        let channels = [tap / bias.len(), bias.len()];
        let is_winograd = (side, stride) == (3, 1) && channels.iter().all(|n| n % LANES == 0);
        if is_winograd {
            let spread = |[a, b, c]: [f32; 3]| [a, (a + b + c) / 2.0, (a - b + c) / 2.0, c];
            let plain = std::mem::replace(&mut weights, vec![0.0; 16 * tap]);
            for at in 0..tap {
                let taps = from_fn(|y| from_fn(|x| plain[(3 * y + x) * tap + at]));
                for (index, &value) in both_ways(taps, spread).as_flattened().iter().enumerate() {
                    weights[index * tap + at] = value;
                }
            }
        }
        Self { side, stride, weights, bias, is_winograd }
    }

    /// `max(floor, convolution + bias + shortcut)`
    pub fn apply(
        &self,
        input: &Matrix,
        grid: Grid,
        shortcut: Option<Matrix>,
        floor: f32,
    ) -> Matrix {
        let pixels = grid.strided(self.stride).pixels();
        let mut output = shortcut.unwrap_or_else(|| Matrix::zeros(pixels, self.bias.len()));
        Arch::new().dispatch(
            #[inline(always)]
            || {
                if self.is_winograd {
                    self.by_tiles(input, grid, output.values_mut(), floor)
                } else {
                    self.by_patches(input, grid, output.values_mut(), floor)
                }
            },
        );
        output
    }

    #[inline(always)]
    fn by_patches(&self, input: &Matrix, grid: Grid, output: &mut [f32], floor: f32) {
        let (&Self { side, stride, .. }, inputs, outputs) =
            (self, input.columns(), self.bias.len());
        let (values, width, mut patches) = (input.values(), side * side * inputs, Vec::new());
        for (index, sums) in output.chunks_mut(ROWS_PER_PRODUCT * outputs).enumerate() {
            let (first, rows) = (index * ROWS_PER_PRODUCT, sums.len() / outputs);
            let patches = if (side, stride) == (1, 1) {
                &values[first * inputs..][..rows * inputs]
            } else {
                patches.clear();
                for [image, y, x] in (first..first + rows).map(|at| grid.strided(stride).place(at))
                {
                    for y in y * stride..y * stride + side {
                        let row = |tap| grid.row([image, y, x * stride + tap], side / 2);
                        if let Some((left, _)) = row(0).zip(row(side - 1)) {
                            patches.extend_from_slice(&values[left * inputs..][..side * inputs]);
                            continue;
                        }
                        for tap in 0..side {
                            match row(tap) {
                                Some(row) => patches.extend_from_slice(input.row(row)),
                                None => patches.resize(patches.len() + inputs, 0.0),
                            }
                        }
                    }
                }
                &patches[..]
            };
            View::new(patches, width).add_product_alone(View::new(&self.weights, outputs), sums);
            for sums in sums.chunks_mut(outputs) {
                for (sum, bias) in sums.iter_mut().zip(&self.bias) {
                    *sum = at_least(floor, *sum + bias);
                }
            }
        }
    }

    /// Winograd's F(2 × 2, 3 × 3), after Lavin and Gray (2016): 16 products per tile, not 36.
    #[inline(always)]
    fn by_tiles(&self, input: &Matrix, grid: Grid, output: &mut [f32], floor: f32) {
        let (tiles, inputs, outputs) = (grid.strided(2), input.columns(), self.bias.len());
        let (padding, bias) = (vec![0.0; inputs], self.bias.as_chunks::<LANES>().0);
        let (output, mut spread) = (output.as_chunks_mut::<LANES>().0, Vec::new());
        let mut products = Vec::new();
        for first in (0..tiles.pixels()).step_by(ROWS_PER_PRODUCT) {
            let count = ROWS_PER_PRODUCT.min(tiles.pixels() - first);
            // A spare line keeps the 16 planes out of each other's cache sets.
            let [plane, product_plane] = [inputs, outputs].map(|width| count * width / LANES + 1);
            spread.resize(16 * plane, [0.0; LANES]);
            for tile in 0..count {
                let [image, y, x] = tiles.place(first + tile);
                let pixel = |down, right| grid.row([image, 2 * y + down, 2 * x + right], 1);
                let lanes =
                    |row: Option<_>| row.map_or(&padding[..], |r| input.row(r)).as_chunks().0;
                let pixels: [[&[Lanes]; 4]; 4] = from_fn(|y| from_fn(|x| lanes(pixel(y, x))));
                for group in 0..inputs / LANES {
                    let found = both_ways(
                        from_fn(|y| from_fn(|x| pixels[y][x][group])),
                        #[inline(always)]
                        |[a, b, c, d]| [minus(a, c), plus(b, c), minus(c, b), minus(b, d)],
                    );
                    for (index, lanes) in found.as_flattened().iter().enumerate() {
                        spread[index * plane + tile * inputs / LANES + group] = *lanes;
                    }
                }
            }

            products.clear();
            products.resize(16 * product_plane, [0.0; LANES]);
            let planes = spread.chunks(plane).zip(products.chunks_mut(product_plane));
            for ((spread, sums), weights) in planes.zip(self.weights.chunks(inputs * outputs)) {
                View::new(&spread.as_flattened()[..count * inputs], inputs).add_product_alone(
                    View::new(weights, outputs),
                    &mut sums.as_flattened_mut()[..count * outputs],
                );
            }

            for tile in 0..count {
                let [image, y, x] = tiles.place(first + tile);
                let rows: [_; 4] =
                    from_fn(|at| grid.row([image, 2 * y + at / 2, 2 * x + at % 2], 0));
                for (group, &shift) in bias.iter().enumerate() {
                    let at = tile * bias.len() + group;
                    let found = both_ways(
                        from_fn(|y| from_fn(|x| products[(4 * y + x) * product_plane + at])),
                        #[inline(always)]
                        |[a, b, c, d]| [plus(plus(a, b), c), minus(minus(b, c), d)],
                    );
                    for (&lanes, row) in found.as_flattened().iter().zip(rows) {
                        let Some(row) = row else { continue };
                        let sums = &mut output[row * bias.len() + group];
                        *sums = from_fn(|k| at_least(floor, sums[k] + lanes[k] + shift[k]));
                    }
                }
            }
        }
    }
}

/// The most in each 3 × 3 window, at stride 2.
pub fn max_pool(input: &Matrix, grid: Grid) -> Matrix {
    let (pooled, channels) = (grid.strided(2), input.columns());
    let mut output = vec![f32::NEG_INFINITY; pooled.pixels() * channels];
    for (row, most) in output.chunks_mut(channels).enumerate() {
        let [image, y, x] = pooled.place(row);
        for row in (0..9).filter_map(|at| grid.row([image, 2 * y + at / 3, 2 * x + at % 3], 1)) {
            most.iter_mut().zip(input.row(row)).for_each(|(most, &x)| *most = at_least(*most, x));
        }
    }
    Matrix::new(output, channels)
}

/// Unlike `max`, this keeps a NaN, so that broken weights are noticed.
#[inline(always)]
fn at_least(floor: f32, value: f32) -> f32 {
    if value < floor { floor } else { value }
}

/// Transforms each row of a square, and then each column.
#[inline(always)]
fn both_ways<T: Copy, const N: usize, const M: usize>(
    square: [[T; N]; N],
    transform: impl Fn([T; N]) -> [T; M],
) -> [[T; M]; M] {
    let (mut columns, mut result) = ([square[0]; M], [[square[0][0]; M]; M]);
    for (y, row) in square.into_iter().enumerate() {
        columns.iter_mut().zip(transform(row)).for_each(|(column, value)| column[y] = value);
    }
    for (x, column) in columns.into_iter().enumerate() {
        result.iter_mut().zip(transform(column)).for_each(|(row, value)| row[x] = value);
    }
    result
}

#[inline(always)]
fn plus(left: Lanes, right: Lanes) -> Lanes {
    from_fn(|lane| left[lane] + right[lane])
}

#[inline(always)]
fn minus(left: Lanes, right: Lanes) -> Lanes {
    from_fn(|lane| left[lane] - right[lane])
}
