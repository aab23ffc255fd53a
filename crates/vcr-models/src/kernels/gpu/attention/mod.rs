//! Attention with a running softmax, as in FlashAttention (Dao et al., arXiv 2205.14135).
//!
//! A cube takes one head of some rows of one sequence. Each row stays in the registers of a few
//! lanes, while the sequence's other rows pass through shared memory. The backward pass recomputes
//! the weights from each query's log-sum-exp.

mod kernels;
mod rows;
mod tensor_cores;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty};

use super::{dims, mask, most_lanes, upload, vector_size};
use crate::kernels::{Attention, unpack};
use kernels::{attend, attend_backward_keys, attend_backward_queries};
use rows::Sizes;

/// Of lanes that share rows.
const GROUPS_PER_CUBE: usize = 32;
/// The keys' backward pass holds four rows, which then take 128 of a unit's 255 registers.
const VALUES_PER_LANE: usize = 32;
/// Two tiles of this many values fill the 16 kB of shared memory that every device has.
const VALUES_PER_TILE: usize = 2048;

pub fn attention<R: CubeRuntime>(
    op: Attention,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let ([input], Attention { lengths, heads, ends, mask, .. }) = (unpack(inputs), op);
    let (tokens, width, dtype) = (dims(&input)[0], dims(&input)[1] / 3, input.dtype);
    let (size, scale) = (vector_size(width / heads), ((width / heads) as f32).sqrt().recip());
    let sizes = sizes(&input, width / heads, mask.is_some(), ends.is_some());
    let jobs = jobs(&lengths, tokens, GROUPS_PER_CUBE * sizes.each());
    let count = CubeCount::new_2d(jobs.len() as u32, heads as u32);
    let cube = CubeDim::new_1d((GROUPS_PER_CUBE * sizes.lanes) as u32);
    let jobs = upload(&input, &[jobs.as_flattened(), ends.as_deref().unwrap_or_default()].concat());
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
        // Four rows of a wide head would not fit the registers, so each half gets a launch.
        let is_wide = sizes.each() * sizes.own * size > VALUES_PER_LANE && sizes.on_tensor_cores;
        let halves = if is_wide { &[[true, false], [false, true]][..] } else { &[[true, true]] };
        for &[for_keys, for_values] in halves {
            attend_backward_keys::launch(
                &input.client,
                count.clone(),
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
                for_keys,
                for_values,
                sizes,
                dtype.into(),
            );
        }
        vec![Some(of_input)]
    })
}

fn sizes<R: CubeRuntime>(
    like: &CubeTensor<R>,
    head_width: usize,
    has_mask: bool,
    is_causal: bool,
) -> Sizes {
    let (size, on_tensor_cores) =
        (vector_size(head_width), tensor_cores::can_attend(&like.client, head_width));
    let lanes = if on_tensor_cores {
        tensor_cores::LANES
    } else {
        head_width.div_ceil(VALUES_PER_LANE).next_power_of_two().min(most_lanes(like)).min(8)
    };
    let (vectors, own) = (head_width / size, (head_width / size).div_ceil(lanes));
    let tile_rows = (VALUES_PER_TILE / (own * lanes * size)).clamp(1, GROUPS_PER_CUBE);
    Sizes { vectors, lanes, own, tile_rows, has_mask, is_causal, on_tensor_cores }
}

/// Each cube's first row and number of rows, and its sequence's. Filler is a sequence of no rows,
/// so its sums are 0.
fn jobs(lengths: &[usize], tokens: usize, rows_per_cube: usize) -> Vec<[u32; 4]> {
    let (mut jobs, mut start) = (Vec::new(), 0);
    let filler = tokens - lengths.iter().sum::<usize>();
    for (rows, length) in lengths.iter().map(|&length| (length, length)).chain([(filler, 0)]) {
        for first in (0..rows).step_by(rows_per_cube) {
            jobs.push(
                [start + first, rows_per_cube.min(rows - first), start, length].map(|n| n as u32),
            );
        }
        start += rows;
    }
    jobs
}
