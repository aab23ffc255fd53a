//! Frozen encoders: from words and image regions to features.

mod bert;
mod boxed;
mod detr;
mod marks;
mod mask;
mod masked;
mod pixels;
mod preprocessor;
mod resample;
mod resnet;
mod resnet_config;
mod roi_align;
mod transformer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use bert::{WordEncoder, check_bert_folder, check_bert_tokenizer};
pub use boxed::ResNetEncoder;
pub use detr::{Detection, Detector, check_detector_folder};
pub use marks::with_marks;
pub(crate) use masked::CNN_PARTS;
pub use masked::MaskedEncoder;
pub use pixels::PixelEncoder;
pub(crate) use preprocessor::Preprocessor;
pub use preprocessor::{preprocessor_file, was_misread};
pub use transformer::{
    SentenceEncoder, SentenceTokenizer, VisionTransformer, check_sentence_folder,
};
pub(crate) use transformer::{box_coverage, tokens_per_pass};
use vcr_data::AnnotatedImage;
use vcr_data::store::f16;

use crate::layers::to_host;
use crate::{Error, Result};

/// The kinds of pretrained network that describe an image's regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageModel {
    /// For [`ResNetEncoder`] or [`MaskedEncoder`].
    ResNet,
    /// SigLIP, ViT or DINOv2, for [`VisionTransformer`].
    Transformer,
}

impl ImageModel {
    /// Judges a folder by its settings files, so it can be called before the weights are downloaded.
    pub fn of(folder: &Path) -> Result<Self> {
        let config = read_json(&folder.join("config.json")).unwrap_or_default();
        if transformer::FAMILIES.iter().any(|family| config["model_type"] == *family) {
            return transformer::check_vision_folder(folder).map(|()| Self::Transformer);
        }
        resnet_config::check_resnet_folder(folder).map(|()| Self::ResNet)
    }
}

/// Describes each region of an image by a row of numbers.
pub trait RegionEncoder {
    /// Numbers per region.
    fn width(&self) -> usize;

    /// The row-major `[regions, width]` features of each image.
    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>>;

    /// Whether the images should come with their objects' outlines.
    fn needs_outlines(&self) -> bool {
        false
    }

    /// What a store keeps of an image with these features.
    fn entry(&self, image: &AnnotatedImage, features: &[f32]) -> Vec<f16> {
        vcr_data::batch::region_entry(image, features)
    }

    /// For an encoder of your own: the files that its features depend on, which a run fingerprints.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// Describes a whole image by rows, such as one for each patch.
pub trait ImageEncoder {
    /// `[rows, width]`; with [`tiling`](Self::tiling), the most rows.
    fn dims(&self) -> [usize; 2];

    /// How it cuts an image up, if its number of rows depends on that.
    fn tiling(&self) -> Option<&dyn Tiling> {
        None
    }

    /// The row-major features of each image.
    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>>;

    /// The files that its features depend on, which a run fingerprints.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// One that worker threads can run, for each batch.
pub type SharedEncoder = Arc<dyn ImageEncoder + Send + Sync>;

/// How an [`ImageEncoder`] cuts an image up.
pub trait Tiling {
    /// `[rows, columns]`, which a backbone gets in
    /// [`image_grids`](vcr_data::batch::TaskInput::image_grids).
    fn grid(&self, image: &AnnotatedImage) -> [usize; 2];
}

/// Sees nothing, not even where the boxes are: for a baseline that has only the text.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlindEncoder;

impl RegionEncoder for BlindEncoder {
    fn width(&self) -> usize {
        1
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        images.iter().map(|image| vec![0.0; image.regions.len()]).collect()
    }

    fn entry(&self, image: &AnnotatedImage, _: &[f32]) -> Vec<f16> {
        [f16::ZERO, f16::ZERO, f16::ONE, f16::ONE, f16::ZERO].repeat(image.regions.len())
    }
}

/// Gives only where the boxes are, for a backbone that looks at the image itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct BoxEncoder;

impl RegionEncoder for BoxEncoder {
    fn width(&self) -> usize {
        1
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        BlindEncoder.encode(images)
    }
}

/// One of a model's settings files.
pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::file(path, error))
}

/// The `stated` settings, and of the `defaults` those that it lacks.
pub(crate) fn with_defaults(
    stated: &serde_json::Value,
    mut defaults: serde_json::Value,
) -> serde_json::Value {
    for (key, value) in stated.as_object().into_iter().flatten() {
        defaults[key] = value.clone();
    }
    defaults
}

/// Refuses a key of `config`, from the file `path`, that has another value than the supported one.
pub(crate) fn require_values(
    path: &Path,
    config: &serde_json::Value,
    supported: &[(&str, serde_json::Value)],
) -> Result<()> {
    for (key, supported) in supported {
        if let Some(value) = config.get(key).filter(|&value| !value.is_null() && value != supported)
        {
            return Err(Error::file(
                path,
                format!("`{key}` is {value}, and only {supported} is supported"),
            ));
        }
    }
    Ok(())
}
