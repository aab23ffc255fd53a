//! GIST on a generative vision-language model: SmolVLM's frozen decoder, with LoRA adapters.
//!
//! Marafioti et al., 2025, [SmolVLM](https://arxiv.org/abs/2504.05299).

mod beams;
mod chat;
mod config;
mod generate;
mod heads;
mod image;
mod letters;
mod likelihood;
mod maps;
mod sequences;
mod tags;
mod template;
#[cfg(test)]
mod token_parity;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use crate::decoder::Decoder;
use crate::encoders::TokenGrid;
use crate::layers::lora::{self, Adapter, Rounding};
use crate::layers::{narrow, select_rows};
use crate::{Backbone, Prediction};
use chat::{Chat, Part, Token};
pub use config::{Scoring, SmolvlmConfig};
use heads::MeasuredHeads;
use image::{Image, tiles_of};
use maps::{Readout, Watched};
use sequences::{Sequence, Sequences};
pub use tags::Tags;

/// The name in [`TaskInput::image_inputs`] of what an
/// [`ImageTokenizer`](crate::encoders::ImageTokenizer) gives.
pub const IMAGE_TOKENS: &str = "smolvlm";

/// A chat model that scores the choices in one of [three ways](Scoring), and writes text.
#[derive(Module, Debug)]
pub struct Smolvlm<B: Backend> {
    /// For each layer, one for each projection.
    adapters: Vec<Vec<Adapter<B>>>,
    measured: Option<MeasuredHeads<B>>,
    #[module(skip)]
    frozen: Arc<Frozen>,
    #[module(skip)]
    config: SmolvlmConfig,
}

struct Frozen {
    decoder: Decoder,
    chat: Chat,
    grid: TokenGrid,
}

impl std::fmt::Debug for Frozen {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.decoder.config.fmt(f)
    }
}

/// One task of one question, with its tags written out.
struct Question {
    /// The rows and columns of its picture.
    tiles: [usize; 2],
    /// The question, and any given answer.
    query: Vec<Vec<Part>>,
    choices: Vec<Vec<Part>>,
}

impl Question {
    fn turns(&self) -> Vec<&[Part]> {
        self.query.iter().map(Vec::as_slice).collect()
    }

    /// Each question's prompt, and its choices as the assistant's replies.
    fn as_replies(questions: &[Self], chat: &Chat) -> Vec<(Vec<Token>, Vec<Vec<Token>>)> {
        let tokenize = |own: &Self| {
            (
                chat.prompt(own.tiles, &own.turns()),
                own.choices.iter().map(|text| chat.reply(text)).collect(),
            )
        };
        questions.par_iter().map(tokenize).collect()
    }
}

impl<B: Backend> Backbone<B> for Smolvlm<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        if self.config.scoring == Scoring::Letters && letters::CHOICES.contains(&input.dims()[1]) {
            self.score_by_letters(input)
        } else {
            self.score_by_likelihood(input)
        }
    }

    fn calibrate(self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
        self.with_heads_stored(inputs)
    }

    fn generate(&self, input: &TaskInput<B>, most_tokens: usize) -> Option<Vec<String>> {
        Some(self.write(input, most_tokens))
    }
}

impl<B: Backend> Smolvlm<B> {
    /// What PEFT keeps in `adapter_config.json`, apart from the base model's name, and in
    /// `adapter_model.safetensors`.
    pub fn to_peft(&self) -> (serde_json::Value, BTreeMap<String, TensorData>) {
        let config = serde_json::json!({
            "peft_type": "LORA",
            "r": self.config.rank,
            "lora_alpha": self.config.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": lora::target_modules(self.adapters.iter().flatten()),
            "inference_mode": true,
        });
        (config, lora::in_peft_layout(self.adapters.iter().flatten()))
    }

    fn image(&self, input: &TaskInput<B>) -> Image<B> {
        Image::of(input, self.frozen.grid, self.frozen.decoder.config.hidden_size)
    }

    fn questions(&self, input: &TaskInput<B>) -> Vec<Question> {
        let write = |(candidates, corners, tiles): (&[Candidate], &Vec<_>, _)| {
            let texts = candidates.iter().map(|own| self.config.tags.write(own, corners));
            let [question, answer, _] = self.config.tags.write(&candidates[0], corners);
            Question {
                tiles,
                query: if answer.is_empty() { vec![question] } else { vec![question, answer] },
                choices: texts.map(|[.., choice]| choice).collect(),
            }
        };
        let candidates = input.candidates.chunks(input.dims()[1]);
        izip!(candidates, &input.objects.corners, tiles_of(input)).map(write).collect()
    }

    /// `[tokens, width]`, for tokens with their questions.
    fn embed(&self, tokens: &[(usize, Token)], image: &Image<B>) -> Tensor<B, 2> {
        let id = |token: &(usize, Token)| Some(token.1.id()? as usize);
        let ids =
            Vec::from_iter(std::collections::BTreeSet::from_iter(tokens.iter().filter_map(id)));
        let words = self.frozen.decoder.embed_tokens.rows(&ids, &image.tokens.device());
        let own = Tensor::cat(vec![image.tokens.clone(), image.pooled()], 1);
        let (per_question, objects) = (own.dims()[1], image.tokens.dims()[1]);
        let rows = tokens.iter().map(|&(question, token)| match token {
            Token::Id(id) => ids.partition_point(|&other| other < id as usize),
            Token::Image(at) => ids.len() + question * per_question + at,
            Token::Object(at) => ids.len() + question * per_question + objects + at,
        });
        select_rows(Tensor::cat(vec![words, own.flatten(0, 1)], 0), rows)
    }

    /// The last layer's states, and the maps of these `heads`, `[batch, choices, heads, objects]`.
    /// `looking` has each question's prompt, and the tokens whose attention makes each choice's map.
    fn pass(
        &self,
        input: &TaskInput<B>,
        mut sequences: Sequences,
        looking: &[Sequence],
        heads: &[[usize; 2]],
    ) -> (Tensor<B, 2>, Tensor<B, 4>) {
        let (decoder, [batch, choices]) = (&self.frozen.decoder, input.dims());
        let (round, device) = (|size| input.padding.round(size), input.device());
        sequences.pad(round(sequences.tokens.len()));
        let (image, rotary) = (self.image(input), decoder.config.rotary(&sequences.positions));
        let mut watched = Watched {
            attention: sequences.attention(rotary.heads),
            readout: Readout::new(&sequences, looking, image.tokens.dims()[1], round, &device),
            heads,
            width: decoder.config.head_width(),
            on_image: Vec::new(),
        };
        let first_rows = sequences.first_rows();
        let rounding = Rounding { is_allowed: B::ad_enabled(&device), exact_rows: &first_rows };
        let states = narrow(self.embed(&sequences.tokens, &image));
        let states = decoder.forward(states, &rotary, &self.adapters, rounding, &mut watched);

        let maps = image.on_objects(Tensor::cat(watched.on_image, 1).swap_dims(1, 2).flatten(1, 2));
        let objects = maps.dims()[2];
        (states, maps.reshape([batch, choices, heads.len(), objects]))
    }
}
