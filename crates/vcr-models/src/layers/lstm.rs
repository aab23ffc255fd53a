//! A bidirectional LSTM over sequences of different lengths. Burn's own takes no lengths, so its
//! reverse direction would read the padding first.

use burn::module::Param;
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use vcr_data::batch::Padding;

use super::{fused, indices, orthogonal, product, starts, xavier};

#[derive(Module, Debug)]
pub struct BiLstm<B: Backend> {
    forward: Direction<B>,
    reverse: Direction<B>,
}

/// The gates are in PyTorch's order: input, forget, cell, output.
#[derive(Module, Debug)]
struct Direction<B: Backend> {
    input: Linear<B>,
    recurrent: Linear<B>,
}

impl<B: Backend> BiLstm<B> {
    pub fn new(input: usize, hidden: usize, device: &B::Device) -> Self {
        let bound = (hidden as f64).sqrt().recip();
        let gates = |width| {
            LinearConfig::new(width, 4 * hidden)
                .with_initializer(Initializer::Uniform { min: -bound, max: bound })
        };
        let direction = || Direction {
            input: gates(input).init(device),
            recurrent: gates(hidden).with_bias(false).init(device),
        };
        Self { forward: direction(), reverse: direction() }
    }

    /// R2C's start: Xavier's input weights, orthogonal recurrent ones, and a forget gate's bias of 1.
    pub fn orthogonal(input: usize, hidden: usize, device: &B::Device) -> Self {
        let bias = [0.0, 1.0, 0.0, 0.0].map(|value| vec![value; hidden]).concat();
        let direction = || Direction {
            input: Linear {
                bias: Some(Param::from_tensor(Tensor::from_floats(&bias[..], device))),
                ..xavier(input, 4 * hidden, device)
            },
            recurrent: Linear { weight: orthogonal([hidden, 4 * hidden], device), bias: None },
        };
        Self { forward: direction(), reverse: direction() }
    }

    /// `project` applies a direction's input layer to the tokens, as cheaply as its caller can.
    ///
    /// # Shapes
    ///
    /// - what `project` returns: `[tokens, 4 × hidden]`, sequence after sequence and then any filler
    /// - output: `[tokens, 2 × hidden]`
    pub fn forward(
        &self,
        project: impl Fn(&Linear<B>) -> Tensor<B, 2>,
        lengths: &[usize],
        padding: Padding,
    ) -> Tensor<B, 2> {
        let directions = [(&self.forward, false), (&self.reverse, true)];
        let states = directions.map(|(direction, is_reverse)| {
            let inputs = [project(&direction.input), direction.recurrent.weight.val()];
            let steps = steps(lengths, is_reverse);
            match fused::is_available::<B>() {
                true => fused::run(inputs, |inputs| fused::lstm(inputs, &steps)),
                false => plain_lstm(inputs, &steps, padding),
            }
        });
        Tensor::cat(states.to_vec(), 1)
    }
}

/// The tokens of each time step. With the longest sequence first, those still running at any step
/// are a prefix.
fn steps(lengths: &[usize], is_reverse: bool) -> Vec<Vec<usize>> {
    let mut sequences: Vec<_> = starts(lengths).into_iter().zip(lengths.iter().copied()).collect();
    sequences.sort_by_key(|&(_, length)| std::cmp::Reverse(length));
    let step = |time: usize| {
        let running = sequences.iter().take_while(|&&(_, length)| length > time);
        running
            .map(|(start, length)| start + if is_reverse { length - 1 - time } else { time })
            .collect()
    };
    (0..sequences[0].1).map(step).collect()
}

fn plain_lstm<B: Backend>(
    [inputs, recurrent]: [Tensor<B, 2>; 2],
    steps: &[Vec<usize>],
    padding: Padding,
) -> Tensor<B, 2> {
    let running: Vec<_> = steps.iter().map(|step| padding.round(step.len())).collect();
    let (mut by_time, mut by_token) = (Vec::new(), vec![0; inputs.dims()[0]]);
    for (step, rows) in steps.iter().zip(&running) {
        (by_time.len()..).zip(step).for_each(|(row, &token)| by_token[token] = row);
        by_time.extend(step.iter().copied().chain(std::iter::repeat(0)).take(*rows));
    }

    let device = inputs.device();
    let mut states: Vec<Tensor<B, 2>> = Vec::with_capacity(running.len());
    let mut cell: Option<Tensor<B, 2>> = None;
    for mut gates in split_rows(inputs.select(0, indices(by_time, &device)), &running) {
        let [rows, width] = gates.dims();
        let still_running =
            |t: Tensor<B, 2>| if t.dims()[0] == rows { t } else { t.narrow(0, 0, rows) };
        if let Some(state) = states.last() {
            gates = gates + product(still_running(state.clone()), recurrent.clone());
        }
        let [input, forget, update, output] =
            [0, 1, 2, 3].map(|gate| gates.clone().narrow(1, gate * width / 4, width / 4));
        let mut next = sigmoid(input) * update.tanh();
        if let Some(cell) = cell {
            next = next + sigmoid(forget) * still_running(cell);
        }
        states.push(sigmoid(output) * next.clone().tanh());
        cell = Some(next);
    }
    Tensor::cat(states, 0).select(0, indices(by_token, &device))
}

/// Splits by halves, because the backward of each slice fills a tensor as large as its source.
fn split_rows<B: Backend>(rows: Tensor<B, 2>, counts: &[usize]) -> Vec<Tensor<B, 2>> {
    if counts.len() == 1 {
        return vec![rows];
    }
    let (early, late) = counts.split_at(counts.len() / 2);
    let middle: usize = early.iter().sum();
    let mut parts = split_rows(rows.clone().slice_dim(0, ..middle), early);
    parts.extend(split_rows(rows.slice_dim(0, middle..), late));
    parts
}

#[cfg(test)]
mod tests {
    use burn::nn::{GateController, Lstm, LstmConfig};
    use burn::tensor::{Distribution, Tolerance};
    use burn_flex::Flex;

    use super::*;

    fn as_burn_lstm(direction: &Direction<Flex>) -> Lstm<Flex> {
        let part = |linear: &Linear<Flex>, gate: usize| Linear {
            weight: Param::from_tensor(linear.weight.val().narrow(1, 3 * gate, 3)),
            bias: linear
                .bias
                .as_ref()
                .map(|bias| Param::from_tensor(bias.val().narrow(0, 3 * gate, 3))),
        };
        let gate = |gate| GateController {
            input_transform: part(&direction.input, gate),
            hidden_transform: part(&direction.recurrent, gate),
        };
        let mut lstm = LstmConfig::new(5, 3, true).init(&Default::default());
        (lstm.input_gate, lstm.forget_gate, lstm.cell_gate, lstm.output_gate) =
            (gate(0), gate(1), gate(2), gate(3));
        lstm
    }

    #[test]
    fn the_kernel_equals_the_plain_form() {
        let many: Vec<_> = (0..300).map(|sequence| 1 + sequence * 7 % 11).collect();
        for (lengths, padding) in
            [(&[1][..], Padding::Exact), (&[4, 1], Padding::Exact), (&many, Padding::Buckets)]
        {
            let steps = steps(lengths, true);
            fused::testing::assert_same(
                [[lengths.iter().sum(), 36], [9, 36]],
                |[x, w]| {
                    fused::run([x, w.clone() * 0.3], |x| fused::lstm(x, &steps))
                        + w.mean().unsqueeze()
                },
                |[x, w]| plain_lstm([x, w.clone() * 0.3], &steps, padding) + w.mean().unsqueeze(),
            );
        }
    }

    #[test]
    fn equals_burns_lstm_on_each_sequence_alone() {
        let device = Default::default();
        Flex::seed(&device, 0);
        let lengths = [2, 5, 1, 5, 3];
        let lstm = BiLstm::<Flex>::new(5, 3, &device);
        let tokens = Tensor::random([16, 5], Distribution::Normal(0.0, 1.0), &device);
        let states = lstm.forward(|input| input.forward(tokens.clone()), &lengths, Padding::Exact);

        for (start, length) in starts(&lengths).into_iter().zip(lengths) {
            let alone = tokens.clone().narrow(0, start, length).unsqueeze::<3>();
            let forward = as_burn_lstm(&lstm.forward).forward(alone.clone(), None).0;
            let reverse = as_burn_lstm(&lstm.reverse).forward(alone.flip([1]), None).0.flip([1]);
            let expected = Tensor::cat(vec![forward, reverse], 2).squeeze_dim::<2>(0).into_data();
            let found = states.clone().narrow(0, start, length).into_data();
            found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-5));
        }
    }
}
