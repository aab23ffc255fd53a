//! The keys and values of the tokens so far, for a batch of sequences that are being written.

use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::DecoderConfig;
use crate::layers::{MASKED, exact_product, select_rows, starts};

/// Each sequence has the same room: its prompt padded to the longest, and then what it writes. So no
/// shape changes from step to step. Its beams share that room, with a place for each at every step.
/// A beam sees only its ancestors' places, so nothing is copied when one takes over from another.
pub struct KeyValueCache<B: Backend> {
    /// For each layer, its keys and its values: `[sequences × key heads, room, head width]`.
    layers: Vec<[Tensor<B, 3>; 2]>,
    prompt_lengths: Vec<usize>,
    /// The place of the first written token.
    first: usize,
    steps_taken: usize,
    beams: usize,
    room: usize,
    heads: usize,
    key_heads: usize,
    width: usize,
}

impl<B: Backend> KeyValueCache<B> {
    /// Each sequence can take so many `steps` after its prompt.
    pub fn new(
        config: &DecoderConfig,
        prompt_lengths: Vec<usize>,
        room: usize,
        steps: usize,
        beams: usize,
    ) -> Self {
        Self {
            layers: Vec::new(),
            prompt_lengths,
            first: room - steps * beams,
            steps_taken: 0,
            beams,
            room,
            heads: config.num_attention_heads,
            key_heads: config.key_heads(),
            width: config.head_width(),
        }
    }

    /// Adds a layer. `rotated` holds the queries, keys and values of all prompts, one after another.
    pub fn push_layer(&mut self, rotated: Tensor<B, 2>) {
        let mut rows = Vec::new();
        for (start, &length) in starts(&self.prompt_lengths).into_iter().zip(&self.prompt_lengths) {
            rows.extend((0..self.room).map(|place| start + place.min(length - 1)));
        }
        self.layers.push(self.keys_and_values(rotated, &rows, self.room));
    }

    /// `rows` of `rotated` are so many `places` for each sequence.
    fn keys_and_values(
        &self,
        rotated: Tensor<B, 2>,
        rows: &[usize],
        places: usize,
    ) -> [Tensor<B, 3>; 2] {
        let Self { heads, key_heads, width, .. } = *self;
        let by_head = rotated.clone().reshape([rotated.dims()[0] * 3 * heads, width]);
        [heads, 2 * heads].map(|first| {
            let mut chosen = Vec::new();
            for sequence in rows.chunks(places) {
                // Every head has a copy of the key that it shares.
                for head in (first..first + heads).step_by(heads / key_heads) {
                    chosen.extend(sequence.iter().map(|row| row * 3 * heads + head));
                }
            }
            select_rows(by_head.clone(), chosen).reshape([
                rows.len() / places * key_heads,
                places,
                width,
            ])
        })
    }

    /// Makes room for one more token of each beam, whose `lanes` say which beam it was at each step.
    /// Returns the bias that hides all other places from them.
    pub fn advance(&mut self, lanes: &[&[usize]], device: &B::Device) -> Tensor<B, 3> {
        let mut bias = Vec::new();
        for (&length, lanes) in self.prompt_lengths.iter().zip(lanes.chunks(self.beams)) {
            let mut rows = vec![MASKED; self.beams * self.room];
            for (row, lanes) in rows.chunks_mut(self.room).zip(lanes) {
                row[..length].fill(0.0);
                for (step, lane) in lanes.iter().enumerate() {
                    row[self.first + step * self.beams + lane] = 0.0;
                }
            }
            bias.extend(rows.repeat(self.key_heads));
        }
        self.steps_taken += 1;
        let shape = [lanes.len() * self.key_heads, 1, self.room];
        Tensor::from_data(TensorData::new(bias, shape), device)
    }

    /// Stores the new tokens of a layer, and returns their contexts, `[sequences × beams, heads × width]`.
    pub fn attend(
        &mut self,
        layer: usize,
        rotated: Tensor<B, 2>,
        bias: &Tensor<B, 3>,
    ) -> Tensor<B, 2> {
        let Self { heads, key_heads, width, beams, room, .. } = *self;
        let rows = rotated.dims()[0];
        let (sequences, group) = (rows / beams, heads / key_heads);
        let (groups, end) = (sequences * key_heads, self.first + self.steps_taken * beams);
        let queries = (rotated.clone().narrow(1, 0, heads * width))
            .reshape([sequences, beams, key_heads, group * width])
            .swap_dims(1, 2)
            .reshape([groups, beams * group, width]);
        let new = self.keys_and_values(rotated, &Vec::from_iter(0..rows), beams);
        for (cached, new) in self.layers[layer].iter_mut().zip(new) {
            cached.inplace(|all| all.slice_assign([0..groups, end - beams..end, 0..width], new));
        }
        let [keys, values] = self.layers[layer].clone();
        let scores = exact_product(queries, keys.transpose()) / (width as f64).sqrt();
        let weights = softmax(scores.reshape([groups * beams, group, room]) + bias.clone(), 2);
        exact_product(weights.reshape([groups, beams * group, room]), values)
            .reshape([sequences, key_heads, beams, group * width])
            .swap_dims(1, 2)
            .reshape([rows, heads * width])
    }

    /// Keeps only these sequences.
    pub fn retain(&mut self, kept: &[usize]) {
        let (sequences, shape) =
            (self.prompt_lengths.len(), [kept.len() * self.key_heads, self.room, self.width]);
        for cached in self.layers.iter_mut().flatten() {
            cached.inplace(|all| {
                let rows = all.reshape([sequences, self.key_heads * self.room * self.width]);
                select_rows(rows, kept.iter().copied()).reshape(shape)
            });
        }
        self.prompt_lengths = kept.iter().map(|&sequence| self.prompt_lengths[sequence]).collect();
    }
}
