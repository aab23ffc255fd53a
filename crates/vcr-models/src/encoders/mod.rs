//! Frozen encoders: from words and image regions to features.

mod bert;
mod pixels;
mod resnet;
mod roi_align;

pub use bert::WordEncoder;
pub use pixels::PixelEncoder;
pub use resnet::ResNetEncoder;
use vcr_data::AnnotatedImage;

/// Describes each region of an image by a row of numbers.
pub trait RegionEncoder {
    /// Numbers per region.
    fn width(&self) -> usize;

    /// The row-major `[regions, width]` features of each image.
    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>>;
}

fn to_host<B: burn::prelude::Backend>(features: burn::prelude::Tensor<B, 2>) -> Vec<f32> {
    features.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}
