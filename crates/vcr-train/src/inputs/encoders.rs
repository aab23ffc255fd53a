//! Loading the frozen encoders that have been found.

use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{TextEncoding, Units};
use vcr_data::store::f16;
use vcr_data::{Phrasing, Vocabulary};
use vcr_models::Needs;
use vcr_models::encoders::{
    BlindEncoder, BoxEncoder, ImageEncoder, ImageModel, ImageTokenizer, MaskedEncoder,
    PixelEncoder, RegionEncoder, ResNetEncoder, SentenceEncoder, VisionTransformer, WordEncoder,
};

use super::{Input, Sources};
use crate::Settings;
use crate::settings::{ObjectSettings, Pooling, TextInput};

/// Imported features have no encoder.
pub struct Encoders<B: Backend> {
    pub regions: Option<(Input, Arc<dyn RegionEncoder>)>,
    pub words: Option<(Input, Arc<WordEncoder<B>>)>,
    pub sentences: Option<(Input, SentenceEncoder<B>)>,
    pub images: Vec<(Input, Arc<dyn ImageEncoder>)>,
    pub device: B::Device,
}

impl<B: Backend> Encoders<B> {
    pub fn load(
        sources: &Sources,
        settings: &Settings,
        needs: &Needs,
        device: &B::Device,
    ) -> Result<Self> {
        let (Settings { objects, text, .. }, inputs) = (settings, &sources.encoders);
        let path = &inputs[0].path;
        let regions: Option<Arc<dyn RegionEncoder>> = match (&needs.region_encoder, objects.pooling)
        {
            (Some((_, own)), _) => Some(own.clone()),
            _ if objects.imported().is_some() => None,
            _ if objects.encoder == ObjectSettings::PIXELS => Some(Arc::new(PixelEncoder)),
            _ if objects.encoder == ObjectSettings::NONE => Some(Arc::new(BlindEncoder)),
            _ if objects.encoder == ObjectSettings::BOXES => Some(Arc::new(BoxEncoder)),
            _ if path.is_file() => {
                Some(Arc::new(MaskedEncoder::<B>::load_checkpoint(path, device)?))
            }
            _ if ImageModel::of(path)? == ImageModel::Transformer => {
                Some(Arc::new(VisionTransformer::<B>::load(path, device)?))
            }
            (_, Pooling::Box) => Some(Arc::new(ResNetEncoder::<B>::load(path, device)?)),
            (_, Pooling::Mask) => Some(Arc::new(MaskedEncoder::<B>::load(path, device)?)),
        };
        let mut words = None;
        if text.input == TextInput::Features && text.imported().is_none() {
            let encoder = WordEncoder::load(&inputs[1].path, text.max_pieces, device)?;
            words = Some((inputs[1].clone(), Arc::new(encoder)));
        }
        let mut sentences = None;
        if text.input == TextInput::Sentences {
            sentences = Some((inputs[1].clone(), SentenceEncoder::load(&inputs[1].path, device)?));
        }
        let mut images = Vec::<(_, Arc<dyn ImageEncoder>)>::new();
        if text.input == TextInput::Chat && objects.encoder != ObjectSettings::NONE {
            let tower = ImageTokenizer::<B>::load(&inputs[1].path, device)?;
            images.push((inputs[1].clone(), Arc::new(tower)));
        }
        let own = inputs[inputs.len() - needs.image_inputs.len()..].iter().zip(&needs.image_inputs);
        images.extend(own.map(|(input, (_, encoder))| (input.clone(), encoder.clone())));
        Ok(Self {
            regions: regions.map(|encoder| (inputs[0].clone(), encoder)),
            words,
            sentences,
            images,
            device: device.clone(),
        })
    }

    pub fn sentence_width(&self) -> Option<usize> {
        self.sentences.as_ref().map(|(_, encoder)| encoder.width())
    }
}

/// Each candidate's word features, rounded as a store holds them.
pub fn word_rows<B: Backend>(encoder: &WordEncoder<B>, candidates: &[Phrasing]) -> Vec<Vec<f16>> {
    encoder.encode(candidates).into_iter().map(rounded).collect()
}

pub fn rounded(values: Vec<f32>) -> Vec<f16> {
    values.into_iter().map(f16::from_f32).collect()
}

pub fn text_encoding(
    settings: &Settings,
    needs: &Needs,
    vocabulary: Vocabulary,
) -> Arc<TextEncoding> {
    let units = match settings.text.input {
        TextInput::Features | TextInput::Sentences => Units::Words,
        TextInput::Pieces | TextInput::Chat => needs.units,
        TextInput::Learnt => Units::Pieces,
    };
    Arc::new(
        TextEncoding::new(vocabulary, units, settings.text.max_pieces).with_text(needs.reads_text),
    )
}
