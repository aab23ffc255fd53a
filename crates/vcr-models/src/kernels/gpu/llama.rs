//! RMS norm, rotary positions and SwiGLU.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::constant::resident;
use super::dense::for_each_vector;
use super::{dims, most_lanes, splat, sum_lanes, vector_size, vector_size_of, widen};
use crate::kernels::{RmsNorm, Rotary, SwiGlu, unpack};

/// In place, so nothing else may hold `sums`.
pub fn add<R: CubeRuntime>(sums: CubeTensor<R>, other: &CubeTensor<R>) -> CubeTensor<R> {
    assert_eq!(sums.dtype, other.dtype);
    let (count, cube, size) = for_each_vector(&sums);
    add_all::launch(&sums.client, count, cube, size, array(&sums), array(other), sums.dtype.into());
    sums
}

#[cube(launch)]
fn add_all<F: Float, N: Size>(
    sums: &mut Array<Vector<F, N>>,
    other: &Array<Vector<F, N>>,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < sums.len() {
        let sum = widen::<F, N>(sums[ABSOLUTE_POS]) + widen::<F, N>(other[ABSOLUTE_POS]);
        sums[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

pub fn rms_norm<R: CubeRuntime>(
    norm: RmsNorm,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let [rows] = unpack(inputs);
    let gain = resident(&norm.gain, &rows, DType::F32);
    let launch = move |gradient: Option<&CubeTensor<R>>| {
        let (lanes, output) = (most_lanes(&rows), empty(&rows, dims(&rows), rows.dtype));
        let ([height, columns], width) = (dims(&rows), dims(&gain)[1]);
        let size = if width.is_multiple_of(8) { vector_size_of(&rows) } else { vector_size(width) };
        let (count, cube) = grid(&rows, height * columns / width * lanes);
        scale_rows::launch(
            &rows.client,
            count,
            cube,
            size,
            array(&rows),
            array(&gain),
            array(gradient.unwrap_or(&rows)),
            array(&output),
            width / size,
            columns / width,
            norm.epsilon,
            gradient.is_some(),
            lanes,
            rows.dtype.into(),
        );
        output
    };
    Outputs::new(launch(None), move |gradient, _| vec![Some(launch(Some(&gradient)))])
}

/// A group of lanes takes each of a row's `heads`, which has so many vectors.
#[cube(launch)]
fn scale_rows<F: Float, N: Size>(
    rows: &Array<Vector<F, N>>,
    gain: &Array<Vector<f32, N>>,
    gradient: &Array<Vector<F, N>>,
    output: &mut Array<Vector<F, N>>,
    head_vectors: usize,
    heads: usize,
    epsilon: f32,
    #[comptime] backwards: bool,
    #[comptime] lanes: usize,
    #[define(F)] _dtype: StorageType,
) {
    let first = ABSOLUTE_POS / lanes * head_vectors;
    let is_normed = ABSOLUTE_POS / lanes % heads * head_vectors < gain.len();
    let own_gain = select(is_normed, ABSOLUTE_POS / lanes % heads * head_vectors, 0usize);
    let lane = ABSOLUTE_POS % lanes;
    // Units past the last row stay, for their plane's sake, and get no columns.
    let vectors = select(first < rows.len(), head_vectors, 0usize);
    let width = f32::cast_from(head_vectors * N::value());

    let mut squares = splat::<N>(0.0f32);
    let mut products = splat::<N>(0.0f32);
    for column in range_stepped(lane, vectors, lanes) {
        let x = widen::<F, N>(rows[first + column]);
        squares += x * x;
        if backwards {
            products += x * widen::<F, N>(gradient[first + column]) * gain[own_gain + column];
        }
    }
    let scale = 1.0 / f32::sqrt(sum_lanes::<N>(squares, lanes) / width + epsilon);
    let slope = splat::<N>(sum_lanes::<N>(products, lanes) * scale * scale / width);

    for column in range_stepped(lane, vectors, lanes) {
        let x = widen::<F, N>(rows[first + column]);
        let mut found = x;
        if backwards {
            found = widen::<F, N>(gradient[first + column]);
        }
        if is_normed {
            found *= gain[own_gain + column];
            if backwards {
                found -= x * slope;
            }
            found *= splat::<N>(scale);
        }
        output[first + column] = Vector::cast_from(found);
    }
}

pub fn rotary<R: CubeRuntime>(
    rotary: Rotary,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let angles = resident(&rotary.angles, &inputs[0], DType::F32);
    let launch = move |input: &CubeTensor<R>, backwards: bool| {
        let [rows, width] = dims(&angles);
        let heads = if backwards { rotary.input_heads() } else { 3 * rotary.heads };
        let (size, output) =
            (vector_size(width / 2), empty(input, [rows, heads * width], input.dtype));
        let (count, cube) = grid(input, rows * heads * width / 2 / size);
        rotate::launch(
            &input.client,
            count,
            cube,
            size,
            array(input),
            array(&angles),
            array(&output),
            rotary.heads,
            rotary.group,
            width / 2 / size,
            backwards,
            input.dtype.into(),
        );
        output
    };
    Outputs::new(launch(&inputs[0], false), move |gradient, _| vec![Some(launch(&gradient, true))])
}

/// A unit takes a vector in each half of a head of the output. `half` counts those vectors.
#[cube(launch)]
fn rotate<F: Float, N: Size>(
    input: &Array<Vector<F, N>>,
    angles: &Array<Vector<f32, N>>,
    output: &mut Array<Vector<F, N>>,
    heads: usize,
    group: usize,
    half: usize,
    #[comptime] backwards: bool,
    #[define(F)] _dtype: StorageType,
) {
    if 2 * ABSOLUTE_POS >= output.len() {
        terminate!();
    }
    let (shared, copied) = (heads + 2 * heads / group, 3 * heads);
    let (input_heads, output_heads) =
        (if backwards { copied } else { shared }, if backwards { shared } else { copied });
    let column = ABSOLUTE_POS % half;
    let head = ABSOLUTE_POS / half % output_heads;
    let row = ABSOLUTE_POS / half / output_heads;
    let past = max(head, heads) - heads;
    let source = min(head, heads) + if backwards { past * group } else { past / group };
    let sources = if backwards { select(head < heads, 1usize, group) } else { 1usize.runtime() };

    let mut x = splat::<N>(0.0f32);
    let mut y = splat::<N>(0.0f32);
    for from in source..source + sources {
        let at = (row * input_heads + from) * 2 * half + column;
        x += widen::<F, N>(input[at]);
        y += widen::<F, N>(input[at + half]);
    }
    let mut cos = splat::<N>(1.0f32);
    let mut sin = splat::<N>(0.0f32);
    // Values are not turned.
    if max(head, source) < 2 * heads {
        cos = angles[row * 2 * half + column];
        sin = angles[row * 2 * half + half + column];
    }
    if backwards {
        sin *= splat::<N>(-1.0f32);
    }
    let at = (row * output_heads + head) * 2 * half + column;
    output[at] = Vector::cast_from(x * cos - y * sin);
    output[at + half] = Vector::cast_from(y * cos + x * sin);
}

pub fn swiglu<R: CubeRuntime>(_: SwiGlu, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let [input] = unpack(inputs);
    let launch = move |gradient: Option<&CubeTensor<R>>| {
        let ([rows, both], dtype) = (dims(&input), input.dtype);
        let output = empty(&input, [rows, if gradient.is_some() { both } else { both / 2 }], dtype);
        let size = vector_size_of(gradient.unwrap_or(&output));
        let (count, cube) = grid(&input, rows * both / 2 / size);
        gate::launch(
            &input.client,
            count,
            cube,
            size,
            array(&input),
            array(gradient.unwrap_or(&input)),
            array(&output),
            both / 2 / size,
            gradient.is_some(),
            dtype.into(),
        );
        output
    };
    Outputs::new(launch(None), move |gradient, _| vec![Some(launch(Some(&gradient)))])
}

/// `vectors` counts those of half a row.
#[cube(launch)]
fn gate<F: Float, N: Size>(
    input: &Array<Vector<F, N>>,
    gradient: &Array<Vector<F, N>>,
    output: &mut Array<Vector<F, N>>,
    vectors: usize,
    #[comptime] backwards: bool,
    #[define(F)] _dtype: StorageType,
) {
    if 2 * ABSOLUTE_POS < input.len() {
        let at = ABSOLUTE_POS / vectors * vectors + ABSOLUTE_POS;
        let (x, up) = (widen::<F, N>(input[at]), widen::<F, N>(input[at + vectors]));
        let one = splat::<N>(1.0f32);
        // A shader need not handle infinity.
        let share = one / (one + Vector::exp(min(splat::<N>(0.0f32) - x, splat::<N>(80.0f32))));
        if backwards {
            let upstream = widen::<F, N>(gradient[ABSOLUTE_POS]) * share;
            output[at] = Vector::cast_from(upstream * up * (one + x * (one - share)));
            output[at + vectors] = Vector::cast_from(upstream * x);
        } else {
            output[ABSOLUTE_POS] = Vector::cast_from(x * share * up);
        }
    }
}
