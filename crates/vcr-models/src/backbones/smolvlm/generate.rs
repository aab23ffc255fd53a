//! Greedy decoding of a batch: all prompts in one pass, and then a token of each at a time.

use burn::prelude::*;
use vcr_data::batch::{Candidate, TaskInput};

use super::cache::KeyValueCache;
use super::chat::{Part, Token};
use super::decoder::{DecoderLayer, likeliest};
use super::image::Image;
use super::llama::O_PROJ;
use super::sequences::Sequences;
use super::{Smolvlm, Tags};
use crate::kernels::{Attention, Layer};
use crate::layers::{product_type, select_rows, starts};

/// A reply that is being written.
struct Draft {
    ids: Vec<u32>,
    /// What the decoder reads next; `None` once the reply has ended.
    next: Option<Token>,
    /// The ids of each name that the prompt follows with an object's token, and that object.
    names: Vec<(Vec<u32>, usize)>,
}

impl Draft {
    /// Takes the `likeliest` token, unless a name has just been read: in training, its object's token
    /// came next.
    fn extend(&mut self, likeliest: Option<u32>) {
        let named = self.names.iter().find(|(name, _)| self.ids.ends_with(name));
        self.next = match (self.next, named) {
            (None, _) => None,
            (Some(Token::Id(_)), Some(&(_, object))) => Some(Token::Object(object)),
            _ => {
                self.ids.extend(likeliest);
                likeliest.map(Token::Id)
            }
        };
    }
}

impl<B: Backend> Smolvlm<B> {
    /// For each question, the likeliest tokens after its prompt, until the reply ends or has `most`.
    pub(super) fn decode_greedily(&self, input: &TaskInput<B>, most: usize) -> Vec<Vec<u32>> {
        let (llama, image) = (&self.frozen.llama, self.image(input));
        let (mut states, mut cache) = self.read_prompts(input, &image, most);
        let firsts = input.candidates.iter().step_by(input.dims()[1]);
        let mut drafts = Vec::from_iter(firsts.map(|candidate| self.draft(candidate)));
        // The question of each row of the states and the cache.
        let mut rows = Vec::from_iter(0..drafts.len());
        for step in 1..=most {
            for (&question, id) in rows.iter().zip(likeliest(llama, states)) {
                // A failing device can return any number.
                let goes_on = id != self.frozen.chat.end && (id as usize) < llama.config.vocab_size;
                drafts[question].extend(goes_on.then_some(id));
            }
            let open =
                Vec::from_iter((0..rows.len()).filter(|&row| drafts[rows[row]].next.is_some()));
            if open.is_empty() || step == most {
                break;
            }
            // Copying the cache costs about a step, so ended replies leave it a few at a time.
            if 3 * open.len() <= 2 * rows.len() {
                cache.retain(&open);
                rows = open.iter().map(|&row| rows[row]).collect();
            }
            let next =
                |&question: &usize| (question, drafts[question].next.unwrap_or(Token::Id(0)));
            states = self.embed(&Vec::from_iter(rows.iter().map(next)), &image);
            let (positions, bias) = cache.advance(&input.device());
            let rotary = llama.config.rotary(&positions);
            for (index, layer) in self.writing_layers(&[]).enumerate() {
                let context = cache.attend(index, layer.rotated(states.clone(), &rotary), &bias);
                states = layer.mlp(layer.project(O_PROJ, context) + states);
            }
        }
        drafts.into_iter().map(|draft| draft.ids).collect()
    }

    /// The last state of each prompt, and a cache with room for so many `steps` more.
    fn read_prompts(
        &self,
        input: &TaskInput<B>,
        image: &Image<B>,
        steps: usize,
    ) -> (Tensor<B, 2>, KeyValueCache<B>) {
        let (config, mut prompts) = (&self.frozen.llama.config, Sequences::default());
        for (question, (prompt, _)) in self.tokenize(input).iter().enumerate() {
            prompts.push(question, prompt, &[]);
        }
        prompts.pad(input.padding.round(prompts.tokens.len()));
        let lengths = Vec::from_iter(prompts.list.iter().map(|own| own.prompt.len()));
        let room = input.padding.round(lengths.iter().copied().fold(0, usize::max) + steps);
        let mut cache = KeyValueCache::new(config, lengths.clone(), room, steps);
        let (first_rows, rotary) = (starts(&lengths), config.rotary(&prompts.positions));
        let attention = Attention {
            lengths,
            heads: rotary.heads,
            ends: Some(prompts.ends[..].into()),
            mask: None,
            factors: product_type(),
        };
        let mut states = self.embed(&prompts.tokens, image);
        for layer in self.writing_layers(&first_rows) {
            let rotated = layer.rotated(states.clone(), &rotary);
            cache.push_layer(rotated.clone());
            let context = attention.clone().apply(vec![rotated]);
            states = layer.mlp(layer.project(O_PROJ, context) + states);
        }
        (select_rows(states, prompts.list.iter().map(|own| own.prompt.end - 1)), cache)
    }

    fn writing_layers<'a>(
        &'a self,
        first_rows: &'a [usize],
    ) -> impl Iterator<Item = DecoderLayer<'a, B>> {
        self.layers(first_rows).map(|layer| DecoderLayer { may_round: true, ..layer })
    }

    fn draft(&self, candidate: &Candidate) -> Draft {
        let (spans, mut names) = (candidate.text.iter().flat_map(|text| &text.spans), Vec::new());
        for (piece, span) in candidate.query().zip(spans) {
            if self.config.tags == Tags::Tokens && span.is_person && piece.region > 0 {
                let tokens = self.frozen.chat.reply(&[Part::Text(span.text.clone())]);
                names.push((tokens.iter().filter_map(Token::id).collect(), piece.region));
            }
        }
        names.retain(|(ids, _): &(Vec<u32>, _)| !ids.is_empty());
        Draft { ids: Vec::new(), next: Some(Token::Id(0)), names }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_followed_by_its_object_once_and_an_ended_reply_stays_so() {
        let mut draft =
            Draft { ids: Vec::new(), next: Some(Token::Id(0)), names: vec![(vec![7, 8], 2)] };
        let read = [Some(7), Some(8), Some(9), Some(5), None, Some(6)].map(|id| {
            draft.extend(id);
            draft.next
        });
        let expected = [Token::Id(7), Token::Id(8), Token::Object(2), Token::Id(5)].map(Some);
        assert_eq!(read[..], [&expected[..], &[None; 2]].concat());
        assert_eq!(draft.ids, [7, 8, 5]);
    }
}
