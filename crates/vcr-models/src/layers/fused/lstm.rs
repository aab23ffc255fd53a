//! One direction of an LSTM, over all its time steps.

use std::ops::Range;

use super::Reverse;
use super::math::{sigmoid, tanh};
use super::matrix::{Matrix, View, in_parallel};

/// Sequences per task. Each task runs all of its steps without waiting for another.
const SEQUENCES_PER_TASK: usize = 128;

/// `inputs` has each token's four gates before the recurrence. `steps` lists the tokens of each
/// time step, where a sequence keeps its place and the longest come first. Other rows give 0.
pub fn lstm([inputs, recurrent]: [Matrix; 2], steps: &[Vec<usize>]) -> (Matrix, Reverse<2>) {
    let (tokens, hidden) = (inputs.rows(), recurrent.rows());
    // Dealt out in turn, so that every task gets long and short sequences.
    let tasks = steps[0].len().div_ceil(SEQUENCES_PER_TASK).next_multiple_of(2).min(steps[0].len());
    let traces = in_parallel(
        (0..tasks).map(|task| Trace::new(steps, task, tasks)).collect(),
        #[inline(always)]
        |trace| trace.forward(&inputs, &recurrent),
    );
    let output = in_token_order(&traces, |trace| &trace.states, tokens, hidden);

    let reverse = move |gradient: Matrix, _| {
        let transposed = (0..4 * hidden * hidden).map(|at| recurrent.row(at % hidden)[at / hidden]);
        let transposed = Matrix::new(transposed.collect(), hidden);
        let traces = in_parallel(
            traces,
            #[inline(always)]
            |trace| trace.backward(&gradient, &transposed),
        );
        let mut of_recurrent = Matrix::zeros(hidden, 4 * hidden);
        for Trace { steps, states, gates, .. } in traces.iter().filter(|t| t.steps.len() > 1) {
            let earlier =
                steps.windows(2).map(|s| &states[s[0].start * hidden..][..s[1].len() * hidden]);
            let earlier = earlier.collect::<Vec<_>>().concat();
            let later = View::new(&gates[steps[1].start * 4 * hidden..], 4 * hidden);
            View::new(&earlier, hidden).transposed().add_product(later, of_recurrent.values_mut());
        }
        [in_token_order(&traces, |trace| &trace.gates, tokens, 4 * hidden), of_recurrent].map(Some)
    };
    (output, Box::new(reverse))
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
        let mut carried = vec![0.0; steps[0].len() * hidden];
        for (time, step) in steps.iter().enumerate() {
            tokens[step.clone()].iter().for_each(|&token| gates.extend(inputs.row(token)));
            let gates = &mut gates[step.start * 4 * hidden..];
            if time > 0 {
                let earlier = &states[steps[time - 1].start * hidden..][..step.len() * hidden];
                View::new(earlier, hidden).add_product(recurrent.view(), gates);
            }
            let running = gates.chunks_mut(4 * hidden).zip(carried.chunks_mut(hidden));
            for (row, (gates, cell)) in step.clone().zip(running) {
                let [input, forget, update, output] = quarters(gates, hidden);
                let (cell, state) = (&mut cell[..hidden], &mut states[row * hidden..][..hidden]);
                for at in 0..hidden {
                    (input[at], forget[at]) = (sigmoid(input[at]), sigmoid(forget[at]));
                    (update[at], output[at]) = (tanh(update[at]), sigmoid(output[at]));
                }
                for at in 0..hidden {
                    cell[at] = forget[at].mul_add(cell[at], input[at] * update[at]);
                    state[at] = output[at] * tanh(cell[at]);
                }
                cells[row * hidden..][..hidden].copy_from_slice(cell);
            }
        }
        self
    }

    #[inline(always)]
    fn backward(mut self, gradient: &Matrix, transposed: &Matrix) -> Self {
        let Self { tokens, steps, gates, cells, .. } = &mut self;
        let hidden = gradient.columns();
        let zeros = vec![0.0; steps[0].len() * hidden];
        let (mut of_states, mut of_cells) = (zeros.clone(), zeros.clone());
        for (time, step) in steps.iter().enumerate().rev() {
            let earlier = if time > 0 { &cells[steps[time - 1].start * hidden..] } else { &zeros };
            let gates = &mut gates[step.start * 4 * hidden..step.end * 4 * hidden];
            for (place, (row, gates)) in step.clone().zip(gates.chunks_mut(4 * hidden)).enumerate()
            {
                let [input, forget, update, output] = quarters(gates, hidden);
                let upstream = &gradient.row(tokens[row])[..hidden];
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
                View::new(gates, 4 * hidden).add_product(transposed.view(), of_states);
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

fn in_token_order(
    traces: &[Trace],
    values: fn(&Trace) -> &[f32],
    tokens: usize,
    width: usize,
) -> Matrix {
    let mut sources = vec![None; tokens];
    for trace in traces {
        for (&token, row) in trace.tokens.iter().zip(values(trace).chunks(width)) {
            sources[token] = Some(row);
        }
    }
    let mut output = Matrix::zeros(tokens, width);
    output.map_chunks(|offset, chunk| {
        for (row, source) in chunk.chunks_mut(width).zip(&sources[offset / width..]) {
            source.inspect(|source| row.copy_from_slice(source));
        }
    });
    output
}
