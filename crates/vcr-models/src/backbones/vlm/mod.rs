//! GIST on a generative vision-language model, SmolVLM or Qwen3-VL: a frozen decoder with LoRA
//! adapters, and an image tower that is frozen or has adapters too.

mod beams;
mod chat;
mod config;
mod family;
mod generate;
mod heads;
mod image;
mod letters;
mod likelihood;
mod maps;
mod peft;
mod pictures;
mod qwen3_vl;
mod sequences;
mod smolvlm;
mod tags;
mod template;
#[cfg(test)]
mod token_parity;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use crate::decoder::{Decoder, Position};
use crate::layers::lora::{Adapter, Rounding};
use crate::layers::{narrow, select_rows};
use crate::tower::Tower;
use crate::{Backbone, Prediction};
use chat::{Chat, Part, Token};
pub use config::{Scoring, VlmConfig};
use family::{Family, Grid};
use heads::MeasuredHeads;
use image::{Image, grids_of};
use maps::{Readout, Watched};
use sequences::{Sequence, Sequences};
pub use tags::Tags;

/// The name in [`TaskInput::image_inputs`] of the tower's tokens.
pub const IMAGE_TOKENS: &str = "image tokens";
/// That of the patches, which a tower that is trained reads.
pub const PIXELS: &str = "pixels";

/// A chat model that scores the choices in one of [three ways](Scoring), and writes text.
#[derive(Module, Debug)]
pub struct Vlm<B: Backend> {
    /// For each layer, one for each projection.
    adapters: Vec<Vec<Adapter<B>>>,
    measured: Option<MeasuredHeads<B>>,
    /// Absent if it is frozen: then a batch has its tokens.
    tower: Option<Tower<B>>,
    #[module(skip)]
    frozen: Arc<Frozen>,
    #[module(skip)]
    config: VlmConfig,
}

struct Frozen {
    decoder: Decoder,
    chat: Chat,
    family: Family,
}

impl std::fmt::Debug for Frozen {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.decoder.config.fmt(f)
    }
}

/// One task of one question, with its tags written out.
struct Question {
    /// Of its picture.
    grid: Grid,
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
                chat.prompt(own.grid, &own.turns()),
                own.choices.iter().map(|text| chat.reply(text)).collect(),
            )
        };
        questions.par_iter().map(tokenize).collect()
    }
}

impl<B: Backend> Backbone<B> for Vlm<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        if self.config.scoring == Scoring::Letters && letters::CHOICES.contains(&input.dims()[1]) {
            self.score_by_letters(input)
        } else {
            self.score_by_likelihood(input)
        }
    }

    fn encode_images(&self, input: &TaskInput<B>) -> Option<BTreeMap<String, Tensor<B, 3>>> {
        Some([(IMAGE_TOKENS.into(), self.tokens_from_pixels(input)?)].into())
    }

    fn calibrate(self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
        self.with_heads_stored(inputs)
    }

    fn generate(&self, input: &TaskInput<B>, most_tokens: usize) -> Option<Vec<String>> {
        Some(self.write(input, most_tokens))
    }
}

impl<B: Backend> Vlm<B> {
    fn image(&self, input: &TaskInput<B>) -> Image<B> {
        let tokens = input.image_inputs.get(IMAGE_TOKENS).cloned();
        Image::of(input, tokens.or_else(|| self.tokens_from_pixels(input)), &self.frozen.family)
    }

    fn questions(&self, input: &TaskInput<B>) -> Vec<Question> {
        let write = |(candidates, corners, grid): (&[Candidate], &Vec<_>, _)| {
            let texts = candidates.iter().map(|own| self.config.tags.write(own, corners));
            let [question, answer, _] = self.config.tags.write(&candidates[0], corners);
            Question {
                grid,
                query: if answer.is_empty() { vec![question] } else { vec![question, answer] },
                choices: texts.map(|[.., choice]| choice).collect(),
            }
        };
        let candidates = input.candidates.chunks(input.dims()[1]);
        izip!(candidates, &input.objects.corners, grids_of(input)).map(write).collect()
    }

    /// The decoder's embeddings of tokens with their questions. A word has zeros where the image's
    /// tokens have their further parts.
    fn embed(&self, tokens: &[(usize, Token)], image: &Image<B>) -> Tensor<B, 2> {
        let id = |token: &(usize, Token)| Some(token.1.id()? as usize);
        let ids = Vec::from_iter(BTreeSet::from_iter(tokens.iter().filter_map(id).chain([0])));
        let (device, width) = (image.table.device(), image.table.dims()[1]);
        let mut table = self.frozen.decoder.embed_tokens.rows(&ids, &device);
        if let more @ 1.. = width - table.dims()[1] {
            table = Tensor::cat(vec![table, Tensor::zeros([ids.len(), more], &device)], 1);
        }
        let mut seen = Vec::new();
        let rows = Vec::from_iter(tokens.iter().map(|&(question, token)| {
            match token {
                Token::Id(id) => return ids.partition_point(|&other| other < id as usize),
                Token::Image(at) => seen.push(image.row(question, at)),
                Token::Object(at) => seen.push(image.row(question, image.tokens + at)),
            }
            ids.len() + seen.len() - 1
        }));
        if !seen.is_empty() {
            table = Tensor::cat(vec![table, select_rows(image.table.clone(), seen)], 0);
        }
        select_rows(table, rows)
    }

    fn positions(&self, input: &TaskInput<B>, sequences: &Sequences) -> Vec<Position> {
        let (grids, layout) = (grids_of(input), &self.frozen.family.layout);
        sequences.positions(|question, prompt| layout.positions(grids[question], prompt))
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
        let (image, rotary) =
            (self.image(input), decoder.config.rotary(&self.positions(input, &sequences)));
        let mut watched = Watched {
            attention: sequences.attention(rotary.heads),
            readout: Readout::new(&sequences, looking, image.tokens, round, &device),
            heads,
            width: decoder.config.head_width(),
            on_image: Vec::new(),
        };
        let first_rows = sequences.first_rows();
        // Rounding here would reach a trained tower's gradients, which are sensitive to it.
        let rounding = Rounding {
            is_allowed: B::ad_enabled(&device) && self.tower.is_none(),
            exact_rows: &first_rows,
        };
        let states = narrow(self.embed(&sequences.tokens, &image));
        let states = decoder.forward(states, &rotary, &self.adapters, rounding, &mut watched);

        let maps = image.on_objects(Tensor::cat(watched.on_image, 1).swap_dims(1, 2).flatten(1, 2));
        let objects = maps.dims()[2];
        (states, maps.reshape([batch, choices, heads.len(), objects]))
    }
}
