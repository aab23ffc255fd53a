//! Attention with a running softmax, as in FlashAttention (Dao et al., arXiv 2205.14135).
//!
//! A cube takes one head of up to 32 rows of one sequence. Each row stays in the registers of a
//! few lanes, while the sequence's other rows pass through shared memory. The backward pass
//! recomputes the weights from each query's log-sum-exp.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty};

use super::mask::{self, Keys};
use super::{dims, most_lanes, splat, sum_lanes, upload, vector_size, widen};
use crate::kernels::{Attention, unpack};

const ROWS_PER_CUBE: usize = 32;
/// The keys' backward pass holds four rows, which then take 128 of a unit's 255 registers.
const VALUES_PER_LANE: usize = 32;
/// Two tiles of this many values fill the 16 kB of shared memory that every device has.
const VALUES_PER_TILE: usize = 2048;
/// The running sums are rescaled only for a score this far above the reference, which is rare.
const HEADROOM: f32 = 8.0;
const LOWEST: f32 = -1.0e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    /// Vectors in a head's row, the lanes that share it, and the vectors of each.
    vectors: usize,
    lanes: usize,
    own: usize,
    tile_rows: usize,
    has_mask: bool,
}

pub fn attention<R: CubeRuntime>(
    op: Attention,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let ([input], Attention { lengths, heads, mask, .. }) = (unpack(inputs), op);
    let (tokens, width, dtype) = (dims(&input)[0], dims(&input)[1] / 3, input.dtype);
    let (size, scale) = (vector_size(width / heads), ((width / heads) as f32).sqrt().recip());
    let vectors = width / heads / size;
    let lanes = (width / heads).div_ceil(VALUES_PER_LANE).next_power_of_two();
    let lanes = lanes.min(most_lanes(&input)).min(8);
    let own = vectors.div_ceil(lanes);
    let tile_rows = (VALUES_PER_TILE / (own * lanes * size)).clamp(1, ROWS_PER_CUBE);
    let sizes = Sizes { vectors, lanes, own, tile_rows, has_mask: mask.is_some() };

    let jobs = jobs(&lengths, tokens);
    let count = CubeCount::new_2d(jobs.len() as u32, heads as u32);
    let (cube, jobs) =
        (CubeDim::new_1d((ROWS_PER_CUBE * lanes) as u32), upload(&input, jobs.as_flattened()));
    let (output, totals) =
        (empty(&input, [tokens, width], dtype), empty(&input, [heads, tokens], DType::F32));
    attend::launch(
        &input.client,
        count.clone(),
        cube,
        size,
        array(&jobs),
        array(&input),
        array(&output),
        array(&totals),
        mask::keys(mask),
        scale,
        sizes,
        dtype.into(),
    );

    Outputs::new(output.clone(), move |gradient, _| {
        assert_eq!(gradient.dtype, dtype);
        let (of_input, means) =
            (empty(&input, dims(&input), dtype), empty(&input, [heads, tokens], DType::F32));
        attend_backward_queries::launch(
            &input.client,
            count.clone(),
            cube,
            size,
            array(&jobs),
            array(&input),
            array(&output),
            array(&gradient),
            array(&totals),
            array(&means),
            array(&of_input),
            mask::keys(mask),
            scale,
            sizes,
            dtype.into(),
        );
        attend_backward_keys::launch(
            &input.client,
            count,
            cube,
            size,
            array(&jobs),
            array(&input),
            array(&gradient),
            array(&totals),
            array(&means),
            array(&of_input),
            mask::keys(mask),
            scale,
            sizes,
            dtype.into(),
        );
        vec![Some(of_input)]
    })
}

/// Each cube's first row and number of rows, and its sequence's. Filler is a sequence of no rows,
/// so its sums are 0.
fn jobs(lengths: &[usize], tokens: usize) -> Vec<[u32; 4]> {
    let (mut jobs, mut start) = (Vec::new(), 0);
    let filler = tokens - lengths.iter().sum::<usize>();
    for (rows, length) in lengths.iter().map(|&length| (length, length)).chain([(filler, 0)]) {
        for first in (0..rows).step_by(ROWS_PER_CUBE) {
            jobs.push(
                [start + first, ROWS_PER_CUBE.min(rows - first), start, length].map(|n| n as u32),
            );
        }
        start += rows;
    }
    jobs
}

/// Where a unit works. Columns and strides count vectors.
#[derive(CubeType)]
struct Place {
    row: usize,
    /// False for a unit past its cube's last row, which repeats that row and stores nothing.
    is_real: bool,
    start: usize,
    length: usize,
    /// Of the head, among the queries.
    column: usize,
    /// Of the queries.
    width: usize,
    mask: Keys,
}

#[cube]
fn place(jobs: &Array<u32>, keys: &Keys, #[comptime] sizes: Sizes) -> Place {
    let job = 4 * CUBE_POS_X as usize;
    let number = UNIT_POS as usize / sizes.lanes;
    let rows = jobs[job + 1] as usize;
    let start = jobs[job + 2] as usize;
    let head = CUBE_POS_Y as usize;
    let heads = CUBE_COUNT_Y as usize;
    Place {
        row: jobs[job] as usize + min(number, rows - 1),
        is_real: number < rows,
        start,
        length: jobs[job + 3] as usize,
        column: head * sizes.vectors,
        width: heads * sizes.vectors,
        mask: mask::part(keys, start * heads + head),
    }
}

/// Dropout's factor for a weight. The CPU kernel pads each key's row of weights to a multiple of 8.
#[cube]
fn kept(at: &Place, query: usize, key: usize, #[comptime] sizes: Sizes) -> f32 {
    let mut factor = 1.0f32;
    if sizes.has_mask {
        factor =
            mask::factor(&at.mask, (key - at.start) * ((at.length + 7) / 8 * 8) + query - at.start);
    }
    factor
}

/// Which vector of a head's row is this unit's `index`-th.
#[cube]
fn own_column(index: usize, #[comptime] sizes: Sizes) -> usize {
    index * sizes.lanes + UNIT_POS as usize % sizes.lanes
}

#[cube]
fn zeros<N: Size>(#[comptime] sizes: Sizes) -> Array<Vector<f32, N>> {
    let mut own = Array::<Vector<f32, N>>::new(sizes.own);
    #[unroll]
    for index in 0..sizes.own {
        own[index] = splat::<N>(0.0f32);
    }
    own
}

#[cube]
fn load_own<F: Float, N: Size>(
    from: &Array<Vector<F, N>>,
    first: usize,
    scale: f32,
    #[comptime] sizes: Sizes,
) -> Array<Vector<f32, N>> {
    let mut own = zeros::<N>(sizes);
    #[unroll]
    for index in 0..sizes.own {
        let column = own_column(index, sizes);
        if column < sizes.vectors {
            own[index] = widen::<F, N>(from[first + column]) * splat::<N>(scale);
        }
    }
    own
}

#[cube]
fn store_own<F: Float, N: Size>(
    own: &Array<Vector<f32, N>>,
    scale: f32,
    to: &mut Array<Vector<F, N>>,
    first: usize,
    #[comptime] sizes: Sizes,
) {
    #[unroll]
    for index in 0..sizes.own {
        let column = own_column(index, sizes);
        if column < sizes.vectors {
            to[first + column] = Vector::cast_from(own[index] * splat::<N>(scale));
        }
    }
}

#[cube]
fn new_tile<N: Size>(#[comptime] sizes: Sizes) -> SharedMemory<Vector<f32, N>> {
    SharedMemory::<Vector<f32, N>>::new(comptime![sizes.tile_rows * sizes.own * sizes.lanes])
}

/// Fills a tile with `rows` rows that are `stride` apart, padded with zeros.
#[cube]
fn load_tile<F: Float, N: Size>(
    tile: &mut SharedMemory<Vector<f32, N>>,
    from: &Array<Vector<F, N>>,
    first: usize,
    stride: usize,
    rows: usize,
    #[comptime] sizes: Sizes,
) {
    let padded = comptime![sizes.own * sizes.lanes];
    for index in range_stepped(UNIT_POS as usize, rows * padded, CUBE_DIM as usize) {
        let mut values = splat::<N>(0.0f32);
        if index % padded < sizes.vectors {
            values = widen::<F, N>(from[first + index / padded * stride + index % padded]);
        }
        tile[index] = values;
    }
}

#[cube]
fn tile_index(row: usize, index: usize, #[comptime] sizes: Sizes) -> usize {
    row * comptime![sizes.own * sizes.lanes] + own_column(index, sizes)
}

#[cube]
fn dot<N: Size>(
    own: &Array<Vector<f32, N>>,
    tile: &SharedMemory<Vector<f32, N>>,
    row: usize,
    #[comptime] sizes: Sizes,
) -> f32 {
    let mut sums = splat::<N>(0.0f32);
    #[unroll]
    for index in 0..sizes.own {
        sums += own[index] * tile[tile_index(row, index, sizes)];
    }
    sum_lanes::<N>(sums, sizes.lanes)
}

#[cube]
fn add_weighted<N: Size>(
    own: &mut Array<Vector<f32, N>>,
    weight: f32,
    tile: &SharedMemory<Vector<f32, N>>,
    row: usize,
    #[comptime] sizes: Sizes,
) {
    #[unroll]
    for index in 0..sizes.own {
        own[index] += splat::<N>(weight) * tile[tile_index(row, index, sizes)];
    }
}

/// Where a row's statistic is, in `[heads, tokens]`.
#[cube]
fn statistic(statistics: &Array<f32>, row: usize) -> usize {
    CUBE_POS_Y as usize * (statistics.len() / CUBE_COUNT_Y as usize) + row
}

#[cube(launch)]
fn attend<F: Float, N: Size>(
    jobs: &Array<u32>,
    input: &Array<Vector<F, N>>,
    output: &mut Array<Vector<F, N>>,
    totals: &mut Array<f32>,
    mask: &Keys,
    scale: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _dtype: StorageType,
) {
    let at = place(jobs, mask, sizes);
    let stride = 3 * at.width;
    let query = load_own::<F, N>(input, at.row * stride + at.column, scale, sizes);
    let mut context = zeros::<N>(sizes);
    let mut keys = new_tile::<N>(sizes);
    let mut values = new_tile::<N>(sizes);
    let mut reference = LOWEST.runtime();
    let mut total = 0.0f32;

    for first in range_stepped(at.start, at.start + at.length, sizes.tile_rows) {
        let rows = min(at.start + at.length - first, sizes.tile_rows);
        load_tile::<F, N>(
            &mut keys,
            input,
            first * stride + at.width + at.column,
            stride,
            rows,
            sizes,
        );
        load_tile::<F, N>(
            &mut values,
            input,
            first * stride + 2 * at.width + at.column,
            stride,
            rows,
            sizes,
        );
        sync_cube();
        for row in 0..rows {
            let score = dot::<N>(&query, &keys, row, sizes);
            if score > reference + HEADROOM {
                let shrink = f32::exp(reference - score);
                #[unroll]
                for index in 0..sizes.own {
                    context[index] *= splat::<N>(shrink);
                }
                total *= shrink;
                reference = score;
            }
            let weight = f32::exp(score - reference);
            total += weight;
            add_weighted::<N>(
                &mut context,
                weight * kept(&at, at.row, first + row, sizes),
                &values,
                row,
                sizes,
            );
        }
        sync_cube();
    }

    if at.is_real {
        // The reference's own weight is 1, so this changes only the 0 of filler.
        let divisor = select(at.length == 0, 1.0f32, total);
        store_own::<F, N>(&context, 1.0 / divisor, output, at.row * at.width + at.column, sizes);
        if own_column(0usize, sizes) == 0 {
            let index = statistic(totals, at.row);
            totals[index] = reference + f32::ln(divisor);
        }
    }
}

/// Also leaves in `means` each query's weighted mean of its weights' gradients.
#[cube(launch)]
fn attend_backward_queries<F: Float, N: Size>(
    jobs: &Array<u32>,
    input: &Array<Vector<F, N>>,
    output: &Array<Vector<F, N>>,
    gradient: &Array<Vector<F, N>>,
    totals: &Array<f32>,
    means: &mut Array<f32>,
    of_input: &mut Array<Vector<F, N>>,
    mask: &Keys,
    scale: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _dtype: StorageType,
) {
    let at = place(jobs, mask, sizes);
    let stride = 3 * at.width;
    let upstream = load_own::<F, N>(gradient, at.row * at.width + at.column, 1.0f32, sizes);
    let context = load_own::<F, N>(output, at.row * at.width + at.column, 1.0f32, sizes);
    let mut products = splat::<N>(0.0f32);
    #[unroll]
    for index in 0..sizes.own {
        products += upstream[index] * context[index];
    }
    let mean = sum_lanes::<N>(products, sizes.lanes);
    let total = totals[statistic(totals, at.row)];
    let query = load_own::<F, N>(input, at.row * stride + at.column, scale, sizes);
    let mut of_query = zeros::<N>(sizes);
    let mut keys = new_tile::<N>(sizes);
    let mut values = new_tile::<N>(sizes);

    for first in range_stepped(at.start, at.start + at.length, sizes.tile_rows) {
        let rows = min(at.start + at.length - first, sizes.tile_rows);
        load_tile::<F, N>(
            &mut keys,
            input,
            first * stride + at.width + at.column,
            stride,
            rows,
            sizes,
        );
        load_tile::<F, N>(
            &mut values,
            input,
            first * stride + 2 * at.width + at.column,
            stride,
            rows,
            sizes,
        );
        sync_cube();
        for row in 0..rows {
            let weight = f32::exp(dot::<N>(&query, &keys, row, sizes) - total);
            let of_weight =
                dot::<N>(&upstream, &values, row, sizes) * kept(&at, at.row, first + row, sizes);
            add_weighted::<N>(&mut of_query, weight * (of_weight - mean), &keys, row, sizes);
        }
        sync_cube();
    }

    if at.is_real {
        store_own::<F, N>(&of_query, scale, of_input, at.row * stride + at.column, sizes);
        if own_column(0usize, sizes) == 0 {
            means[statistic(totals, at.row)] = mean;
        }
    }
}

/// The gradients of the keys and the values.
#[cube(launch)]
fn attend_backward_keys<F: Float, N: Size>(
    jobs: &Array<u32>,
    input: &Array<Vector<F, N>>,
    gradient: &Array<Vector<F, N>>,
    totals: &Array<f32>,
    means: &Array<f32>,
    of_input: &mut Array<Vector<F, N>>,
    mask: &Keys,
    scale: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _dtype: StorageType,
) {
    let at = place(jobs, mask, sizes);
    let stride = 3 * at.width;
    let own = at.row * stride + at.width + at.column;
    let key = load_own::<F, N>(input, own, scale, sizes);
    let value = load_own::<F, N>(input, own + at.width, 1.0f32, sizes);
    let mut of_key = zeros::<N>(sizes);
    let mut of_value = zeros::<N>(sizes);
    let mut queries = new_tile::<N>(sizes);
    let mut upstreams = new_tile::<N>(sizes);
    let statistics = statistic(totals, 0usize);

    for first in range_stepped(at.start, at.start + at.length, sizes.tile_rows) {
        let rows = min(at.start + at.length - first, sizes.tile_rows);
        load_tile::<F, N>(&mut queries, input, first * stride + at.column, stride, rows, sizes);
        load_tile::<F, N>(
            &mut upstreams,
            gradient,
            first * at.width + at.column,
            at.width,
            rows,
            sizes,
        );
        sync_cube();
        for row in 0..rows {
            let weight =
                f32::exp(dot::<N>(&key, &queries, row, sizes) - totals[statistics + first + row]);
            let factor = kept(&at, first + row, at.row, sizes);
            let of_weight = dot::<N>(&value, &upstreams, row, sizes) * factor;
            let of_score = weight * (of_weight - means[statistics + first + row]);
            add_weighted::<N>(&mut of_value, weight * factor, &upstreams, row, sizes);
            add_weighted::<N>(&mut of_key, of_score, &queries, row, sizes);
        }
        sync_cube();
    }

    if at.is_real {
        store_own::<F, N>(&of_key, scale, of_input, own, sizes);
        store_own::<F, N>(&of_value, 1.0f32, of_input, own + at.width, sizes);
    }
}
