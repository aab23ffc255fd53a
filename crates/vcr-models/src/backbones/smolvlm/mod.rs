//! GIST on a generative vision-language model: SmolVLM's frozen decoder, with LoRA adapters.
//!
//! Marafioti et al., 2025, [SmolVLM](https://arxiv.org/abs/2504.05299).
//!
//! ```text
//! score = (log p(choice | image, query) − log p(choice)) / temperature
//! ```

mod adapters;
mod cache;
mod chat;
mod config;
mod decoder;
mod generate;
mod image;
mod llama;
mod maps;
mod sequences;
mod tags;
mod template;
#[cfg(test)]
mod token_parity;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::prelude::*;
use rayon::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use crate::kernels::Attention;
use crate::layers::{narrow, product_type, select_rows, starts, sum_rows};
use crate::{Backbone, Prediction};
use adapters::Adapter;
use chat::{Chat, Token};
pub use config::SmolvlmConfig;
use decoder::DecoderLayer;
use image::Image;
use llama::Llama;
use maps::Readout;
use sequences::{Sequences, Target};
pub use tags::Tags;

/// The name in [`TaskInput::image_inputs`] of what an
/// [`ImageTokenizer`](crate::encoders::ImageTokenizer) gives.
pub const IMAGE_TOKENS: &str = "smolvlm";

/// Scores a choice by how much likelier the image and the query make it as the assistant's reply.
#[derive(Module, Debug)]
pub struct Smolvlm<B: Backend> {
    /// For each layer, one for each projection.
    adapters: Vec<Vec<Adapter<B>>>,
    #[module(skip)]
    frozen: Arc<Frozen>,
    #[module(skip)]
    config: SmolvlmConfig,
}

struct Frozen {
    llama: Llama,
    chat: Chat,
    /// Tokens per side of the image.
    side: usize,
}

impl std::fmt::Debug for Frozen {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.llama.config.fmt(f)
    }
}

/// What one pass finds.
struct Pass<B: Backend> {
    /// The replies are all the candidates, and then all of them again after an empty prompt.
    targets: Vec<Target>,
    /// `[targets, 1]`
    log_likelihoods: Tensor<B, 2>,
    /// `[batch, choices, maps, objects]`
    maps: Tensor<B, 4>,
}

impl<B: Backend> Backbone<B> for Smolvlm<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let (Pass { targets, log_likelihoods, maps }, count) =
            (self.pass(input), input.candidates.len());
        let terms = targets.iter().enumerate().map(|(index, target)| (target.reply, index));
        let sums = sum_rows(log_likelihoods, 2 * count, terms);
        let (asked, blank) = (sums.clone().narrow(0, 0, count), sums.narrow(0, count, count));
        let scores = (asked.clone() - blank).reshape(input.dims()) / self.config.temperature;
        let prediction = Prediction::new(scores).with_maps(maps);
        if !B::ad_enabled(&input.device()) {
            return prediction;
        }
        let lengths = targets.chunk_by(|a, b| a.reply == b.reply).take(count);
        let factors = lengths.map(|reply| -1.0 / reply.len() as f32).collect();
        let factors = Tensor::from_data(TensorData::new(factors, input.dims()), &input.device());
        prediction.with_writing_losses(asked.reshape(input.dims()) * factors)
    }

    fn generate(&self, input: &TaskInput<B>, most_tokens: usize) -> Option<Vec<String>> {
        let written = self.decode_greedily(input, most_tokens);
        Some(written.iter().map(|ids| self.frozen.chat.decode(ids)).collect())
    }
}

impl<B: Backend> Smolvlm<B> {
    /// For each candidate, the log-probability of each of its response's tokens, and of its end.
    pub fn log_likelihoods(&self, input: &TaskInput<B>) -> Vec<Vec<f32>> {
        let Pass { targets, log_likelihoods, .. } = self.pass(input);
        let mut replies = vec![Vec::new(); 2 * input.candidates.len()];
        for (target, value) in targets.iter().zip(log_likelihoods.into_data().iter()) {
            replies[target.reply].push(value);
        }
        replies.truncate(input.candidates.len());
        replies
    }

    /// The `[layer, head]` of each of its maps.
    pub fn heads(&self) -> &[[usize; 2]] {
        &self.config.maps
    }

    /// The same model, with a map for every head.
    pub fn with_every_head(mut self) -> Self {
        let heads = self.frozen.llama.config.num_attention_heads;
        self.config.maps =
            (0..self.adapters.len() * heads).map(|at| [at / heads, at % heads]).collect();
        self
    }

    /// What PEFT keeps in `adapter_config.json`, apart from the base model's name, and in
    /// `adapter_model.safetensors`.
    pub fn to_peft(&self) -> (serde_json::Value, BTreeMap<String, TensorData>) {
        let config = serde_json::json!({
            "peft_type": "LORA",
            "r": self.config.rank,
            "lora_alpha": self.config.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": adapters::target_modules(),
            "inference_mode": true,
        });
        let tensors = self.layers(&[]).enumerate().flat_map(|(index, layer)| {
            adapters::in_peft_layout(index, layer.adapters, &layer.frozen.projections)
        });
        (config, tensors.collect())
    }

    fn layers<'a>(&'a self, first_rows: &'a [usize]) -> impl Iterator<Item = DecoderLayer<'a, B>> {
        let pairs = self.frozen.llama.layers.iter().zip(&self.adapters);
        let may_round = B::ad_enabled(&self.adapters[0][0].parameters()[0].device());
        pairs.map(move |(frozen, adapters)| DecoderLayer {
            frozen,
            adapters,
            first_rows,
            may_round,
        })
    }

    fn image(&self, input: &TaskInput<B>) -> Image<B> {
        Image::of(input, self.frozen.side, self.frozen.llama.config.hidden_size)
    }

    /// Each question's prompt and replies.
    fn tokenize(&self, input: &TaskInput<B>) -> Vec<(Vec<Token>, Vec<Vec<Token>>)> {
        let (chat, tags) = (&self.frozen.chat, self.config.tags);
        let tokenize = |(candidates, corners): (&[Candidate], &Vec<_>)| {
            let texts = Vec::from_iter(candidates.iter().map(|own| tags.write(own, corners)));
            let [question, answer, _] = &texts[0];
            let turns =
                if answer.is_empty() { &[&question[..]][..] } else { &[&question[..], answer] };
            (chat.prompt(turns), texts.iter().map(|[.., reply]| chat.reply(reply)).collect())
        };
        input
            .candidates
            .par_chunks(input.dims()[1])
            .zip(&input.objects.corners)
            .map(tokenize)
            .collect()
    }

    /// `[tokens, width]`, for tokens with their questions.
    fn embed(&self, tokens: &[(usize, Token)], image: &Image<B>) -> Tensor<B, 2> {
        let id = |token: &(usize, Token)| Some(token.1.id()? as usize);
        let ids =
            Vec::from_iter(std::collections::BTreeSet::from_iter(tokens.iter().filter_map(id)));
        let words = self.frozen.llama.embed_tokens.rows(&ids, &image.tokens.device());
        let own = Tensor::cat(vec![image.tokens.clone(), image.pooled()], 1);
        let (per_question, objects) = (own.dims()[1], image.tokens.dims()[1]);
        let rows = tokens.iter().map(|&(question, token)| match token {
            Token::Id(id) => ids.partition_point(|&other| other < id as usize),
            Token::Image(at) => ids.len() + question * per_question + at,
            Token::Object(at) => ids.len() + question * per_question + objects + at,
        });
        select_rows(Tensor::cat(vec![words, own.flatten(0, 1)], 0), rows)
    }

    fn pass(&self, input: &TaskInput<B>) -> Pass<B> {
        let (Frozen { llama, chat, .. }, [batch, choices]) = (&*self.frozen, input.dims());
        let (asked, blank, mut sequences) =
            (self.tokenize(input), chat.prompt(&[]), Sequences::default());
        for is_blank in [false, true] {
            for (question, (prompt, replies)) in asked.iter().enumerate() {
                sequences.push(question, if is_blank { &blank } else { prompt }, replies);
            }
        }
        let round = |size| input.padding.round(size);
        sequences.pad(round(sequences.tokens.len()));
        let (image, rotary) = (self.image(input), llama.config.rotary(&sequences.positions));
        let readout = Readout::new(&sequences, &sequences.list[..batch], round, &input.device());
        let attention = Attention {
            lengths: sequences.list.iter().map(|sequence| sequence.rows().len()).collect(),
            heads: rotary.heads,
            ends: Some(sequences.ends[..].into()),
            mask: None,
            factors: product_type(),
        };

        let (mut states, mut attended) =
            (narrow(self.embed(&sequences.tokens, &image)), Vec::new());
        let first = starts(&attention.lengths);
        for (index, layer) in self.layers(&first).enumerate() {
            let heads = self.config.maps.iter().filter(|pair| pair[0] == index).map(|pair| pair[1]);
            let heads = Vec::from_iter(heads);
            if !heads.is_empty() {
                let rotated = layer.rotated(states.clone(), &rotary);
                attended.push(readout.attention(rotated, &heads, llama.config.head_width()));
            }
            states = layer.mlp(layer.attend(states, &rotary, &attention));
        }

        let maps = image.on_objects(Tensor::cat(attended, 1).swap_dims(1, 2).flatten(1, 2));
        let objects = maps.dims()[2];
        let targets = sequences.targets(chat.end);
        Pass {
            log_likelihoods: decoder::log_likelihoods(llama, states, &targets),
            targets,
            maps: maps.reshape([batch, choices, self.config.maps.len(), objects]),
        }
    }
}
