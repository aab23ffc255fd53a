//! A bidirectional LSTM over sequences of different lengths. Burn's own takes no lengths, so its
//! reverse direction would read the padding first.

use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use super::{indices, starts};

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

    /// # Shapes
    ///
    /// - tokens: `[tokens, input]`, sequence after sequence
    /// - output: `[tokens, 2 × hidden]`
    pub fn forward(&self, tokens: Tensor<B, 2>, lengths: &[usize]) -> Tensor<B, 2> {
        // With the longest first, the sequences still running at any step are a prefix.
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.sort_by_key(|&sequence| std::cmp::Reverse(lengths[sequence]));
        let running: Vec<_> = (0..lengths[order[0]])
            .map(|step| order.partition_point(|&s| lengths[s] > step))
            .collect();
        let starts = starts(lengths);

        let run = |direction: &Direction<B>, place: &dyn Fn(usize, usize) -> usize| {
            let by_step: Vec<_> = (running.iter().enumerate())
                .flat_map(|(step, &count)| order[..count].iter().map(move |&s| (s, step)))
                .map(|(sequence, step)| starts[sequence] + place(lengths[sequence], step))
                .collect();
            let mut by_sequence = vec![0; by_step.len()];
            by_step.iter().enumerate().for_each(|(at, &token)| by_sequence[token] = at);
            let device = tokens.device();
            let states =
                direction.forward(tokens.clone().select(0, indices(by_step, &device)), &running);
            states.select(0, indices(by_sequence, &device))
        };
        let forward = run(&self.forward, &|_, step| step);
        let reverse = run(&self.reverse, &|length, step| length - 1 - step);
        Tensor::cat(vec![forward, reverse], 1)
    }
}

impl<B: Backend> Direction<B> {
    /// `tokens` holds `running[0]` first tokens, then `running[1]` second ones, and so on.
    fn forward(&self, tokens: Tensor<B, 2>, running: &[usize]) -> Tensor<B, 2> {
        let mut states: Vec<Tensor<B, 2>> = Vec::with_capacity(running.len());
        let mut cell: Option<Tensor<B, 2>> = None;
        for mut gates in split_rows(self.input.forward(tokens), running) {
            let [rows, width] = gates.dims();
            let still_running =
                |t: Tensor<B, 2>| if t.dims()[0] == rows { t } else { t.narrow(0, 0, rows) };
            if let Some(state) = states.last() {
                gates = gates + self.recurrent.forward(still_running(state.clone()));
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
        Tensor::cat(states, 0)
    }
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
    use burn::module::Param;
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
    fn equals_burns_lstm_on_each_sequence_alone() {
        let device = Default::default();
        Flex::seed(&device, 0);
        let lengths = [2, 5, 1, 5, 3];
        let lstm = BiLstm::<Flex>::new(5, 3, &device);
        let tokens = Tensor::random([16, 5], Distribution::Normal(0.0, 1.0), &device);
        let states = lstm.forward(tokens.clone(), &lengths);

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
