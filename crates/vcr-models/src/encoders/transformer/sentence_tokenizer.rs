//! From a sentence to the token ids that SigLIP's text tower reads.

use std::path::Path;

use serde_json::json;
use tokenizers::{Encoding, Tokenizer, TruncationParams};

use crate::encoders::{read_json, require_values};
use crate::{Error, Result};

/// As in SigLIP's training, the text is in lower case and padded to the full length.
#[derive(Debug)]
pub struct SentenceTokenizer {
    tokenizer: Tokenizer,
    padding: u32,
    length: usize,
    /// The first SigLIP's tokeniser deletes all punctuation, and its `tokenizer.json` only most.
    deletes_marks: bool,
}

impl SentenceTokenizer {
    /// Reads `tokenizer.json` and `tokenizer_config.json`, for a tower with so many positions and `ids`.
    pub fn read(folder: &Path, length: usize, ids: usize) -> Result<Self> {
        let (path, settings_path) =
            (folder.join("tokenizer.json"), folder.join("tokenizer_config.json"));
        let settings = read_json(&settings_path)?;
        require_values(
            &settings_path,
            &settings,
            &[("do_lower_case", json!(true)), ("padding_side", json!("right"))],
        )?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| Error::file(&path, error))?;
        let cut = TruncationParams { max_length: length.max(2), ..Default::default() };
        tokenizer
            .with_padding(None)
            .with_truncation(Some(cut))
            .map_err(|error| Error::file(&path, error))?;
        // A "</s>" that someone typed is text.
        tokenizer.set_encode_special_tokens(true);
        let named = &settings["pad_token"];
        let padding = named
            .as_str()
            .or(named["content"].as_str())
            .and_then(|token| tokenizer.token_to_id(token));
        let fits = tokenizer.get_vocab(true).into_values().all(|id| (id as usize) < ids);
        let fault = "must be the model's own, with the `pad_token` of its tokenizer_config.json";
        let padding = padding.filter(|_| fits).ok_or_else(|| Error::file(&path, fault))?;
        let deletes_marks = settings["tokenizer_class"] == "SiglipTokenizer";
        Ok(Self { tokenizer, padding, length, deletes_marks })
    }

    /// Tokens per sentence.
    pub fn length(&self) -> usize {
        self.length
    }

    /// A long sentence loses its end.
    pub fn ids(&self, sentence: &str) -> Vec<u32> {
        let mut ids = self.encode(sentence).get_ids().to_vec();
        ids.resize(self.length, self.padding);
        ids
    }

    /// Whether `sentence` is that long.
    pub fn cuts(&self, sentence: &str) -> bool {
        // A token has a byte or more, and a tokeniser adds a few.
        sentence.len() + 4 > self.length && !self.encode(sentence).get_overflowing().is_empty()
    }

    /// Whether release 86c5ec8 gave `sentence` other ids, so that what it has stored must not be used.
    pub fn was_misread(&self, sentence: &str) -> bool {
        self.deletes_marks && sentence.contains(['/', '<', '>'])
    }

    fn encode(&self, sentence: &str) -> Encoding {
        let mut text = sentence.to_lowercase();
        text.retain(|c| !(self.deletes_marks && c.is_ascii_punctuation()));
        self.tokenizer.encode_fast(text, true).unwrap_or_default()
    }
}
