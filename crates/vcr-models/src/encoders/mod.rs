//! Frozen encoders: from words and image regions to features.

mod bert;
mod boxed;
mod mask;
mod masked;
mod pixels;
mod resnet;
mod roi_align;

pub use bert::WordEncoder;
pub use boxed::ResNetEncoder;
pub(crate) use masked::CNN_PARTS;
pub use masked::MaskedEncoder;
pub use pixels::PixelEncoder;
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
}

fn to_host<B: burn::prelude::Backend>(features: burn::prelude::Tensor<B, 2>) -> Vec<f32> {
    features.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}
