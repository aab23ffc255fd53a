//! Frozen encoders: from words and image regions to features.

mod bert;
mod boxed;
mod mask;
mod masked;
mod pixels;
mod resnet;
mod resnet_config;
mod roi_align;

use std::path::PathBuf;

pub use bert::{WordEncoder, check_bert_folder};
pub use boxed::ResNetEncoder;
pub(crate) use masked::CNN_PARTS;
pub use masked::MaskedEncoder;
pub use pixels::PixelEncoder;
pub use resnet_config::check_resnet_folder;
use vcr_data::AnnotatedImage;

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
    fn entry(&self, image: &AnnotatedImage, features: &[f32]) -> Vec<vcr_data::store::f16> {
        vcr_data::batch::region_entry(image, features)
    }

    /// For an encoder of your own: the files that its features depend on, which a run fingerprints.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// Describes a whole image by a fixed number of rows, such as one for each patch.
pub trait ImageEncoder {
    /// `[rows, width]`
    fn dims(&self) -> [usize; 2];

    /// The row-major features of each image.
    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>>;

    /// The files that its features depend on, which a run fingerprints.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

fn to_host<B: burn::prelude::Backend>(features: burn::prelude::Tensor<B, 2>) -> Vec<f32> {
    features.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}
