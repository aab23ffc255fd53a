//! Word features from a frozen BERT, as R2C and TAB-VCR use them.

use std::ops::Range;
use std::path::Path;

use burn::prelude::*;
use vcr_data::batch::{Padding, TextEncoding};
use vcr_data::{Phrasing, Vocabulary, Word};

use super::{read_json, to_host};
use crate::layers::{BertConfig, Packing, TextEmbeddings, TextTokens, TransformerLayer};
use crate::{Error, Result};

/// `[CLS]` and two `[SEP]`.
const SPECIALS: usize = 3;
/// Candidates per forward pass.
const SEQUENCES_PER_PASS: usize = 64;

/// Refuses a folder whose `config.json` describes anything but a BERT. It needs no weights, so it
/// can be called before they are downloaded.
pub fn check_bert_folder(folder: &Path) -> Result<()> {
    BertConfig::read_config(folder)?;
    check_bert_tokenizer(folder)
}

/// `transformers` lets `tokenizer_config.json` override the rules in `tokenizer.json`, which are the
/// ones that we apply, so this refuses a folder in which they differ.
pub fn check_bert_tokenizer(folder: &Path) -> Result<()> {
    let path = folder.join("tokenizer_config.json");
    if !path.exists() {
        return Ok(());
    }
    let (settings, rules) =
        (read_json(&path)?, read_json(&folder.join("tokenizer.json"))?["normalizer"].take());
    for (key, rule) in [
        ("do_lower_case", "lowercase"),
        ("strip_accents", "strip_accents"),
        ("tokenize_chinese_chars", "handle_chinese_chars"),
    ] {
        // Accents go with the case, unless they have a rule.
        let applied = rules[rule].as_bool().or(rules["lowercase"].as_bool());
        if settings[key].as_bool().zip(applied).is_some_and(|(stated, applied)| stated != applied) {
            let fault = format!(
                "`{key}` contradicts `normalizer.{rule}` in tokenizer.json; give both the value that you mean"
            );
            return Err(Error::file(&path, fault));
        }
    }
    Ok(())
}

/// Reads `[CLS] query [SEP] response [SEP]` and gives each word the mean of its pieces' states
/// in the second-to-last layer. A query's features therefore depend on the response.
#[derive(Debug)]
pub struct WordEncoder<B: Backend> {
    vocabulary: Vocabulary,
    embeddings: TextEmbeddings<B>,
    layers: Vec<TransformerLayer<B>>,
    config: BertConfig,
    max_pieces: usize,
}

/// One candidate as BERT reads it.
#[derive(Default)]
struct Sequence {
    tokens: Vec<(u32, usize)>,
    /// The tokens that each word is the mean of.
    words: Vec<Range<usize>>,
}

impl<B: Backend> WordEncoder<B> {
    /// Loads `config.json`, `tokenizer.json` and `model.safetensors`. A candidate of more than
    /// `max_pieces` loses pieces from the front of its longer side.
    pub fn load(folder: &Path, max_pieces: usize, device: &B::Device) -> Result<Self> {
        let (config, weights) = BertConfig::read(folder)?;
        let vocabulary = Vocabulary::read(&folder.join("tokenizer.json"))?;
        let max_pieces = max_pieces.max(TextEncoding::MIN_PIECES);
        if vocabulary.size() > config.vocab_size
            || max_pieces > config.max_position_embeddings
            || config.type_vocab_size < 2
        {
            let message = format!(
                "must have room for its tokeniser, two token types and {max_pieces} positions (`text.max_pieces`)"
            );
            return Err(Error::file(&folder.join("config.json"), message));
        }
        let embeddings = weights.load("embeddings.", TextEmbeddings::new(&config, device))?;
        drop(weights);
        // Mapped anew for each layer, the file is never resident beside its copy.
        let layer = |index| {
            let (weights, prefix) =
                (BertConfig::read(folder)?.1, format!("encoder.layer.{index}."));
            Ok(weights.load(&prefix, TransformerLayer::new(&config, device))?.no_grad())
        };
        Ok(Self {
            vocabulary,
            embeddings: embeddings.no_grad(),
            layers: (0..config.num_hidden_layers - 1).map(layer).collect::<Result<_>>()?,
            config,
            max_pieces,
        })
    }

    /// Numbers per word.
    pub fn width(&self) -> usize {
        self.config.hidden_size
    }

    /// For each candidate, row-major `[words, width]`: the query's words, then the response's.
    pub fn encode(&self, candidates: &[Phrasing]) -> Vec<Vec<f32>> {
        let sequences: Vec<_> =
            candidates.iter().map(|candidate| self.lay_out(candidate)).collect();
        // Neighbours in length share a pass, so that attention sees little padding.
        let mut order: Vec<_> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index].tokens.len());
        let mut features = vec![Vec::new(); sequences.len()];
        for pass in order.chunks(SEQUENCES_PER_PASS) {
            let states = self.states(pass.iter().map(|&index| &sequences[index]));
            let mut rest = &states[..];
            for &index in pass {
                let own;
                (own, rest) = rest.split_at(sequences[index].tokens.len() * self.width());
                features[index] = mean_per_word(own, &sequences[index].words, self.width());
            }
        }
        features
    }

    fn states<'a>(&self, sequences: impl Iterator<Item = &'a Sequence>) -> Vec<f32> {
        let (mut tokens, mut lengths) = (TextTokens::default(), Vec::new());
        for sequence in sequences {
            tokens.push_sequence(sequence.tokens.iter().copied());
            lengths.push(sequence.tokens.len());
        }
        let packing = Packing::new(&lengths, 0, self.config.num_attention_heads, Padding::Exact);
        let embedded = self.embeddings.forward(&tokens, None);
        to_host(self.layers.iter().fold(embedded, |states, layer| layer.forward(states, &packing)))
    }

    fn lay_out(&self, candidate: &Phrasing) -> Sequence {
        let pieces = |words: &[Word]| {
            words.iter().map(|word| self.vocabulary.pieces(word.text)).collect::<Vec<_>>()
        };
        let query = [pieces(&candidate.question), pieces(&candidate.given_answer)].concat();
        let response = pieces(&candidate.response);
        let count = |words: &[Vec<u32>]| words.iter().map(Vec::len).sum();
        let excess =
            TextEncoding::excess(count(&query), count(&response), self.max_pieces - SPECIALS);

        let mut sequence = Sequence::default();
        sequence.tokens.push((self.vocabulary.class(), 0));
        sequence.push_side(&query, excess.0, 0, self.vocabulary.separator());
        sequence.push_side(&response, excess.1, 1, self.vocabulary.separator());
        sequence
    }
}

impl Sequence {
    fn push_side(
        &mut self,
        words: &[Vec<u32>],
        mut excess: usize,
        token_type: usize,
        separator: u32,
    ) {
        let first_word = self.words.len();
        for pieces in words {
            let (start, dropped) = (self.tokens.len(), excess.min(pieces.len()));
            excess -= dropped;
            self.tokens.extend(pieces[dropped..].iter().map(|&id| (id, token_type)));
            self.words.push(start..self.tokens.len());
        }
        // A word with no piece copies the next word or, at the end, the separator.
        let mut next = self.tokens.len()..self.tokens.len() + 1;
        self.tokens.push((separator, token_type));
        for word in self.words[first_word..].iter_mut().rev() {
            if Range::is_empty(word) {
                *word = next;
            }
            next = word.clone();
        }
    }
}

fn mean_per_word(states: &[f32], words: &[Range<usize>], width: usize) -> Vec<f32> {
    let mut means = vec![0.0; words.len() * width];
    for (mean, pieces) in means.chunks_mut(width).zip(words) {
        for state in states[pieces.start * width..pieces.end * width].chunks(width) {
            mean.iter_mut().zip(state).for_each(|(sum, value)| *sum += value / pieces.len() as f32);
        }
    }
    means
}
