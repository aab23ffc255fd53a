//! A bidirectional LSTM over sequences of different lengths. Burn's own takes no lengths, so its
//! reverse direction would read the padding first.

use burn::module::Param;
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;

use super::{narrow, orthogonal, product_type, widen, xavier};
use crate::kernels::{Layer, Lstm, Prepared};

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
    ) -> Tensor<B, 2> {
        let directions = [&self.forward, &self.reverse];
        let gates = directions.map(|direction| narrow(project(&direction.input)));
        let weights = directions.map(|direction| direction.recurrent.weight.val());
        let prepared = Prepared::of(self.forward.recurrent.weight.id, [0; 3]);
        let lstm = Lstm { lengths: lengths.to_vec(), factors: product_type(), prepared };
        widen(lstm.apply(gates.into_iter().chain(weights).collect()))
    }
}

#[cfg(test)]
mod tests {
    use burn::nn::{GateController, Lstm, LstmConfig};
    use burn::tensor::{Distribution, Tolerance};
    use burn_flex::Flex;

    use super::*;
    use crate::layers::starts;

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
        let states = lstm.forward(|input| input.forward(tokens.clone()), &lengths);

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
