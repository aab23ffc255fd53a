//! Writing for a batch: all prompts in one pass, and then a token of each beam at a time.

use burn::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use super::beams::{Rules, Search};
use super::chat::{Part, Token};
use super::image::Image;
use super::sequences::Sequences;
use super::{Tags, Vlm};
use crate::decoder::{KeyValueCache, Position};
use crate::kernels::Layer;
use crate::layers::lora::Rounding;
use crate::layers::select_rows;

impl<B: Backend> Vlm<B> {
    /// For each question, the text that follows its prompt, until it ends or has `most` tokens.
    pub(super) fn write(&self, input: &TaskInput<B>, most: usize) -> Vec<String> {
        let (decoder, image, beams) = (&self.frozen.decoder, self.image(input), self.config.beams);
        let length_penalty = self.config.length_penalty as f32;
        let rules = Rules { beams, length_penalty, end: self.frozen.chat.end };
        let (mut states, mut cache, last_positions) = self.read_prompts(input, &image, most);
        let firsts = input.candidates.iter().step_by(input.dims()[1]);
        let mut searches = Vec::from_iter(firsts.map(|own| Search::new(rules, self.names(own))));
        // The question of each sequence in the cache.
        let mut cached = Vec::from_iter(0..searches.len());
        for step in 1..=most {
            let tokens = decoder.likeliest(states, beams);
            for (&question, tokens) in cached.iter().zip(tokens.chunks(tokens.len() / cached.len()))
            {
                searches[question].step(tokens, step == most);
            }
            let open = Vec::from_iter(
                (0..cached.len()).filter(|&at| !searches[cached[at]].open.is_empty()),
            );
            if open.is_empty() {
                break;
            }
            // Copying the cache costs about a step, so ended replies leave it a few at a time.
            if 3 * open.len() <= 2 * cached.len() {
                cache.retain(&open);
                cached = open.iter().map(|&at| cached[at]).collect();
            }
            let (mut tokens, mut lanes) = (Vec::new(), Vec::new());
            for (&question, beam) in
                cached.iter().flat_map(|own| (0..beams).map(move |at| (own, at)))
            {
                let draft = searches[question].open.get(beam);
                tokens.push((question, draft.map_or(Token::Id(0), |draft| draft.next)));
                lanes.push(draft.map_or(&[][..], |draft| &draft.lanes));
            }
            let bias = cache.advance(&lanes, &input.device());
            let position =
                |&(question, _): &(usize, _)| last_positions[question].map(|at| at + step);
            let positions = Vec::from_iter(tokens.iter().map(position));
            states = decoder.forward(
                self.embed(&tokens, &image),
                &decoder.config.rotary(&positions),
                &self.adapters,
                Rounding { is_allowed: true, exact_rows: &[] },
                &mut |layer, rotated| cache.attend(layer, rotated, &bias),
            );
        }
        searches.iter().map(|search| self.frozen.chat.decode(search.best())).collect()
    }

    /// The last state of each prompt, a cache with room for so many `steps` more, and each one's last position.
    fn read_prompts(
        &self,
        input: &TaskInput<B>,
        image: &Image<B>,
        steps: usize,
    ) -> (Tensor<B, 2>, KeyValueCache<B>, Vec<Position>) {
        let (decoder, mut prompts) = (&self.frozen.decoder, Sequences::default());
        for (question, asked) in self.questions(input).iter().enumerate() {
            prompts.push(question, &self.frozen.chat.prompt(asked.grid, &asked.turns()), &[]);
        }
        prompts.pad(input.padding.round(prompts.tokens.len()));
        let lengths = Vec::from_iter(prompts.list.iter().map(|own| own.prompt.len()));
        let (longest, beams) = (lengths.iter().copied().fold(0, usize::max), self.config.beams);
        let room = input.padding.round(longest + steps * beams);
        let mut cache = KeyValueCache::new(&decoder.config, lengths, room, steps, beams);
        let attention = prompts.attention(decoder.config.num_attention_heads);
        let positions = self.positions(input, &prompts);
        let states = decoder.forward(
            self.embed(&prompts.tokens, image),
            &decoder.config.rotary(&positions),
            &self.adapters,
            Rounding { is_allowed: true, exact_rows: &prompts.first_rows() },
            &mut |_, rotated: Tensor<B, 2>| {
                cache.push_layer(rotated.clone());
                attention.clone().apply(vec![rotated])
            },
        );
        let lasts = prompts.list.iter().map(|own| own.prompt.end - 1);
        (select_rows(states, lasts.clone()), cache, lasts.map(|row| positions[row]).collect())
    }

    /// The ids of each name that the prompt follows with an object's token, and that object.
    fn names(&self, candidate: &Candidate) -> Vec<(Vec<u32>, usize)> {
        let (spans, mut names) = (candidate.text.iter().flat_map(|text| &text.spans), Vec::new());
        for (piece, span) in candidate.query().zip(spans) {
            if self.config.tags == Tags::Tokens && span.is_person && piece.region > 0 {
                let [name, spaced] = [span.text.clone(), format!(" {}", span.text)].map(Part::Text);
                let chat = &self.frozen.chat;
                for tokens in [chat.reply(&[name]), chat.encode([&spaced].into_iter())] {
                    names.push((tokens.iter().filter_map(Token::id).collect(), piece.region));
                }
            }
        }
        names.retain(|(ids, _): &(Vec<u32>, _)| !ids.is_empty());
        names
    }
}
