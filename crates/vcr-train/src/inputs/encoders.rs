//! Loading the frozen encoders that have been found.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use vcr_data::batch::{TextEncoding, Units, grid_entry};
use vcr_data::store::f16;
use vcr_data::{AnnotatedImage, Phrasing, Vocabulary};
use vcr_models::Needs;
use vcr_models::encoders::{
    BlindEncoder, BoxEncoder, ImageEncoder, ImageModel, MaskedEncoder, PixelEncoder, RegionEncoder,
    ResNetEncoder, SentenceEncoder, SharedEncoder, VisionTransformer, WordEncoder,
};

use super::artifacts::Role;
use super::{Artifact, Artifacts};
use crate::Settings;
use crate::settings::{ObjectSettings, Pooling, TextInput};

/// Imported features have no encoder.
pub struct Encoders<B: Backend> {
    pub regions: Option<(Artifact, Arc<dyn RegionEncoder>)>,
    pub words: Option<(Artifact, Arc<WordEncoder<B>>)>,
    pub sentences: Option<(Artifact, SentenceEncoder<B>)>,
    pub images: Vec<(Artifact, Arc<dyn ImageEncoder>)>,
    /// A frozen model's, whose tokens are stored if there is room.
    pub tower: Option<(Artifact, SharedEncoder)>,
    /// Those that run for each batch.
    pub pixels: Vec<(Artifact, SharedEncoder)>,
    pub device: B::Device,
}

impl<B: Backend> Encoders<B> {
    pub fn load(
        artifacts: &Artifacts,
        settings: &Settings,
        needs: &Needs,
        device: &B::Device,
    ) -> Result<Self> {
        let (regions, words, sentences, images, tower, pixels) = Default::default();
        let mut encoders =
            Self { regions, words, sentences, images, tower, pixels, device: device.clone() };
        for input in artifacts.encoders.iter().cloned() {
            let path = &input.path.clone();
            match input.role {
                Role::None => {}
                Role::Regions => {
                    let encoder = region_encoder::<B>(path, &settings.objects, needs, device)?;
                    encoders.regions = encoder.map(|encoder| (input, encoder));
                }
                Role::Words => {
                    let encoder = WordEncoder::load(path, settings.text.max_pieces, device)?;
                    encoders.words = Some((input, Arc::new(encoder)));
                }
                Role::Sentences => {
                    encoders.sentences = Some((input, SentenceEncoder::load(path, device)?))
                }
                Role::Tower => {
                    let tower = (input, settings.model.load_tower::<B>(path, device)?);
                    match needs.trained_tower {
                        Some(_) => encoders.pixels.push(tower),
                        None => encoders.tower = Some(tower),
                    }
                }
                Role::Pixels(index) => encoders.pixels.push((input, needs.pixels[index].1.clone())),
                Role::ImageInput(index) => {
                    encoders.images.push((input, needs.image_inputs[index].1.clone()))
                }
            }
        }
        Ok(encoders)
    }

    pub fn sentence_width(&self) -> Option<usize> {
        self.sentences.as_ref().map(|(_, encoder)| encoder.width())
    }
}

fn region_encoder<B: Backend>(
    path: &Path,
    objects: &ObjectSettings,
    needs: &Needs,
    device: &B::Device,
) -> Result<Option<Arc<dyn RegionEncoder>>> {
    Ok(Some(match (&needs.region_encoder, objects.pooling) {
        (Some((_, own)), _) => own.clone(),
        _ if objects.imported().is_some() => return Ok(None),
        _ if objects.encoder == ObjectSettings::PIXELS => Arc::new(PixelEncoder),
        _ if objects.encoder == ObjectSettings::NONE => Arc::new(BlindEncoder),
        _ if objects.encoder == ObjectSettings::BOXES => Arc::new(BoxEncoder),
        _ if path.is_file() => Arc::new(MaskedEncoder::<B>::load_checkpoint(path, device)?),
        _ if ImageModel::of(path)? == ImageModel::Transformer => {
            Arc::new(VisionTransformer::<B>::load(path, device)?)
        }
        (_, Pooling::Box) => Arc::new(ResNetEncoder::<B>::load(path, device)?),
        (_, Pooling::Mask) => Arc::new(MaskedEncoder::<B>::load(path, device)?),
    }))
}

/// Each candidate's word features, rounded as a store holds them.
pub fn word_rows<B: Backend>(encoder: &WordEncoder<B>, candidates: &[Phrasing]) -> Vec<Vec<f16>> {
    encoder.encode(candidates).into_iter().map(rounded).collect()
}

/// Each image's entry, as a store holds it.
pub fn image_entries(
    id: &Artifact,
    encoder: &dyn ImageEncoder,
    images: &[AnnotatedImage],
) -> Result<Vec<Vec<f16>>> {
    let ([rows, width], features) = (encoder.dims(), encoder.encode(images));
    let Some(tiling) = encoder.tiling() else {
        id.check_sizes(&features, images.iter().map(|_| rows * width))?;
        return Ok(features.into_iter().map(rounded).collect());
    };
    let whole_rows = |own: &Vec<f32>| (own.len() / width).clamp(1, rows) * width;
    id.check_sizes(&features, (0..images.len()).map(|at| features.get(at).map_or(0, whole_rows)))?;
    let entry = |(image, own): (_, Vec<_>)| grid_entry(tiling.grid(image), &own, width);
    Ok(images.iter().zip(features).map(entry).collect())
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
