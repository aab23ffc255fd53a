//! The keys and values of the tokens so far, for a batch of sequences that are being written.

use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::llama::LlamaConfig;
use crate::layers::{MASKED, exact_product, select_rows, starts};

/// Each sequence has the same room: its prompt padded to the longest, and then what it writes. So no
/// shape changes from step to step.
pub struct KeyValueCache<B: Backend> {
    /// For each layer, its keys and its values: `[sequences × key heads, room, head width]`.
    layers: Vec<[Tensor<B, 3>; 2]>,
    prompt_lengths: Vec<usize>,
    /// The places of the first written token, and of the next one.
    first: usize,
    next: usize,
    room: usize,
    heads: usize,
    key_heads: usize,
    width: usize,
}

impl<B: Backend> KeyValueCache<B> {
    /// Each sequence can take so many `steps` after its prompt.
    pub fn new(
        config: &LlamaConfig,
        prompt_lengths: Vec<usize>,
        room: usize,
        steps: usize,
    ) -> Self {
        Self {
            layers: Vec::new(),
            prompt_lengths,
            first: room - steps,
            next: room - steps,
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

    /// Makes room for one more token of each sequence. Returns their positions, and the bias that
    /// hides from them the padding and what is still to come.
    pub fn advance(&mut self, device: &B::Device) -> (Vec<usize>, Tensor<B, 3>) {
        let mut bias = Vec::new();
        for &length in &self.prompt_lengths {
            let is_seen = |place| place < length || (self.first..=self.next).contains(&place);
            let row = Vec::from_iter(
                (0..self.room).map(|place| if is_seen(place) { 0.0 } else { MASKED }),
            );
            bias.extend(row.repeat(self.key_heads));
        }
        let shape = [self.prompt_lengths.len() * self.key_heads, 1, self.room];
        let positions =
            self.prompt_lengths.iter().map(|length| length + self.next - self.first).collect();
        self.next += 1;
        (positions, Tensor::from_data(TensorData::new(bias, shape), device))
    }

    /// Stores the new tokens of a layer, and returns their contexts, `[sequences, heads × width]`.
    pub fn attend(
        &mut self,
        layer: usize,
        rotated: Tensor<B, 2>,
        bias: &Tensor<B, 3>,
    ) -> Tensor<B, 2> {
        let (Self { heads, key_heads, width, next, .. }, sequences) = (&*self, rotated.dims()[0]);
        let (groups, group, width, next) =
            (sequences * key_heads, heads / key_heads, *width, *next);
        let queries = rotated.clone().narrow(1, 0, heads * width).reshape([groups, group, width]);
        let new = self.keys_and_values(rotated, &Vec::from_iter(0..sequences), 1);
        for (cached, new) in self.layers[layer].iter_mut().zip(new) {
            cached.inplace(|all| all.slice_assign([0..groups, next - 1..next, 0..width], new));
        }
        let [keys, values] = self.layers[layer].clone();
        let scores = exact_product(queries, keys.transpose()) / (width as f64).sqrt();
        exact_product(softmax(scores + bias.clone(), 2), values)
            .reshape([sequences, self.heads * width])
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
