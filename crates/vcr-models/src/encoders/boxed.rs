//! Region features from a frozen ResNet, in R2C's arrangement.

use std::path::Path;

use burn::prelude::*;
use image::imageops::{self, FilterType};
use vcr_data::AnnotatedImage;

use super::resnet::{Colours, ResNet, STRIDE};
use super::roi_align::roi_align;
use super::{RegionEncoder, to_host};
use crate::Result;

const CANVAS_WIDTH: usize = 768;
const CANVAS_HEIGHT: usize = 384;
/// Bounds the memory that a crowded image needs.
const REGIONS_PER_PASS: usize = 64;

/// Fits an image into 768 × 384 and runs three stages on it. Each region is then cut out with
/// RoIAlign, passed through the last stage at stride 1, and averaged.
#[derive(Debug)]
pub struct ResNetEncoder<B: Backend>(ResNet<B>);

impl<B: Backend> ResNetEncoder<B> {
    /// Loads a ResNet of any depth, as timm, torchvision or `transformers` names its tensors.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        ResNet::read(folder, device).map(Self)
    }

    fn encode_canvas(&self, canvas: Canvas) -> Vec<f32> {
        let map = self.0.trunk(canvas.pixels, [CANVAS_HEIGHT, CANVAS_WIDTH]);
        let passes = canvas.regions.chunks(REGIONS_PER_PASS).map(|regions| {
            self.0
                .head(roi_align(map.clone(), regions))
                .flatten::<3>(1, 2)
                .mean_dim(1)
                .squeeze_dim(1)
        });
        passes.flat_map(to_host).collect()
    }
}

impl<B: Backend> RegionEncoder for ResNetEncoder<B> {
    fn width(&self) -> usize {
        self.0.width()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        self.0.for_each(images, Canvas::new, |canvas| self.encode_canvas(canvas))
    }
}

/// An image centred on black and normalised.
struct Canvas {
    /// `[height, width, 3]`
    pixels: Vec<f32>,
    /// In cells of the feature map.
    regions: Vec<[f32; 4]>,
}

impl Canvas {
    fn new(image: &AnnotatedImage) -> Self {
        let (width, height) = (f64::from(image.pixels.width()), f64::from(image.pixels.height()));
        let scale = (CANVAS_WIDTH as f64 / width).min(CANVAS_HEIGHT as f64 / height);
        let [width, height] = [width, height].map(|side| (side * scale).round().max(1.0) as usize);
        let (left, top) = ((CANVAS_WIDTH - width) / 2, (CANVAS_HEIGHT - height) / 2);

        let mut canvas = image::RgbImage::new(CANVAS_WIDTH as u32, CANVAS_HEIGHT as u32);
        let resized =
            imageops::resize(&image.pixels, width as u32, height as u32, FilterType::Triangle);
        imageops::replace(&mut canvas, &resized, left as i64, top as i64);

        let offsets = [left, top, left, top];
        let to_cells = |region: &[f32; 4]| {
            std::array::from_fn(|k| (region[k] * scale as f32 + offsets[k] as f32) / STRIDE)
        };
        Self {
            pixels: canvas
                .pixels()
                .flat_map(|pixel| Colours::ImageNet.normalise(pixel.0))
                .collect(),
            regions: image.regions.iter().map(to_cells).collect(),
        }
    }
}
