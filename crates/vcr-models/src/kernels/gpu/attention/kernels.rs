//! The forward pass, and the backward pass's two halves.

use cubecl::prelude::*;

use super::super::mask::{self, Keys};
use super::super::{splat, sum_lanes};
use super::rows::{
    Sizes, add_weighted, dots, first_scored, lane, load_own, load_tile, most_in_row, new_tile,
    store_own, sum_in_row, zeros,
};

/// The running sums are rescaled only for a score this far above the reference, which is rare.
const HEADROOM: f32 = 8.0;
const LOWEST: f32 = -1.0e30;

/// Where a unit works. Columns and strides count vectors.
#[derive(CubeType)]
struct Place {
    /// One past its cube's last row repeats that row, and is not stored.
    rows: Array<usize>,
    real_rows: usize,
    /// Whether any unit that it multiplies with has a real row.
    is_needed: bool,
    /// Of the sequence.
    start: usize,
    end: usize,
    /// The first query that can see a row of the cube, and the end of the keys that one can see.
    first_query: usize,
    keys_end: usize,
    /// Of the head, among the queries.
    column: usize,
    /// Of the queries.
    width: usize,
    mask: Keys,
}

#[cube]
fn place(jobs: &Array<u32>, keys: &Keys, #[comptime] sizes: Sizes) -> Place {
    let job = 4 * CUBE_POS_X as usize;
    let each = comptime![sizes.each()];
    let first = UNIT_POS as usize / sizes.lanes * each;
    let count = jobs[job + 1] as usize;
    let start = jobs[job + 2] as usize;
    let head = CUBE_POS_Y as usize;
    let heads = CUBE_COUNT_Y as usize;
    let mut rows = Array::<usize>::new(each);
    #[unroll]
    for row in 0..each {
        rows[row] = jobs[job] as usize + min(first + row, count - 1);
    }
    let end = start + jobs[job + 3] as usize;
    Place {
        rows,
        real_rows: max(count, first) - first,
        is_needed: if sizes.on_tensor_cores { first / 16 * 16 < count } else { true.runtime() },
        start,
        end,
        first_query: if sizes.is_causal { jobs[job] as usize } else { start },
        keys_end: if sizes.is_causal { min(end, jobs[job] as usize + count) } else { end },
        column: head * sizes.vectors,
        width: heads * sizes.vectors,
        mask: mask::part(keys, start * heads + head),
    }
}

/// Either may lie past the sequence's end. The keys' ends follow the jobs.
#[cube]
fn sees(jobs: &Array<u32>, at: &Place, query: usize, key: usize, #[comptime] sizes: Sizes) -> bool {
    let mut is_seen = max(query, key) < at.end;
    if sizes.is_causal {
        let end = jobs[4 * CUBE_COUNT_X as usize + min(key, at.end - 1)] as usize;
        is_seen = key <= query && query < end;
    }
    is_seen
}

/// Dropout's factor for a weight. The CPU kernel pads each key's row of weights to a multiple of 8.
#[cube]
fn kept(at: &Place, query: usize, key: usize, #[comptime] sizes: Sizes) -> f32 {
    let mut factor = 1.0f32;
    if sizes.has_mask {
        let padded = (at.end - at.start + 7) / 8 * 8;
        factor = mask::factor(&at.mask, (key - at.start) * padded + query - at.start);
    }
    factor
}

/// Where a row's statistic is, in `[heads, tokens]`.
#[cube]
fn statistic(statistics: &Array<f32>, row: usize) -> usize {
    CUBE_POS_Y as usize * (statistics.len() / CUBE_COUNT_Y as usize) + row
}

/// Fills the tiles from the row `first` on. Returns how many of their rows this unit goes through.
#[cube]
fn load_keys_and_values<F: Float, N: Size>(
    keys: &mut SharedMemory<Vector<f32, N>>,
    values: &mut SharedMemory<Vector<f32, N>>,
    input: &Array<Vector<F, N>>,
    at: &Place,
    first: usize,
    #[comptime] sizes: Sizes,
) -> usize {
    let (rows, stride) = (min(at.end - first, sizes.tile_rows), 3 * at.width);
    let of_keys = first * stride + at.width + at.column;
    load_tile::<F, N>(keys, input, of_keys, stride, rows, sizes);
    load_tile::<F, N>(values, input, of_keys + at.width, stride, rows, sizes);
    sync_cube();
    if sizes.on_tensor_cores { select(at.is_needed, rows, 0usize) } else { rows }
}

#[cube(launch)]
pub fn attend<F: Float, N: Size>(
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
    let each = comptime![sizes.each()];
    let queries = load_own::<F, N>(input, &at.rows, 3 * at.width, at.column, scale, sizes);
    let mut contexts = zeros::<N>(sizes);
    let mut keys = new_tile::<N>(sizes);
    let mut values = new_tile::<N>(sizes);
    let mut references = Array::<f32>::new(each);
    let mut sums = Array::<f32>::new(each);
    #[unroll]
    for own in 0..each {
        references[own] = LOWEST;
        sums[own] = 0.0;
    }

    for first in range_stepped(at.start, at.keys_end, sizes.tile_rows) {
        let rows = load_keys_and_values::<F, N>(&mut keys, &mut values, input, &at, first, sizes);
        for row in range_stepped(0usize, rows, comptime![sizes.step()]) {
            let key = first + row + first_scored(sizes);
            let mut weights = dots::<N>(&queries, &keys, row, sizes);
            #[unroll]
            for own in 0..each {
                let mut most = LOWEST.runtime();
                #[unroll]
                for other in 0..each {
                    let is_seen = sees(jobs, &at, at.rows[own], key + other, sizes);
                    let score = select(is_seen, weights[own * each + other], LOWEST);
                    weights[own * each + other] = score;
                    most = max(most, score);
                }
                most = most_in_row(most, sizes);
                if most > references[own] + HEADROOM {
                    let shrink = f32::exp(references[own] - most);
                    #[unroll]
                    for index in 0..sizes.own {
                        contexts[own * sizes.own + index] *= splat::<N>(shrink);
                    }
                    sums[own] *= shrink;
                    references[own] = most;
                }
                #[unroll]
                for other in 0..each {
                    let weight = f32::exp(weights[own * each + other] - references[own]);
                    sums[own] += weight;
                    weights[own * each + other] =
                        weight * kept(&at, at.rows[own], key + other, sizes);
                }
            }
            add_weighted::<N>(&mut contexts, &weights, &values, row, sizes);
        }
        sync_cube();
    }

    #[unroll]
    for own in 0..each {
        // The reference's own weight is 1, so this changes only the 0 of filler.
        let divisor = select(at.start == at.end, 1.0f32, sum_in_row(sums[own], sizes));
        if own < at.real_rows {
            let first = at.rows[own] * at.width + at.column;
            store_own::<F, N>(&contexts, own, 1.0 / divisor, output, first, sizes);
            if lane(sizes) == 0 {
                let index = statistic(totals, at.rows[own]);
                totals[index] = references[own] + f32::ln(divisor);
            }
        }
    }
}

/// Also leaves in `means` each query's weighted mean of its weights' gradients.
#[cube(launch)]
pub fn attend_backward_queries<F: Float, N: Size>(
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
    let each = comptime![sizes.each()];
    let upstreams = load_own::<F, N>(gradient, &at.rows, at.width, at.column, 1.0f32, sizes);
    let contexts = load_own::<F, N>(output, &at.rows, at.width, at.column, 1.0f32, sizes);
    let mut own_means = Array::<f32>::new(each);
    let mut own_totals = Array::<f32>::new(each);
    #[unroll]
    for own in 0..each {
        let mut products = splat::<N>(0.0f32);
        #[unroll]
        for index in 0..sizes.own {
            products += upstreams[own * sizes.own + index] * contexts[own * sizes.own + index];
        }
        own_means[own] = sum_lanes::<N>(products, sizes.lanes);
        own_totals[own] = totals[statistic(totals, at.rows[own])];
    }
    let queries = load_own::<F, N>(input, &at.rows, 3 * at.width, at.column, scale, sizes);
    let mut of_queries = zeros::<N>(sizes);
    let mut keys = new_tile::<N>(sizes);
    let mut values = new_tile::<N>(sizes);

    for first in range_stepped(at.start, at.keys_end, sizes.tile_rows) {
        let rows = load_keys_and_values::<F, N>(&mut keys, &mut values, input, &at, first, sizes);
        for row in range_stepped(0usize, rows, comptime![sizes.step()]) {
            let scores = dots::<N>(&queries, &keys, row, sizes);
            let mut found = dots::<N>(&upstreams, &values, row, sizes);
            #[unroll]
            for index in 0..comptime![each * each] {
                let own = index / each;
                let key = first + row + first_scored(sizes) + index % each;
                let is_seen = sees(jobs, &at, at.rows[own], key, sizes);
                let weight = select(is_seen, f32::exp(scores[index] - own_totals[own]), 0.0f32);
                let of_weight = found[index] * kept(&at, at.rows[own], key, sizes);
                found[index] = weight * (of_weight - own_means[own]);
            }
            add_weighted::<N>(&mut of_queries, &found, &keys, row, sizes);
        }
        sync_cube();
    }

    #[unroll]
    for own in 0..each {
        if own < at.real_rows {
            let first = at.rows[own] * 3 * at.width + at.column;
            store_own::<F, N>(&of_queries, own, scale, of_input, first, sizes);
            if lane(sizes) == 0 {
                let index = statistic(totals, at.rows[own]);
                means[index] = own_means[own];
            }
        }
    }
}

/// The gradients of the keys, of the values, or of both. The compiler drops the rows that go unused.
#[cube(launch)]
pub fn attend_backward_keys<F: Float, N: Size>(
    jobs: &Array<u32>,
    input: &Array<Vector<F, N>>,
    gradient: &Array<Vector<F, N>>,
    totals: &Array<f32>,
    means: &Array<f32>,
    of_input: &mut Array<Vector<F, N>>,
    mask: &Keys,
    scale: f32,
    #[comptime] for_keys: bool,
    #[comptime] for_values: bool,
    #[comptime] sizes: Sizes,
    #[define(F)] _dtype: StorageType,
) {
    let at = place(jobs, mask, sizes);
    let each = comptime![sizes.each()];
    let (stride, column) = (3 * at.width, at.width + at.column);
    let keys = load_own::<F, N>(input, &at.rows, stride, column, scale, sizes);
    let values = load_own::<F, N>(input, &at.rows, stride, column + at.width, 1.0f32, sizes);
    let mut of_keys = zeros::<N>(sizes);
    let mut of_values = zeros::<N>(sizes);
    let mut queries = new_tile::<N>(sizes);
    let mut upstreams = new_tile::<N>(sizes);
    let statistics = statistic(totals, 0usize);

    for first in range_stepped(at.first_query, at.end, sizes.tile_rows) {
        let mut rows = min(at.end - first, sizes.tile_rows);
        load_tile::<F, N>(&mut queries, input, first * stride + at.column, stride, rows, sizes);
        let of_upstreams = first * at.width + at.column;
        load_tile::<F, N>(&mut upstreams, gradient, of_upstreams, at.width, rows, sizes);
        sync_cube();
        if sizes.on_tensor_cores {
            rows = select(at.is_needed, rows, 0usize);
        }
        for row in range_stepped(0usize, rows, comptime![sizes.step()]) {
            let mut weights = dots::<N>(&keys, &queries, row, sizes);
            let mut found = if for_keys {
                dots::<N>(&values, &upstreams, row, sizes)
            } else {
                Array::<f32>::new(comptime![each * each])
            };
            #[unroll]
            for index in 0..comptime![each * each] {
                let query = first + row + first_scored(sizes) + index % each;
                let known = statistics + min(query, at.end - 1);
                let is_seen = sees(jobs, &at, query, at.rows[index / each], sizes);
                let weight = select(is_seen, f32::exp(weights[index] - totals[known]), 0.0f32);
                let factor = kept(&at, query, at.rows[index / each], sizes);
                if for_keys {
                    found[index] = weight * (found[index] * factor - means[known]);
                }
                weights[index] = weight * factor;
            }
            if for_values {
                add_weighted::<N>(&mut of_values, &weights, &upstreams, row, sizes);
            }
            if for_keys {
                add_weighted::<N>(&mut of_keys, &found, &queries, row, sizes);
            }
        }
        sync_cube();
    }

    #[unroll]
    for own in 0..each {
        if own < at.real_rows {
            let first = at.rows[own] * stride + column;
            if for_keys {
                store_own::<F, N>(&of_keys, own, scale, of_input, first, sizes);
            }
            if for_values {
                store_own::<F, N>(&of_values, own, 1.0f32, of_input, first + at.width, sizes);
            }
        }
    }
}
