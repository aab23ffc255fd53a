//! The frozen encoders and the tokeniser that the settings name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::prelude::*;
use vcr_data::batch::{TextEncoding, Units};
use vcr_data::files::Fingerprint;
use vcr_data::store::{IMPORTED, f16};
use vcr_data::{Phrasing, Split, Vocabulary};
use vcr_models::ModelConfig;
use vcr_models::encoders::{
    MaskedEncoder, PixelEncoder, RegionEncoder, ResNetEncoder, WordEncoder,
};

use crate::settings::{ObjectSettings, Pooling, TextInput};
use crate::{Settings, hub};

const TOKENIZER: &str = "tokenizer.json";
const RESNET_FILE: &str = "model.safetensors";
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
    fn new(name: &str, recipe: &str, files: &[PathBuf]) -> Result<Self> {
        let mut digest = Fingerprint::default();
        digest.add(recipe);
        for file in files {
            digest.add_file(file)?;
        }
        Ok(Self { name: name.into(), fingerprint: digest.hex() })
    }

    fn imported(name: &str) -> Self {
        Self { name: format!("{IMPORTED}{name}"), fingerprint: format!("{IMPORTED}{name}") }
    }
}

/// Imported features have no encoder.
pub struct Encoders<B: Backend> {
    pub regions: Option<(EncoderId, Box<dyn RegionEncoder>)>,
    pub words: Option<(EncoderId, Arc<WordEncoder<B>>)>,
    /// Of the regions' features and then any words', imported or not.
    pub ids: Vec<EncoderId>,
    pub device: B::Device,
}

impl<B: Backend> Encoders<B> {
    pub fn load(Settings { objects, text, .. }: &Settings, device: &B::Device) -> Result<Self> {
        let regions = objects.imported().is_none().then(|| region_encoder::<B>(objects, device));
        let words = (text.input == TextInput::Features && text.imported().is_none()).then(|| {
            let folder = hub::locate(&text.model, &BERT_FILES)?;
            let recipe = format!("bert 1, {} pieces", text.max_pieces);
            let id =
                EncoderId::new(&text.model, &recipe, &BERT_FILES.map(|file| folder.join(file)))?;
            anyhow::Ok((id, Arc::new(WordEncoder::load(&folder, text.max_pieces, device)?)))
        });
        let (regions, words) = (regions.transpose()?, words.transpose()?);
        let ids = [
            objects.imported().map(EncoderId::imported),
            regions.as_ref().map(|regions| regions.0.clone()),
            text.imported().map(EncoderId::imported),
            words.as_ref().map(|words| words.0.clone()),
        ];
        Ok(Self {
            regions,
            words,
            ids: ids.into_iter().flatten().collect(),
            device: device.clone(),
        })
    }
}

fn region_encoder<B: Backend>(
    objects: &ObjectSettings,
    device: &B::Device,
) -> Result<(EncoderId, Box<dyn RegionEncoder>)> {
    let (name, path) = (objects.encoder.as_str(), Path::new(&objects.encoder));
    if name == ObjectSettings::PIXELS {
        return Ok((EncoderId::new(name, "pixels 1", &[])?, Box::new(PixelEncoder)));
    }
    if path.is_file() || name.ends_with(".model") {
        ensure!(
            objects.pooling == Pooling::Mask,
            "`objects.encoder` names a file, as only VL-BERT's CNN does; set `objects.pooling=mask`, or name a ResNet's folder"
        );
        let encoder = MaskedEncoder::<B>::load_checkpoint(path, device)?;
        return Ok((EncoderId::new(name, "masked caffe 1", &[path.into()])?, Box::new(encoder)));
    }
    let folder = hub::locate(name, &[RESNET_FILE])?;
    let (recipe, encoder): (_, Box<dyn RegionEncoder>) = match objects.pooling {
        Pooling::Box => ("resnet 1", Box::new(ResNetEncoder::<B>::load(&folder, device)?)),
        Pooling::Mask => ("masked 1", Box::new(MaskedEncoder::<B>::load(&folder, device)?)),
    };
    Ok((EncoderId::new(name, recipe, &[folder.join(RESNET_FILE)])?, encoder))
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
    let units = match (settings.text.input, &settings.model) {
        (TextInput::Features, _) => Units::Words,
        (TextInput::Pieces, ModelConfig::VlBert(_)) => Units::NamedPieces,
        _ => Units::Pieces,
    };
    Arc::new(TextEncoding::new(vocabulary, units, settings.text.max_pieces))
}
