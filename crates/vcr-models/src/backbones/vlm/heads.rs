//! Choosing the attention heads that give the maps. Most heads do not localise.

use std::sync::{Arc, OnceLock};

use burn::module::Param;
use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::chat::Token;
use super::sequences::Sequences;
use super::{Question, Vlm};

/// The most questions that heads are measured on.
const QUESTIONS: usize = 64;

/// Heads that are chosen by measurement, and then kept with the weights.
#[derive(Module, Debug)]
pub struct MeasuredHeads<B: Backend> {
    /// `[heads, 2]`: the layer and the head of each. Negative until they are measured.
    chosen: Param<Tensor<B, 2>>,
    /// The same on the host, so that no pass waits for the device.
    #[module(skip)]
    known: Arc<OnceLock<Vec<[usize; 2]>>>,
}

impl<B: Backend> MeasuredHeads<B> {
    pub fn new(count: usize, device: &B::Device) -> Self {
        let chosen = Param::from_tensor(Tensor::full([count, 2], -1.0, device));
        Self { chosen: chosen.set_require_grad(false), known: Arc::default() }
    }

    /// Those in the weights, if the model has such: so many `layers` with so many `heads`.
    fn stored(&self, layers: usize, heads: usize) -> Option<Vec<[usize; 2]>> {
        let numbers: Vec<f32> = self.chosen.val().into_data().iter().collect();
        let below =
            |number: f32, end| (0.0..end as f32).contains(&number).then_some(number as usize);
        numbers
            .chunks(2)
            .map(|pair| Some([below(pair[0], layers)?, below(pair[1], heads)?]))
            .collect()
    }
}

impl<B: Backend> Vlm<B> {
    /// The `[layer, head]` of each of its maps. A model that has never been trained chooses them on
    /// the first `input` that it gets.
    pub fn heads(&self, input: &TaskInput<B>) -> &[[usize; 2]] {
        self.heads_by(&mut std::iter::once_with(|| input.clone()))
    }

    /// The same model, with a map for every head.
    pub fn with_every_head(mut self) -> Self {
        self.config.maps = self.every_head();
        self
    }

    pub(super) fn with_heads_stored(
        mut self,
        inputs: &mut dyn Iterator<Item = TaskInput<B>>,
    ) -> Self {
        let numbers =
            Vec::from_iter(self.heads_by(inputs).as_flattened().iter().map(|&at| at as f32));
        if let Some(measured) = self.measured.as_mut().filter(|_| self.config.maps.is_empty()) {
            measured.chosen = measured.chosen.clone().map(|old| {
                Tensor::from_data(TensorData::new(numbers.clone(), old.dims()), &old.device())
            });
        }
        self
    }

    fn heads_by(&self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> &[[usize; 2]] {
        let Some(measured) = self.measured.as_ref().filter(|_| self.config.maps.is_empty()) else {
            return &self.config.maps;
        };
        let (layers, heads) = (self.adapters.len(), self.frozen.decoder.config.num_attention_heads);
        measured
            .known
            .get_or_init(|| measured.stored(layers, heads).unwrap_or_else(|| self.choose(inputs)))
    }

    /// As `[layer, head]`.
    pub fn every_head(&self) -> Vec<[usize; 2]> {
        let heads = self.frozen.decoder.config.num_attention_heads;
        (0..self.adapters.len() * heads).map(|at| [at / heads, at % heads]).collect()
    }

    /// The heads that find the objects best. Where that decides nothing, those nearest the middle layer.
    fn choose(&self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Vec<[usize; 2]> {
        let (mut heads, mut seen) =
            (Vec::from_iter(self.every_head().into_iter().map(|own| (own, 0.0))), 0);
        let without_gradients = self.clone().no_grad();
        while seen < QUESTIONS
            && let Some(input) = inputs.next()
        {
            without_gradients.add_shares(&input, &mut heads);
            seen += input.dims()[0];
        }
        let middle = self.adapters.len() / 2;
        heads.sort_by_key(|([layer, _], _)| layer.abs_diff(middle));
        heads.sort_by(|a, b| f32::total_cmp(&b.1, &a.1));
        let mut best = Vec::from_iter(heads.iter().take(self.config.heads).map(|own| own.0));
        best.sort();
        best
    }

    /// Adds to each head the share of its map that is on the boxes that a choice tags. A choice without a
    /// tag gets an object's token, so that any data will do. No label is needed.
    fn add_shares(&self, input: &TaskInput<B>, heads: &mut [([usize; 2], f32)]) {
        let (mut sequences, mut tagged) = (Sequences::default(), Vec::new());
        let asked = Question::as_replies(&self.questions(input), &self.frozen.chat);
        for (question, (prompt, mut replies)) in asked.into_iter().enumerate() {
            // The whole image comes first, and is no box.
            let (boxes, choices) = (input.objects.corners[question].len() - 1, replies.len());
            for (choice, reply) in replies.iter_mut().enumerate() {
                let regions = input.candidates[question * choices + choice].response.iter();
                let mut objects =
                    Vec::from_iter(regions.map(|piece| piece.region).filter(|&at| at > 0));
                if objects.is_empty() && boxes > 0 {
                    objects.push(1 + choice * boxes / choices);
                    reply.insert(reply.len().min(1), Token::Object(objects[0]));
                }
                tagged.push((objects, boxes));
            }
            sequences.push(question, &prompt, &replies);
        }
        let looking = sequences.list.clone();
        let (_, maps) = self.pass(input, sequences, &looking, &self.every_head());
        let (width, maps) = (maps.dims()[3], Vec::from_iter(maps.into_data().iter::<f32>()));
        for (maps, (objects, boxes)) in maps.chunks(heads.len() * width).zip(tagged) {
            for (map, (_, total)) in maps.chunks(width).zip(&mut *heads) {
                let on_tagged: f32 =
                    (1..=boxes).filter(|at| objects.contains(at)).map(|at| map[at]).sum();
                *total += on_tagged / map[1..=boxes].iter().sum::<f32>().max(f32::MIN_POSITIVE);
            }
        }
    }
}
