//! The LSTM, one direction after the other.

use std::ops::Range;

use fused_ops::math::{sigmoid, tanh};
use fused_ops::{Matrix, Outputs, in_parallel};

use super::product::View;
use crate::kernels::{Lstm, unpack};

/// Sequences per task. Each task runs all of its steps without waiting for another.
const SEQUENCES_PER_TASK: usize = 128;

pub fn lstm(lstm: Lstm, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let [forward, reverse, forward_weight, reverse_weight] = unpack(inputs);
    let (tokens, hidden) = (forward.rows(), forward_weight.rows());
    let directions = [
        (run(&forward, &forward_weight, &lstm.steps(false)), forward_weight),
        (run(&reverse, &reverse_weight, &lstm.steps(true)), reverse_weight),
    ];
    let mut output = Matrix::zeros(tokens, 2 * hidden);
    for (direction, (traces, _)) in directions.iter().enumerate() {
        put_in_token_order(traces, |trace| &trace.states, &mut output, direction * hidden);
    }
    Outputs::new(output, move |gradient, _| {
        let [forward, reverse] = directions;
        let [of_forward, of_forward_weight] = run_backward(forward.0, &forward.1, &gradient, 0);
        let [of_reverse, of_reverse_weight] =
            run_backward(reverse.0, &reverse.1, &gradient, hidden);
        [of_forward, of_reverse, of_forward_weight, of_reverse_weight].map(Some).into()
    })
}

/// `steps` lists the tokens of each time step, where a sequence keeps its place.
fn run(inputs: &Matrix, recurrent: &Matrix, steps: &[Vec<usize>]) -> Vec<Trace> {
    // Dealt out in turn, so that every task gets long and short sequences.
    let tasks = steps[0].len().div_ceil(SEQUENCES_PER_TASK).next_multiple_of(2).min(steps[0].len());
    in_parallel(
        (0..tasks).map(|task| Trace::new(steps, task, tasks)).collect(),
        #[inline(always)]
        |trace| trace.forward(inputs, recurrent),
    )
}

/// The gradients of a direction's gates and weights. Its states begin at column `first`.
fn run_backward(
    traces: Vec<Trace>,
    recurrent: &Matrix,
    gradient: &Matrix,
    first: usize,
) -> [Matrix; 2] {
    let hidden = recurrent.rows();
    let rows: Vec<_> = recurrent.values().chunks(4 * hidden).collect();
    let transposed = (0..4 * hidden).flat_map(|column| rows.iter().map(move |row| row[column]));
    let transposed = Matrix::new(transposed.collect(), hidden);
    let traces = in_parallel(
        traces,
        #[inline(always)]
        |trace| trace.backward(gradient, first, &transposed),
    );
    let mut of_recurrent = Matrix::zeros(hidden, 4 * hidden);
    for Trace { steps, states, gates, .. } in traces.iter().filter(|t| t.steps.len() > 1) {
        let earlier =
            steps.windows(2).map(|s| &states[s[0].start * hidden..][..s[1].len() * hidden]);
        let earlier = earlier.collect::<Vec<_>>().concat();
        let later = View::new(&gates[steps[1].start * 4 * hidden..], 4 * hidden);
        View::new(&earlier, hidden).transposed().add_product(later, of_recurrent.values_mut());
    }
    let mut of_gates = Matrix::zeros(gradient.rows(), 4 * hidden);
    put_in_token_order(&traces, |trace| &trace.gates, &mut of_gates, 0);
    [of_gates, of_recurrent]
}

/// Some of the sequences, with a row per token in the order of time.
#[derive(Default)]
struct Trace {
    tokens: Vec<usize>,
    /// The rows of each step.
    steps: Vec<Range<usize>>,
    /// After their activations; the backward pass replaces them by their inputs' gradients.
    gates: Vec<f32>,
    cells: Vec<f32>,
    states: Vec<f32>,
}

impl Trace {
    fn new(steps: &[Vec<usize>], task: usize, tasks: usize) -> Self {
        let mut trace = Self::default();
        for step in steps.iter().take_while(|step| step.len() > task) {
            let start = trace.tokens.len();
            trace.tokens.extend(step[task..].iter().step_by(tasks));
            trace.steps.push(start..trace.tokens.len());
        }
        trace
    }

    #[inline(always)]
    fn forward(mut self, inputs: &Matrix, recurrent: &Matrix) -> Self {
        let (hidden, rows) = (recurrent.rows(), self.tokens.len());
        let Self { tokens, steps, gates, cells, states } = &mut self;
        gates.reserve_exact(rows * 4 * hidden);
        (*cells, *states) = (vec![0.0; rows * hidden], vec![0.0; rows * hidden]);
        for (time, step) in steps.iter().enumerate() {
            tokens[step.clone()].iter().for_each(|&token| gates.extend(inputs.row(token)));
            let gates = &mut gates[step.start * 4 * hidden..];
            let own = step.start * hidden..step.end * hidden;
            if time > 0 {
                let first = steps[time - 1].start * hidden;
                let earlier = first..first + own.len();
                View::new(&states[earlier.clone()], hidden).add_product(View::of(recurrent), gates);
                cells.copy_within(earlier, own.start);
            }
            // Activations run over the whole step, since a narrow row would not fill the vectors.
            // The update's is tanh x = 2 σ(2x) − 1.
            for gates in gates.chunks_mut(4 * hidden) {
                gates[2 * hidden..3 * hidden].iter_mut().for_each(|update| *update *= 2.0);
            }
            for gate in gates.iter_mut() {
                *gate = sigmoid(*gate);
            }
            let (cells, states) = (&mut cells[own.clone()], &mut states[own]);
            for (gates, cell) in gates.chunks_mut(4 * hidden).zip(cells.chunks_exact_mut(hidden)) {
                let [input, forget, update, _] = quarters(gates, hidden);
                for at in 0..hidden {
                    update[at] = 2.0 * update[at] - 1.0;
                    cell[at] = forget[at].mul_add(cell[at], input[at] * update[at]);
                }
            }
            for (state, &cell) in states.iter_mut().zip(&*cells) {
                *state = tanh(cell);
            }
            for (gates, state) in gates.chunks(4 * hidden).zip(states.chunks_mut(hidden)) {
                state
                    .iter_mut()
                    .zip(&gates[3 * hidden..])
                    .for_each(|(state, output)| *state *= output);
            }
        }
        self
    }

    #[inline(always)]
    fn backward(mut self, gradient: &Matrix, first: usize, transposed: &Matrix) -> Self {
        let Self { tokens, steps, gates, cells, .. } = &mut self;
        let hidden = transposed.columns();
        let zeros = vec![0.0; steps[0].len() * hidden];
        let (mut of_states, mut of_cells) = (zeros.clone(), zeros.clone());
        for (time, step) in steps.iter().enumerate().rev() {
            let earlier = if time > 0 { &cells[steps[time - 1].start * hidden..] } else { &zeros };
            let gates = &mut gates[step.start * 4 * hidden..step.end * 4 * hidden];
            for (place, (row, gates)) in step.clone().zip(gates.chunks_mut(4 * hidden)).enumerate()
            {
                let [input, forget, update, output] = quarters(gates, hidden);
                let upstream = &gradient.row(tokens[row])[first..][..hidden];
                let (cell, earlier) =
                    (&cells[row * hidden..][..hidden], &earlier[place * hidden..][..hidden]);
                let of_state = &of_states[place * hidden..][..hidden];
                let of_cell = &mut of_cells[place * hidden..][..hidden];
                for at in 0..hidden {
                    let (whole, squashed, o) =
                        (upstream[at] + of_state[at], tanh(cell[at]), output[at]);
                    of_cell[at] += whole * o * (1.0 - squashed * squashed);
                    output[at] = whole * squashed * o * (1.0 - o);
                }
                for at in 0..hidden {
                    let (i, f, u, whole) = (input[at], forget[at], update[at], of_cell[at]);
                    input[at] = whole * u * i * (1.0 - i);
                    forget[at] = whole * earlier[at] * f * (1.0 - f);
                    update[at] = whole * i * (1.0 - u * u);
                    of_cell[at] = whole * f;
                }
            }
            if time > 0 {
                let of_states = &mut of_states[..step.len() * hidden];
                of_states.fill(0.0);
                View::new(gates, 4 * hidden).add_product(View::of(transposed), of_states);
            }
        }
        self
    }
}

#[inline(always)]
fn quarters(gates: &mut [f32], hidden: usize) -> [&mut [f32]; 4] {
    let (input, rest) = gates.split_at_mut(hidden);
    let (forget, rest) = rest.split_at_mut(hidden);
    let (update, output) = rest.split_at_mut(hidden);
    [input, forget, update, &mut output[..hidden]]
}

/// Copies each token's `values` to its row of `output`, from column `first` on.
fn put_in_token_order(
    traces: &[Trace],
    values: fn(&Trace) -> &[f32],
    output: &mut Matrix,
    first: usize,
) {
    let (mut sources, width) = (vec![&[][..]; output.rows()], output.columns());
    for trace in traces {
        let rows = values(trace).chunks(values(trace).len() / trace.tokens.len());
        trace.tokens.iter().zip(rows).for_each(|(&token, row)| sources[token] = row);
    }
    output.map_chunks(|offset, chunk| {
        for (row, source) in chunk.chunks_mut(width).zip(&sources[offset / width..]) {
            row[first..][..source.len()].copy_from_slice(source);
        }
    });
}
