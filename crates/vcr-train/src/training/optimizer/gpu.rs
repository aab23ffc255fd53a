//! The CubeCL kernels of the optimiser's operations.

// The `cube` macro writes undocumented items, and a kernel takes its numbers one by one.
#![allow(missing_docs, clippy::too_many_arguments)]

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::gpu::{array, empty, grid};

use super::kernels::Update;

const UNITS: usize = 256;
/// A tensor gets a cube for so many values, up to enough cubes to fill a card.
const VALUES_PER_CUBE: usize = 16 * UNITS;
const MOST_CUBES: usize = 1024;

/// Each cube leaves one sum of squares, and a last cube adds those. No atomics, so no order varies.
pub fn norm<R: CubeRuntime>(inputs: &[CubeTensor<R>]) -> CubeTensor<R> {
    let cubes =
        |input: &CubeTensor<R>| input.meta.num_elements().div_ceil(VALUES_PER_CUBE).min(MOST_CUBES);
    let launch =
        |input: &CubeTensor<R>, cubes: usize, sums: &CubeTensor<R>, first: usize, is_last| {
            let (count, cube) = (CubeCount::new_1d(cubes as u32), CubeDim::new_1d(UNITS as u32));
            gradient_norm::launch(
                &input.client,
                count,
                cube,
                array(input),
                array(sums),
                first,
                is_last,
            );
        };
    let (sums, mut first) =
        (empty(&inputs[0], [inputs.iter().map(cubes).sum::<usize>()], DType::F32), 0);
    for input in inputs {
        launch(input, cubes(input), &sums, first, false);
        first += cubes(input);
    }
    let norm = empty(&sums, [1, 1], DType::F32);
    launch(&sums, 1, &norm, 0, true);
    norm
}

pub fn update<R: CubeRuntime>(
    update: Update,
    mut inputs: Vec<CubeTensor<R>>,
) -> Vec<CubeTensor<R>> {
    let read = inputs.split_off(3);
    let state: Vec<_> =
        inputs.into_iter().map(|own| if own.can_mut() { own } else { own.copy() }).collect();
    let (count, cube) = grid(&state[0], state[0].meta.num_elements());
    update_parameter::launch(
        &state[0].client,
        count,
        cube,
        array(&state[0]),
        array(&state[1]),
        array(&state[2]),
        array(&read[0]),
        update.scale,
        update.decay,
        update.keep,
        update.beta1,
        update.beta2,
        update.rate,
        update.epsilon,
        update.is_adam,
    );
    state
}

#[cube(launch)]
fn gradient_norm(
    input: &Array<f32>,
    sums: &mut Array<f32>,
    first: usize,
    #[comptime] is_last: bool,
) {
    let mut sum = 0.0f32;
    for index in range_stepped(ABSOLUTE_POS, input.len(), CUBE_COUNT * UNITS) {
        let value = input[index];
        sum += if is_last { value } else { value * value };
    }
    let unit = UNIT_POS as usize;
    let mut shared = SharedMemory::<f32>::new(UNITS);
    shared[unit] = sum;
    #[unroll]
    for round in 1..comptime![UNITS.ilog2() as usize + 1] {
        sync_cube();
        let half = comptime![UNITS >> round];
        if unit < half {
            let other = shared[unit + half];
            shared[unit] += other;
        }
    }
    if unit == 0 {
        sums[first + CUBE_POS] = if is_last { f32::sqrt(shared[0]) } else { shared[0] };
    }
}

#[cube(launch)]
fn update_parameter(
    values: &mut Array<f32>,
    first: &mut Array<f32>,
    second: &mut Array<f32>,
    gradient: &Array<f32>,
    scale: f32,
    decay: f32,
    keep: f32,
    beta1: f32,
    beta2: f32,
    rate: f32,
    epsilon: f32,
    #[comptime] is_adam: bool,
) {
    if ABSOLUTE_POS >= values.len() {
        terminate!();
    }
    let x = values[ABSOLUTE_POS];
    let g = gradient[ABSOLUTE_POS] * scale + x * decay;
    if is_adam {
        let m = first[ABSOLUTE_POS] * beta1 + g * (1.0 - beta1);
        let v = second[ABSOLUTE_POS] * beta2 + g * g * (1.0 - beta2);
        first[ABSOLUTE_POS] = m;
        second[ABSOLUTE_POS] = v;
        values[ABSOLUTE_POS] = x * keep - m * rate / (f32::sqrt(v) + epsilon);
    } else {
        let m = first[ABSOLUTE_POS] * beta1 + g;
        first[ABSOLUTE_POS] = m;
        values[ABSOLUTE_POS] = x - m * rate;
    }
}
