//! The frozen encoders and the tokeniser that the settings name.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{TextEncoding, Units};
use vcr_data::files::Fingerprint;
use vcr_data::store::f16;
use vcr_data::{Phrasing, Split, Vocabulary};
use vcr_models::encoders::{PixelEncoder, RegionEncoder, ResNetEncoder, WordEncoder};

use crate::settings::{ObjectSettings, TextInput};
use crate::{Settings, hub};

const TOKENIZER: &str = "tokenizer.json";
const RESNET_FILES: [&str; 1] = ["model.safetensors"];
pub const BERT_FILES: [&str; 3] = ["config.json", TOKENIZER, "model.safetensors"];

/// Which encoder, exactly.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct EncoderId {
    pub name: String,
    pub fingerprint: String,
}

impl EncoderId {
    /// `recipe` names how the weights are used. Stored runs rely on it: an encoder that computes
    /// something else is a new recipe beside the old one.
    fn new(name: &str, recipe: &str, folder: &Path, files: &[&str]) -> Result<Self> {
        let mut digest = Fingerprint::default();
        digest.add(recipe);
        for file in files {
            digest.add_file(&folder.join(file))?;
        }
        Ok(Self { name: name.into(), fingerprint: digest.hex() })
    }
}

pub struct Encoders<B: Backend> {
    pub regions: (EncoderId, Box<dyn RegionEncoder>),
    pub words: Option<(EncoderId, Arc<WordEncoder<B>>)>,
}

impl<B: Backend> Encoders<B> {
    pub fn load(Settings { objects, text, .. }: &Settings, device: &B::Device) -> Result<Self> {
        let regions: (_, Box<dyn RegionEncoder>) = match objects.encoder.as_str() {
            name @ ObjectSettings::PIXELS => {
                (EncoderId::new(name, "pixels 1", Path::new(""), &[])?, Box::new(PixelEncoder))
            }
            name => {
                let folder = hub::locate(name, &RESNET_FILES)?;
                (
                    EncoderId::new(name, "resnet 1", &folder, &RESNET_FILES)?,
                    Box::new(ResNetEncoder::<B>::load(&folder, device)?),
                )
            }
        };
        let words = (text.input == TextInput::Features).then(|| {
            let folder = hub::locate(&text.model, &BERT_FILES)?;
            let id = EncoderId::new(
                &text.model,
                &format!("bert 1, {} pieces", text.max_pieces),
                &folder,
                &BERT_FILES,
            )?;
            anyhow::Ok((id, Arc::new(WordEncoder::load(&folder, text.max_pieces, device)?)))
        });
        Ok(Self { regions, words: words.transpose()? })
    }

    pub fn ids(&self) -> Vec<EncoderId> {
        [&self.regions.0]
            .into_iter()
            .chain(self.words.as_ref().map(|words| &words.0))
            .cloned()
            .collect()
    }
}

/// Each candidate's word features, rounded as a store holds them.
pub fn word_rows<B: Backend>(encoder: &WordEncoder<B>, candidates: &[Phrasing]) -> Vec<Vec<f16>> {
    let rounded = |rows: Vec<f32>| rows.into_iter().map(f16::from_f32).collect();
    encoder.encode(candidates).into_iter().map(rounded).collect()
}

/// The tokeniser of a new run.
pub fn vocabulary(settings: &Settings, train: &Split) -> Result<Vocabulary> {
    Ok(match settings.text.input {
        TextInput::Learnt => Vocabulary::learn(train),
        TextInput::Pieces | TextInput::Features => {
            Vocabulary::read(&hub::locate(&settings.text.model, &[TOKENIZER])?.join(TOKENIZER))?
        }
    })
}

pub fn text_encoding(settings: &Settings, vocabulary: Vocabulary) -> Arc<TextEncoding> {
    let units =
        if settings.text.input == TextInput::Features { Units::Words } else { Units::Pieces };
    Arc::new(TextEncoding::new(vocabulary, units, settings.text.max_pieces))
}
