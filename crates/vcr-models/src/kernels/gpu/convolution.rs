//! Frozen convolutions as products of patches, so that they share the products' few kernels.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::dense::for_each_vector;
use super::product::product;
use super::{dims, splat, vector_size};
use crate::kernels::{Convolve, Grid, unpack};

pub fn convolve<R: CubeRuntime>(
    op: Convolve,
    mut inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let [weight, bias] = unpack(inputs.split_off(inputs.len() - 2));
    let sums = product(&patches(&op, inputs.remove(0)), &weight, DType::F32);
    let (shortcut, (count, cube, size)) = (inputs.first(), for_each_vector(&sums));
    finish_convolution::launch(
        &sums.client,
        count,
        cube,
        size,
        array(&sums),
        array(&bias),
        array(shortcut.unwrap_or(&bias)),
        shortcut.is_some(),
        op.is_rectified,
    );
    Outputs::constant(vec![sums])
}

/// A row for each pixel of the output, with the channels of each pixel in its window.
fn patches<R: CubeRuntime>(op: &Convolve, map: CubeTensor<R>) -> CubeTensor<R> {
    let &Convolve { grid: Grid([_, height, width]), side, stride, .. } = op;
    if (side, stride) == (1, 1) {
        return map;
    }
    let (channels, pixels) = (dims(&map)[1], op.grid.strided(stride).pixels());
    let (size, patches) =
        (vector_size(channels), empty(&map, [pixels, side * side * channels], DType::F32));
    let (count, cube) = grid(&map, patches.meta.num_elements() / size);
    let (from, to) = (array(&map), array(&patches));
    unfold::launch(
        &map.client,
        count,
        cube,
        size,
        from,
        to,
        height,
        width,
        channels / size,
        side,
        stride,
    );
    patches
}

#[cube(launch)]
fn unfold<N: Size>(
    map: &Array<Vector<f32, N>>,
    patches: &mut Array<Vector<f32, N>>,
    height: usize,
    width: usize,
    vectors: usize,
    #[comptime] side: usize,
    #[comptime] stride: usize,
) {
    if ABSOLUTE_POS >= patches.len() {
        terminate!();
    }
    let rows = (height + stride - 1) / stride;
    let columns = (width + stride - 1) / stride;
    let margin = comptime![side / 2];
    let tap = ABSOLUTE_POS / vectors % comptime![side * side];
    let pixel = ABSOLUTE_POS / vectors / comptime![side * side];
    // Both are too large by the margin.
    let y = pixel / columns % rows * stride + tap / side;
    let x = pixel % columns * stride + tap % side;
    let mut values = splat::<N>(0.0f32);
    if y >= margin && y < height + margin && x >= margin && x < width + margin {
        let source = (pixel / (rows * columns) * height + y - margin) * width + x - margin;
        values = map[source * vectors + ABSOLUTE_POS % vectors];
    }
    patches[ABSOLUTE_POS] = values;
}

#[cube(launch)]
fn finish_convolution<N: Size>(
    sums: &mut Array<Vector<f32, N>>,
    bias: &Array<Vector<f32, N>>,
    shortcut: &Array<Vector<f32, N>>,
    #[comptime] has_shortcut: bool,
    #[comptime] is_rectified: bool,
) {
    if ABSOLUTE_POS < sums.len() {
        let mut sum = sums[ABSOLUTE_POS] + bias[ABSOLUTE_POS % bias.len()];
        if has_shortcut {
            sum += shortcut[ABSOLUTE_POS];
        }
        if is_rectified {
            sum = max(sum, splat::<N>(0.0f32));
        }
        sums[ABSOLUTE_POS] = sum;
    }
}
