//! Products with frozen weights, and the low-rank updates beside them.

use std::ops::Range;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::cast;
use burn_cubecl::ops::numeric::mul;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::constant::resident;
use super::dense::{add_bias, for_each_vector, side_by_side};
use super::product::{product, transposed, weight_gradient};
use super::{dims, most_lanes, splat, sum_lanes, upload, vector_size, widen};
use crate::kernels::{Adapted, LogLikelihood, unpack};

/// The rows' type is that of the factors.
pub fn adapted<R: CubeRuntime>(
    layer: Adapted,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let Adapted { weight, bias, parts, scale, is_replayed, prepared, .. } = layer;
    let (mut output, dtype) = (inputs[0].clone(), inputs[0].dtype);
    if !is_replayed {
        let bias = bias.map(|bias| resident(&bias, &output, DType::F32));
        let weight = transposed(&resident(&weight, &output, dtype));
        output = add_bias(product(&output, &weight, dtype), bias.as_ref());
    }
    // It asks for the weight again, since that may be a copy which must not be kept.
    let through_weight = move |gradient: &CubeTensor<R>| {
        product(gradient, &resident(&weight, gradient, dtype), dtype)
    };
    if parts.is_empty() {
        return Outputs::new(output, move |gradient, _| vec![Some(through_weight(&gradient))]);
    }
    let [rows, down, up] = unpack(inputs);
    // With the parts' `B` along the diagonal of one matrix, one product serves them all.
    let (down, up) = prepared.get_or_make(|| {
        (side_by_side(vec![down], dtype), rearranged(&up, &parts, scale, dtype, true))
    });
    let low = product(&rows, &transposed(&down), dtype);
    if !is_replayed {
        output = add_low_rank(output, &low, &up);
    }

    Outputs::new(output, move |gradient, needed| {
        let of_low = product(&gradient, &transposed(&up), dtype);
        let of_up = weight_gradient(&low, &gradient);
        vec![
            needed[0].then(|| add_low_rank(through_weight(&gradient), &of_low, &down)),
            Some(weight_gradient(&of_low, &rows)),
            Some(rearranged(&of_up, &parts, scale, DType::F32, false)),
        ]
    })
}

/// Spreads `[rank, outputs]` along the diagonal of `[parts × rank, outputs]`, or takes it back.
fn rearranged<R: CubeRuntime>(
    matrix: &CubeTensor<R>,
    parts: &[Range<usize>],
    scale: f32,
    dtype: DType,
    spreads: bool,
) -> CubeTensor<R> {
    assert!(parts.len() <= 3);
    let [rows, width] = dims(matrix);
    let rank = if spreads { rows } else { rows / parts.len() };
    let output = empty(matrix, [if spreads { parts.len() * rank } else { rank }, width], dtype);
    let start = |part| parts.get(part).map_or(width, |part: &Range<usize>| part.start);
    let (count, cube) = grid(matrix, parts.len() * rank * width);
    move_blocks::launch(
        &matrix.client,
        count,
        cube,
        array(matrix),
        array(&output),
        rank,
        width,
        start(1),
        start(2),
        scale,
        spreads,
        dtype.into(),
    );
    output
}

#[cube(launch)]
fn move_blocks<F: Float>(
    input: &Array<f32>,
    output: &mut Array<F>,
    rank: usize,
    width: usize,
    second: usize,
    third: usize,
    scale: f32,
    #[comptime] spreads: bool,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < output.len() {
        let column = ABSOLUTE_POS % width;
        let part = usize::cast_from(column >= second) + usize::cast_from(column >= third);
        let block = rank * width;
        if spreads {
            let value = input[ABSOLUTE_POS % block] * scale;
            output[ABSOLUTE_POS] =
                F::cast_from(select(ABSOLUTE_POS / block == part, value, 0.0f32));
        } else {
            output[ABSOLUTE_POS] = F::cast_from(input[part * block + ABSOLUTE_POS] * scale);
        }
    }
}

/// `sums += left · right`, in place. The sums are too short for the tensor cores to pay.
fn add_low_rank<R: CubeRuntime>(
    sums: CubeTensor<R>,
    left: &CubeTensor<R>,
    right: &CubeTensor<R>,
) -> CubeTensor<R> {
    let (count, cube, size) = for_each_vector(&sums);
    add_short_sums::launch(
        &sums.client,
        count,
        cube,
        size,
        array(&sums),
        array(left),
        array(right),
        dims(left)[1],
        sums.dtype.into(),
    );
    sums
}

#[cube(launch)]
fn add_short_sums<F: Float, N: Size>(
    sums: &mut Array<Vector<F, N>>,
    left: &Array<F>,
    right: &Array<Vector<F, N>>,
    terms: usize,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < sums.len() {
        let vectors = right.len() / terms;
        let (row, column) = (ABSOLUTE_POS / vectors, ABSOLUTE_POS % vectors);
        let mut sum = widen::<F, N>(sums[ABSOLUTE_POS]);
        for term in 0..terms {
            let factor = splat::<N>(f32::cast_from(left[row * terms + term]));
            sum += factor * widen::<F, N>(right[term * vectors + column]);
        }
        sums[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

pub fn log_likelihood<R: CubeRuntime>(
    head: LogLikelihood,
    mut inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let LogLikelihood { weight, targets, factors, is_training } = head;
    let rows = cast(inputs.remove(0), factors);
    let weight = resident(&weight, &rows, factors);
    let logits = product(&rows, &transposed(&weight), DType::F32);
    let ([height, tokens], lanes) = (dims(&logits), most_lanes(&rows));
    let output = empty(&rows, [height, 1], DType::F32);
    let of_logits = empty(&rows, if is_training { [height, tokens] } else { [1, 4] }, factors);
    let (count, cube) = grid(&rows, height * lanes);
    log_softmax_at::launch(
        &rows.client,
        count,
        cube,
        vector_size(tokens),
        array(&logits),
        array(&upload(&rows, &targets)),
        array(&output),
        array(&of_logits),
        is_training,
        lanes,
        factors.into(),
    );
    if !is_training {
        return Outputs::constant(vec![output]);
    }
    let slopes = product(&of_logits, &weight, DType::F32);
    Outputs::new(output, move |gradient, _| vec![Some(mul(slopes, gradient))])
}

/// A group of lanes takes each row.
#[cube(launch)]
fn log_softmax_at<F: Float, N: Size>(
    logits: &Array<Vector<f32, N>>,
    targets: &Array<u32>,
    output: &mut Array<f32>,
    of_logits: &mut Array<Vector<F, N>>,
    #[comptime] has_gradient: bool,
    #[comptime] lanes: usize,
    #[define(F)] _dtype: StorageType,
) {
    // Units past the last row stay, for their plane's sake, and get no columns.
    let is_real = ABSOLUTE_POS / lanes < output.len();
    let row = select(is_real, ABSOLUTE_POS / lanes, 0usize);
    let lane = ABSOLUTE_POS % lanes;
    let vectors = select(is_real, logits.len() / output.len(), 0usize);
    let first = row * vectors;
    let wanted = targets[row] as usize;

    let mut largest = splat::<N>(-1.0e30f32);
    for column in range_stepped(lane, vectors, lanes) {
        largest = max(largest, logits[first + column]);
    }
    let mut most = largest[0];
    #[unroll]
    for index in 1..N::value() {
        most = max(most, largest[index]);
    }
    #[unroll]
    for step in 0..comptime![lanes.ilog2()] {
        most = max(most, plane_shuffle_xor(most, 1u32 << step));
    }
    let mut sums = splat::<N>(0.0f32);
    for column in range_stepped(lane, vectors, lanes) {
        sums += Vector::exp(logits[first + column] - splat::<N>(most));
    }
    let log_total = most + f32::ln(sum_lanes::<N>(sums, lanes));

    for column in range_stepped(lane, vectors, lanes) {
        let logarithms = logits[first + column] - splat::<N>(log_total);
        let mut slopes = splat::<N>(0.0f32) - Vector::exp(logarithms);
        #[unroll]
        for index in 0..N::value() {
            if column * N::value() + index == wanted {
                output[row] = logarithms[index];
                slopes[index] = slopes[index] + 1.0;
            }
        }
        if has_gradient {
            of_logits[first + column] = Vector::cast_from(slopes);
        }
    }
}
