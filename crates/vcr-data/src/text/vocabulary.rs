//! WordPiece: from a word to token ids.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::RwLock;

use rayon::prelude::*;
use tokenizers::Tokenizer;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use crate::files::write_atomically;
use crate::{Problem, Result, Split};

const UNKNOWN: &str = "[UNK]";
const CLASS: &str = "[CLS]";
const SEPARATOR: &str = "[SEP]";

/// A BERT-style WordPiece tokeniser.
#[derive(Debug)]
pub struct Vocabulary {
    tokenizer: Tokenizer,
    size: usize,
    unknown: u32,
    class: u32,
    separator: u32,
    /// Every epoch meets the same few thousand words again.
    seen: RwLock<HashMap<String, Vec<u32>>>,
}

/// Tokenisers are equal if their tokens and all their rules are.
impl PartialEq for Vocabulary {
    fn eq(&self, other: &Self) -> bool {
        serde_json::to_value(&self.tokenizer).ok() == serde_json::to_value(&other.tokenizer).ok()
    }
}

/// It knows no word.
impl Default for Vocabulary {
    fn default() -> Self {
        Self::of_words(HashSet::new())
    }
}

impl Vocabulary {
    /// Reads a Hugging Face `tokenizer.json`.
    pub fn read(path: &Path) -> Result<Self> {
        let remedy = "use a BERT's tokenizer.json in format 1.0, as `transformers` saves it";
        let problem = |error| Problem::new(path, format!("cannot be read: {error}; {remedy}"));
        Ok(Tokenizer::from_file(path).and_then(Self::new).map_err(problem)?)
    }

    /// Gives each word of a split a token of its own, ignoring case.
    pub fn learn(split: &Split) -> Self {
        let words: HashSet<_> = (split.records().par_iter())
            .fold(HashSet::new, |mut seen, record| {
                let words = record.sentences().flat_map(|sentence| record.words(sentence));
                seen.extend(words.map(|word| word.text));
                seen
            })
            .flatten_iter()
            .collect();
        Self::of_words(words)
    }

    fn of_words(words: HashSet<&str>) -> Self {
        use tokenizers::{
            Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
        };

        let build = || {
            let normalizer = BertNormalizer::default();
            let mut text = PreTokenizedString::from(Vec::from_iter(words).join(" "));
            text.normalize(|part| normalizer.normalize(part))?;
            BertPreTokenizer.pre_tokenize(&mut text)?;
            let parts = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
            let tokens: BTreeSet<_> = parts.into_iter().map(|part| part.0).collect();
            let lines: Vec<_> =
                ["[PAD]", UNKNOWN, CLASS, SEPARATOR].into_iter().chain(tokens).collect();
            let ids = WordPiece::read_bytes(lines.join("\n").as_bytes())?;
            let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(ids).build()?);
            tokenizer.with_normalizer(Some(normalizer))?;
            tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
            Self::new(tokenizer)
        };
        build().expect("BERT's normaliser accepts any text, and the special tokens are there")
    }

    fn new(mut tokenizer: Tokenizer) -> tokenizers::Result<Self> {
        // A "[SEP]" that someone typed is text.
        tokenizer.set_encode_special_tokens(true);
        tokenizer.with_padding(None).with_truncation(None)?;
        let id = |token| tokenizer.token_to_id(token).ok_or(format!("it has no {token}"));
        let (unknown, class, separator) = (id(UNKNOWN)?, id(CLASS)?, id(SEPARATOR)?);
        let size = tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        Ok(Self { tokenizer, size, unknown, class, separator, seen: RwLock::default() })
    }

    /// Writes a `tokenizer.json`.
    pub fn write(&self, path: &Path) -> Result<()> {
        write_atomically(path, |file| Ok(serde_json::to_writer(file, &self.tokenizer)?))
    }

    /// The number of tokens.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The id of `[UNK]`.
    pub fn unknown(&self) -> u32 {
        self.unknown
    }

    /// The id of `[CLS]`.
    pub fn class(&self) -> u32 {
        self.class
    }

    /// The id of `[SEP]`.
    pub fn separator(&self) -> u32 {
        self.separator
    }

    /// The pieces of a word; none for an empty one. A word processor's mark that it does not know is
    /// read as the plain one.
    pub fn pieces(&self, word: &str) -> Vec<u32> {
        const UNPOISONED: &str = "nothing panics while holding the lock";
        if let Some(pieces) = self.seen.read().expect(UNPOISONED).get(word) {
            return pieces.clone();
        }
        let spelling = plain_mark(word).filter(|_| self.tokenizer.token_to_id(word).is_none());
        let encoding = self.tokenizer.encode_fast(spelling.unwrap_or(word), false);
        let pieces = encoding.map_or(vec![self.unknown], |encoding| encoding.get_ids().to_vec());
        self.seen.write().expect(UNPOISONED).insert(word.into(), pieces.clone());
        pieces
    }
}

fn plain_mark(word: &str) -> Option<&'static str> {
    match word {
        "‘" | "’" => Some("'"),
        "“" | "”" => Some("\""),
        "–" | "—" => Some("-"),
        "…" => Some("..."),
        _ => None,
    }
}
