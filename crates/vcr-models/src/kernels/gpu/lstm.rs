//! The LSTM. A time step is one product and one kernel, for both directions together. The weights'
//! gradients are two products at the end.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::zeros_client;
use burn_cubecl::ops::{permute, reshape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::dense::side_by_side;
use super::product::{product, transposed, weight_gradient};
use super::{dims, splat, upload, vector_size, widen};
use crate::kernels::{Lstm, unpack};

/// A step's product has a multiple of this many rows, so that all steps share a few kernels.
const ROWS_STEP: usize = 128;

/// One time step. The sequences that reach it are the first `running`, and each direction has
/// `rows` rows in what passes between it and its neighbours.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
struct Step {
    time: usize,
    running: usize,
    rows: usize,
    /// The same for the step that ran before it.
    earlier_rows: usize,
    /// In a state.
    vectors: usize,
}

pub fn lstm<R: CubeRuntime>(op: Lstm, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let [forward, reverse, forward_weight, reverse_weight] = unpack(inputs);
    let (tokens, hidden, dtype) = (dims(&forward)[0], dims(&forward_weight)[0], forward.dtype);
    assert_eq!([reverse.dtype, op.factors], [dtype; 2]);
    let weights = op.prepared.get_or_make(|| {
        let joined = side_by_side(vec![forward_weight, reverse_weight], dtype);
        into_contiguous(permute(reshape(joined, [hidden, 2, 4 * hidden].into()), &[1, 0, 2]))
    });
    let sequences = op.sequences();
    let table: Vec<_> =
        sequences.iter().flat_map(|&(start, length)| [start as u32, length as u32]).collect();
    let (table, size) = (upload(&forward, &table), vector_size(hidden));
    let running: Vec<_> = (0..sequences[0].1)
        .map(|time| sequences.partition_point(|sequence| sequence.1 > time))
        .collect();
    // Launches one unit for each vector of each row, since rows past the running ones must be 0.
    let step =
        move |table: &CubeTensor<R>, time: usize, running: usize, earlier: &CubeTensor<R>| {
            let rows = running.next_multiple_of(ROWS_STEP);
            let (count, cube) = grid(table, 2 * rows * hidden / size);
            (
                count,
                cube,
                rows,
                StepLaunch::new(time, running, rows, earlier.meta.shape()[1], hidden / size),
            )
        };

    let output = zeros(&forward, [tokens, 2 * hidden], dtype);
    let cells = empty(&forward, [tokens, 2 * hidden], DType::F32);
    let gates = [(); 2].map(|()| zeros(&forward, [tokens, 4 * hidden], dtype));
    let earlier_states = [(); 2].map(|()| zeros(&forward, [tokens, hidden], dtype));
    // The first step does not read it.
    let mut carried = cells.clone();
    for (time, &now) in running.iter().enumerate() {
        let (count, cube, rows, step) = step(&table, time, now, &carried);
        let states = empty(&forward, [2, rows, hidden], dtype);
        lstm_step::launch(
            &forward.client,
            count,
            cube,
            size,
            array(&table),
            array(&forward),
            array(&reverse),
            array(&carried),
            array(&gates[0]),
            array(&gates[1]),
            array(&earlier_states[0]),
            array(&earlier_states[1]),
            array(&cells),
            array(&output),
            array(&states),
            step,
            dtype.into(),
        );
        if time + 1 < running.len() {
            carried = product(&states, &weights, DType::F32);
        }
    }

    Outputs::new(output, move |gradient, _| {
        assert_eq!(gradient.dtype, dtype);
        let of_cells = empty(&gradient, [running[0], 2 * hidden], DType::F32);
        let (mut carried, weights) = (cells.clone(), transposed(&weights));
        for (time, &now) in running.iter().enumerate().rev() {
            let (count, cube, rows, step) = step(&table, time, now, &carried);
            let of_gates = empty(&gradient, [2, rows, 4 * hidden], dtype);
            lstm_step_backward::launch(
                &gradient.client,
                count,
                cube,
                size,
                array(&table),
                array(&gradient),
                array(&carried),
                array(&cells),
                array(&gates[0]),
                array(&gates[1]),
                array(&of_cells),
                array(&of_gates),
                step,
                dtype.into(),
            );
            if time > 0 {
                carried = product(&of_gates, &weights, DType::F32);
            }
        }
        let of_weights =
            [0, 1].map(|direction| weight_gradient(&earlier_states[direction], &gates[direction]));
        gates.into_iter().chain(of_weights).map(Some).collect()
    })
}

/// Contiguous, which Burn's zeros need not be on CUDA.
fn zeros<R: CubeRuntime>(
    like: &CubeTensor<R>,
    [rows, width]: [usize; 2],
    dtype: DType,
) -> CubeTensor<R> {
    let zeros =
        zeros_client(like.client.clone(), like.device.clone(), [rows * width].into(), dtype);
    reshape(zeros, [rows, width].into())
}

/// A unit's vector of one sequence's state, in one direction.
#[derive(CubeType)]
struct Place {
    direction: usize,
    sequence: usize,
    column: usize,
    token: usize,
    /// The token of the step before, if there is one.
    previous: usize,
    is_last: bool,
}

/// Only a running sequence has tokens.
#[cube]
fn place(table: &Array<u32>, step: &Step) -> Place {
    let direction = ABSOLUTE_POS / (step.rows * step.vectors);
    let sequence = ABSOLUTE_POS / step.vectors % step.rows;
    let entry = 2 * min(sequence, step.running - 1);
    let start = table[entry] as usize;
    let length = table[entry + 1] as usize;
    let token = start + select(direction == 0, step.time, length - 1 - step.time);
    Place {
        direction,
        sequence,
        column: ABSOLUTE_POS % step.vectors,
        token,
        previous: token + 2 * direction - 1,
        is_last: step.time + 1 == length,
    }
}

/// Where a unit's vector of a token is in `[tokens, 2 × hidden]`.
#[cube]
fn state_index(at: &Place, token: usize, step: &Step) -> usize {
    (2 * token + at.direction) * step.vectors + at.column
}

#[cube]
fn read<F: Float, N: Size>(
    forward: &Array<Vector<F, N>>,
    reverse: &Array<Vector<F, N>>,
    at: &Place,
    index: usize,
) -> Vector<f32, N> {
    if at.direction == 0 { widen::<F, N>(forward[index]) } else { widen::<F, N>(reverse[index]) }
}

#[cube]
fn write<F: Float, N: Size>(
    forward: &mut Array<Vector<F, N>>,
    reverse: &mut Array<Vector<F, N>>,
    at: &Place,
    index: usize,
    values: Vector<f32, N>,
) {
    if at.direction == 0 {
        forward[index] = Vector::cast_from(values);
    } else {
        reverse[index] = Vector::cast_from(values);
    }
}

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let one = splat::<N>(1.0f32);
    one / (one + Vector::exp(splat::<N>(0.0f32) - x))
}

/// Some devices' own gives NaN for a large argument.
#[cube]
fn tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    sigmoid::<N>(x + x) * splat::<N>(2.0f32) - splat::<N>(1.0f32)
}

/// `carried` is the product of the last step's `states`. The gates are kept after their
/// activations, in the order input, forget, update, output.
#[cube(launch)]
fn lstm_step<F: Float, N: Size>(
    table: &Array<u32>,
    forward_inputs: &Array<Vector<F, N>>,
    reverse_inputs: &Array<Vector<F, N>>,
    carried: &Array<Vector<f32, N>>,
    forward_gates: &mut Array<Vector<F, N>>,
    reverse_gates: &mut Array<Vector<F, N>>,
    forward_earlier: &mut Array<Vector<F, N>>,
    reverse_earlier: &mut Array<Vector<F, N>>,
    cells: &mut Array<Vector<f32, N>>,
    output: &mut Array<Vector<F, N>>,
    states: &mut Array<Vector<F, N>>,
    step: &Step,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS >= states.len() {
        terminate!();
    }
    let at = place(table, step);
    let mut state = splat::<N>(0.0f32);
    if at.sequence < step.running {
        let mut gates = Array::<Vector<f32, N>>::new(4usize);
        #[unroll]
        for gate in 0..4usize {
            let index = (4 * at.token + gate) * step.vectors + at.column;
            let mut sum = read::<F, N>(forward_inputs, reverse_inputs, &at, index);
            if step.time > 0 {
                let row = at.direction * step.earlier_rows + at.sequence;
                sum += carried[(4 * row + gate) * step.vectors + at.column];
            }
            if comptime![gate == 2] {
                gates[gate] = tanh::<N>(sum);
            } else {
                gates[gate] = sigmoid::<N>(sum);
            }
            write::<F, N>(forward_gates, reverse_gates, &at, index, gates[gate]);
        }
        let mut cell = gates[0] * gates[2];
        if step.time > 0 {
            cell += gates[1] * cells[state_index(&at, at.previous, step)];
        }
        state = gates[3] * tanh::<N>(cell);
        cells[state_index(&at, at.token, step)] = cell;
        output[state_index(&at, at.token, step)] = Vector::cast_from(state);
        if !at.is_last {
            let next = at.token + 1 - 2 * at.direction;
            write::<F, N>(
                forward_earlier,
                reverse_earlier,
                &at,
                next * step.vectors + at.column,
                state,
            );
        }
    }
    states[ABSOLUTE_POS] = Vector::cast_from(state);
}

/// `carried` is the product of the next step's `of_gates`. The kept gates give way to their
/// inputs' gradients.
#[cube(launch)]
fn lstm_step_backward<F: Float, N: Size>(
    table: &Array<u32>,
    gradient: &Array<Vector<F, N>>,
    carried: &Array<Vector<f32, N>>,
    cells: &Array<Vector<f32, N>>,
    forward_gates: &mut Array<Vector<F, N>>,
    reverse_gates: &mut Array<Vector<F, N>>,
    of_cells: &mut Array<Vector<f32, N>>,
    of_gates: &mut Array<Vector<F, N>>,
    step: &Step,
    #[define(F)] _dtype: StorageType,
) {
    if 4 * ABSOLUTE_POS >= of_gates.len() {
        terminate!();
    }
    let at = place(table, step);
    let mut found = Array::<Vector<f32, N>>::new(4usize);
    #[unroll]
    for gate in 0..4usize {
        found[gate] = splat::<N>(0.0f32);
    }
    if at.sequence < step.running {
        let first = 4 * at.token * step.vectors + at.column;
        let input = read::<F, N>(forward_gates, reverse_gates, &at, first);
        let forget = read::<F, N>(forward_gates, reverse_gates, &at, first + step.vectors);
        let update = read::<F, N>(forward_gates, reverse_gates, &at, first + 2 * step.vectors);
        let output = read::<F, N>(forward_gates, reverse_gates, &at, first + 3 * step.vectors);
        let squashed = tanh::<N>(cells[state_index(&at, at.token, step)]);
        let one = splat::<N>(1.0f32);

        let mut of_state = widen::<F, N>(gradient[state_index(&at, at.token, step)]);
        let mut of_cell = splat::<N>(0.0f32);
        if !at.is_last {
            of_state += carried
                [(at.direction * step.earlier_rows + at.sequence) * step.vectors + at.column];
            of_cell = of_cells[state_index(&at, at.sequence, step)];
        }
        of_cell += of_state * output * (one - squashed * squashed);
        of_cells[state_index(&at, at.sequence, step)] = of_cell * forget;

        found[0] = of_cell * update * input * (one - input);
        if step.time > 0 {
            found[1] =
                of_cell * cells[state_index(&at, at.previous, step)] * forget * (one - forget);
        }
        found[2] = of_cell * input * (one - update * update);
        found[3] = of_state * squashed * output * (one - output);
        #[unroll]
        for gate in 0..4usize {
            write::<F, N>(
                forward_gates,
                reverse_gates,
                &at,
                first + gate * step.vectors,
                found[gate],
            );
        }
    }
    let row = ABSOLUTE_POS / step.vectors;
    #[unroll]
    for gate in 0..4usize {
        of_gates[(4 * row + gate) * step.vectors + at.column] = Vector::cast_from(found[gate]);
    }
}
