//! Sentence vectors from SigLIP's text tower.

use std::path::Path;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use serde_json::json;

use super::SentenceTokenizer;
use super::config::TowerConfig;
use super::tower::{Tower, tokens_per_pass};
use crate::Result;
use crate::encoders::{read_json, require_values, to_host};
use crate::layers::{linear, select_rows};

/// Refuses a folder whose `config.json` describes anything but a SigLIP with both towers. It needs
/// no weights, so it can be called before they are downloaded.
pub fn check_sentence_folder(folder: &Path) -> Result<()> {
    let path = folder.join("config.json");
    require_values(&path, &read_json(&path)?, &[("model_type", json!("siglip"))])?;
    TowerConfig::read(folder, "text").map(drop)
}

/// Gives a sentence a vector in the space of SigLIP's images. As in its training, the text is in
/// lower case and padded to the full length, nothing is masked, and the last position is read.
#[derive(Debug)]
pub struct SentenceEncoder<B: Backend> {
    tokenizer: SentenceTokenizer,
    tokens: Tensor<B, 2>,
    positions: Tensor<B, 2>,
    tower: Tower<B>,
    head: Linear<B>,
}

impl<B: Backend> SentenceEncoder<B> {
    /// Loads `config.json`, `tokenizer.json`, `tokenizer_config.json` and `model.safetensors`.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        check_sentence_folder(folder)?;
        let config = TowerConfig::read(folder, "text")?;
        let (weights, width) = (config.weights(folder)?, config.hidden_size);
        let rows = |name| weights.shape(name).and_then(<[_]>::first).map_or(1, |&rows| rows.max(1));
        let table = |name| weights.of_shape::<B, 2>(name, [rows(name), width], device);
        let (tokens, positions) = (table("tokens")?, table("positions")?);
        let head = weights
            .load("head.", LinearConfig::new(width, rows("head.bias")).init(device))?
            .no_grad();
        drop(weights);

        let tokenizer = SentenceTokenizer::read(folder, positions.dims()[0], tokens.dims()[0])?;
        let tower = Tower::load(folder, &config, device)?;
        Ok(Self { tokenizer, tokens, positions, tower, head })
    }

    /// How it reads text.
    pub fn tokenizer(&self) -> &SentenceTokenizer {
        &self.tokenizer
    }

    /// Numbers per sentence.
    pub fn width(&self) -> usize {
        self.head.weight.dims()[1]
    }

    /// The row-major `[sentences, width]` vectors. A long sentence loses its end.
    pub fn encode(&self, sentences: &[String]) -> Vec<f32> {
        let [length, width] = self.positions.dims();
        let ids =
            |sentence: &String| self.tokenizer.ids(sentence).into_iter().map(|id| id as usize);
        let passes = sentences.chunks((tokens_per_pass::<B>() / length).max(1)).map(|pass| {
            let words = select_rows(self.tokens.clone(), pass.iter().flat_map(ids));
            let states =
                words.reshape([pass.len(), length, width]) + self.positions.clone().unsqueeze();
            let last: Vec<_> = (1..=pass.len()).map(|count| count * length - 1).collect();
            linear(&self.head, self.tower.forward(states.flatten(0, 1), length, Some(&last)))
        });
        passes.flat_map(to_host).collect()
    }
}
