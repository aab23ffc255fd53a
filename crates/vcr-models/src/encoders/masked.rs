//! Region features from a frozen ResNet, in VL-BERT's arrangement.

use std::path::Path;

use burn::prelude::*;
use image::imageops::{self, FilterType};
use vcr_data::AnnotatedImage;
use vcr_data::batch::region_entry;
use vcr_data::store::f16;

use super::mask::{SIDE, mask};
use super::resnet::{Colours, ResNet, STRIDE, Strides};
use super::roi_align::{BINS, roi_align_interleaved};
use super::{RegionEncoder, to_host};
use crate::Result;
use crate::layers::exact_product;
use crate::weights::Weights;

const SHORT_SIDE: u32 = 600;
const LONG_SIDE: u32 = 1200;
/// Bounds the memory that a crowded image needs.
const REGIONS_PER_PASS: usize = 16;

/// Where VL-BERT's checkpoints keep the CNN, and a plain ResNet's names for it. The last repeats
/// the second.
pub(crate) const CNN_PARTS: [(&str, &str); 3] = [
    ("image_feature_extractor.backbone.", ""),
    ("image_feature_extractor.roi_head_feature_extractor.", "layer4."),
    ("image_feature_extractor.head.0.", "layer4."),
];

/// Fits an image into 1200 × 600 and runs three stages on it. Each region is cut out as 14 × 14
/// cells, passed through the last stage at dilation 2, masked by its outline and averaged.
#[derive(Debug)]
pub struct MaskedEncoder<B: Backend> {
    resnet: ResNet<B>,
    colours: Colours,
}

impl<B: Backend> MaskedEncoder<B> {
    /// Loads an ImageNet ResNet, as timm, torchvision or `transformers` names its tensors.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        Ok(Self { resnet: ResNet::read(folder, device)?, colours: Colours::ImageNet })
    }

    /// Loads the CNN in a checkpoint of VL-BERT, or the Visual Genome ResNet that it starts from.
    pub fn load_checkpoint(file: &Path, device: &B::Device) -> Result<Self> {
        let mut weights = Weights::read_pytorch(file)?;
        CNN_PARTS.iter().for_each(|(theirs, plain)| _ = weights.rename(theirs, plain));
        if !weights.has("conv1.weight") {
            return Err(weights.error(
                "holds no CNN; name the ResNet that it was trained on in `objects.encoder`",
            ));
        }
        Ok(Self {
            resnet: ResNet::load(&weights, Strides::ForRegions, device)?,
            colours: Colours::Caffe,
        })
    }

    fn encode_image(&self, image: &AnnotatedImage) -> Vec<f32> {
        let (width, height) = fitted(image.pixels.dimensions());
        // One axis at a time, which rounds as Pillow does.
        let resized =
            imageops::resize(&image.pixels, width, image.pixels.height(), FilterType::Triangle);
        let resized = imageops::resize(&resized, width, height, FilterType::Triangle);
        // The padding is 0 after normalising, and lies right and below.
        let canvas =
            if height <= width { [SHORT_SIDE, LONG_SIDE] } else { [LONG_SIDE, SHORT_SIDE] };
        let canvas = canvas.map(|side| side as usize);
        let mut pixels = vec![[0.0; 3]; canvas[0] * canvas[1]];
        for (x, y, pixel) in resized.enumerate_pixels() {
            pixels[y as usize * canvas[1] + x as usize] = self.colours.normalise(pixel.0);
        }
        let map = self.resnet.trunk(pixels.into_flattened(), canvas);

        let boxes: Vec<_> =
            fitted_boxes(image).map(|corners| corners.map(|at| at / STRIDE)).collect();
        let weights: Vec<_> =
            (0..boxes.len()).flat_map(|region| cell_weights(image, region)).collect();
        let passes =
            boxes.chunks(REGIONS_PER_PASS).zip(weights.chunks(REGIONS_PER_PASS * SIDE * SIDE));
        let features = passes.map(|(boxes, weights)| {
            // A convolution of dilation 2 is a plain one on each of the four interleaved grids.
            let cells = self.resnet.head(roi_align_interleaved(map.clone(), boxes));
            let weights = Tensor::<B, 1>::from_floats(weights, &map.device());
            exact_product(
                weights.reshape([boxes.len(), 1, SIDE * SIDE]),
                cells.reshape([boxes.len(), SIDE * SIDE, self.width()]),
            )
            .squeeze_dim(1)
        });
        features.flat_map(to_host).collect()
    }
}

impl<B: Backend> RegionEncoder for MaskedEncoder<B> {
    fn width(&self) -> usize {
        self.resnet.width()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        self.resnet.for_each(images, |image| image, |image| self.encode_image(image))
    }

    fn needs_outlines(&self) -> bool {
        true
    }

    /// Stores the resized boxes that were pooled: VL-BERT's box embedding changes with a single pixel.
    fn entry(&self, image: &AnnotatedImage, features: &[f32]) -> Vec<f16> {
        let (width, height) = fitted(image.pixels.dimensions());
        let mut entry = region_entry(image, features);
        for (row, corners) in entry.chunks_mut(4 + self.width()).zip(fitted_boxes(image)) {
            for ((share, at), side) in row.iter_mut().zip(corners).zip([width, height].repeat(2)) {
                *share = f16::from_f32(at / side as f32);
            }
        }
        entry
    }
}

fn fitted((width, height): (u32, u32)) -> (u32, u32) {
    let (short, long) = (u64::from(width.min(height)), u64::from(width.max(height)));
    let new_short = (u64::from(LONG_SIDE) * short / long).clamp(1, SHORT_SIDE.into());
    let new_long = (new_short * long / short).min(LONG_SIDE.into());
    if width < height {
        (new_short as u32, new_long as u32)
    } else {
        (new_long as u32, new_short as u32)
    }
}

/// In pixels of the resized image. A box ends on the last pixel at most, and so does the whole image.
fn fitted_boxes(image: &AnnotatedImage) -> impl Iterator<Item = [f32; 4]> {
    let (old, new) = (image.pixels.dimensions(), fitted(image.pixels.dimensions()));
    let [old, new] = [old, new].map(|(width, height)| [width as f32, height as f32]);
    let whole = [0.0, 0.0, old[0] - 1.0, old[1] - 1.0];
    [whole].into_iter().chain(image.regions[1..].iter().copied()).map(move |corners| {
        std::array::from_fn(|k| (corners[k] * (new[k % 2] / old[k % 2])).min(new[k % 2] - 1.0))
    })
}

/// Each cell's share of a region's mean, in the order of [`roi_align_interleaved`].
fn cell_weights(image: &AnnotatedImage, region: usize) -> impl Iterator<Item = f32> {
    let outline = region.checked_sub(1).and_then(|object| image.outlines.get(object));
    let mask = outline.map_or([[true; SIDE]; SIDE], |outline| mask(outline, image.regions[region]));
    (0..SIDE * SIDE).map(move |cell| {
        let (grid, bin) = (cell / (BINS * BINS), cell % (BINS * BINS));
        let is_kept = mask[2 * (bin / BINS) + grid / 2][2 * (bin % BINS) + grid % 2];
        f32::from(is_kept) / (SIDE * SIDE) as f32
    })
}
