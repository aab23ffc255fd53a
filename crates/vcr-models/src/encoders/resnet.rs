//! Region features from a frozen ResNet, in R2C's arrangement.

use std::path::Path;

use burn::prelude::*;
use image::imageops::{self, FilterType};
use rayon::prelude::*;
use vcr_data::AnnotatedImage;

use super::roi_align::roi_align;
use super::{RegionEncoder, to_host};
use crate::Result;
use crate::layers::{Convolution, max_pool};
use crate::weights::Weights;

const CANVAS_WIDTH: usize = 768;
const CANVAS_HEIGHT: usize = 384;
/// Pixels per cell of the third stage's map.
const STRIDE: f32 = 16.0;
const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
const BATCH_NORM_EPSILON: f64 = 1e-5;
/// Bounds the memory that a crowded image needs.
const REGIONS_PER_PASS: usize = 64;

/// A convolution with its frozen batch norm folded in.
fn load_convolution<B: Backend>(
    weights: &Weights,
    [conv, norm]: [&str; 2],
    inputs: usize,
    stride: usize,
    device: &B::Device,
) -> Result<Convolution<B>> {
    let weight: Tensor<B, 4> = weights.tensor(&format!("{conv}.weight"), device)?;
    let [outputs, found_inputs, height, width] = weight.dims();
    let fits = found_inputs == inputs && height == width && width % 2 == 1 && outputs > 0;
    let statistic = |name: &str| {
        let tensor: Tensor<B, 1> = weights.tensor(&format!("{norm}.{name}"), device)?;
        match fits && tensor.dims() == [outputs] {
            true => Ok(tensor),
            false => Err(weights.error(format!("`{conv}` does not fit a plain ResNet"))),
        }
    };
    let scale = statistic("weight")? / (statistic("running_var")? + BATCH_NORM_EPSILON).sqrt();
    let bias = statistic("bias")? - statistic("running_mean")? * scale.clone();
    Ok(Convolution::new(weight * scale.reshape([outputs, 1, 1, 1]), bias, stride))
}

/// A basic block of two convolutions, or a bottleneck of three.
#[derive(Debug)]
struct Block<B: Backend> {
    earlier: Vec<Convolution<B>>,
    last: Convolution<B>,
    downsample: Option<Convolution<B>>,
}

impl<B: Backend> Block<B> {
    fn load(
        weights: &Weights,
        name: &str,
        inputs: usize,
        stride: usize,
        device: &B::Device,
    ) -> Result<Self> {
        let load = |parts: [&str; 2], inputs, stride| {
            let [conv, norm] = parts.map(|part| format!("{name}.{part}"));
            load_convolution(weights, [&conv, &norm], inputs, stride, device)
        };
        // R2C strides in a block's first convolution, where torchvision does so in its 3 × 3.
        let mut earlier = vec![load(["conv1", "bn1"], inputs, stride)?];
        let mut last = load(["conv2", "bn2"], earlier[0].outputs(), 1)?;
        if weights.has(&format!("{name}.conv3.weight")) {
            let third = load(["conv3", "bn3"], last.outputs(), 1)?;
            earlier.push(std::mem::replace(&mut last, third));
        }
        let downsample = (stride > 1 || last.outputs() != inputs)
            .then(|| load(["downsample.0", "downsample.1"], inputs, stride))
            .transpose()?;
        if downsample.as_ref().is_some_and(|conv| conv.outputs() != last.outputs()) {
            return Err(weights.error(format!("`{name}.downsample` does not fit a plain ResNet")));
        }
        Ok(Self { earlier, last, downsample })
    }

    fn outputs(&self) -> usize {
        self.last.outputs()
    }

    fn forward(&self, input: Tensor<B, 4>) -> Tensor<B, 4> {
        let update = self.earlier.iter().fold(input.clone(), |x, conv| conv.rectified(x, None));
        let shortcut = self.downsample.iter().fold(input, |x, conv| conv.linear(x));
        self.last.rectified(update, Some(shortcut))
    }
}

/// Fits an image into 768 × 384 and runs three stages on it. Each region is then cut out with
/// RoIAlign, passed through the last stage at stride 1, and averaged.
#[derive(Debug)]
pub struct ResNetEncoder<B: Backend> {
    stem: Convolution<B>,
    trunk: Vec<Block<B>>,
    head: Vec<Block<B>>,
    device: B::Device,
}

impl<B: Backend> ResNetEncoder<B> {
    /// Loads the `model.safetensors` of a ResNet of any depth, with timm's or torchvision's names.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        let weights = Weights::read(folder, &[])?;
        let stem = load_convolution(&weights, ["conv1", "bn1"], 3, 2, device)?;
        let mut channels = stem.outputs();
        let mut stage = |number: usize, stride: usize| {
            let name = |index| format!("layer{number}.{index}");
            let depth = (1..)
                .find(|&index| !weights.has(&format!("{}.conv1.weight", name(index))))
                .unwrap_or(1);
            (0..depth)
                .map(|index| {
                    let block = Block::load(
                        &weights,
                        &name(index),
                        channels,
                        if index == 0 { stride } else { 1 },
                        device,
                    )?;
                    channels = block.outputs();
                    Ok(block)
                })
                .collect::<Result<Vec<_>>>()
        };
        let trunk = [stage(1, 1)?, stage(2, 2)?, stage(3, 2)?].into_iter().flatten().collect();
        Ok(Self { stem, trunk, head: stage(4, 1)?, device: device.clone() })
    }

    fn encode_canvas(&self, canvas: Canvas) -> Vec<f32> {
        let pixels = TensorData::new(canvas.pixels, [1, CANVAS_HEIGHT, CANVAS_WIDTH, 3]);
        let pooled = max_pool(self.stem.rectified(Tensor::from_data(pixels, &self.device), None));
        let map = self.trunk.iter().fold(pooled, |x, block| block.forward(x)).squeeze_dim(0);
        let passes = canvas.regions.chunks(REGIONS_PER_PASS).map(|regions| {
            let cells =
                self.head.iter().fold(roi_align(map.clone(), regions), |x, block| block.forward(x));
            cells.flatten::<3>(1, 2).mean_dim(1).squeeze_dim(1)
        });
        passes.flat_map(to_host).collect()
    }
}

impl<B: Backend> RegionEncoder for ResNetEncoder<B> {
    fn width(&self) -> usize {
        self.head[self.head.len() - 1].outputs()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        if self.stem.is_serial() {
            let one_by_one = images.par_iter().with_max_len(1);
            return one_by_one.map(|image| self.encode_canvas(Canvas::new(image))).collect();
        }
        let canvases: Vec<_> = images.par_iter().map(Canvas::new).collect();
        canvases.into_iter().map(|canvas| self.encode_canvas(canvas)).collect()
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
        let normalised = |pixel: &image::Rgb<u8>| {
            [0, 1, 2].map(|c| (f32::from(pixel[c]) / 255.0 - IMAGENET_MEAN[c]) / IMAGENET_STD[c])
        };

        let offsets = [left, top, left, top];
        let to_cells = |region: &[f32; 4]| {
            std::array::from_fn(|k| (region[k] * scale as f32 + offsets[k] as f32) / STRIDE)
        };
        Self {
            pixels: canvas.pixels().flat_map(normalised).collect(),
            regions: image.regions.iter().map(to_cells).collect(),
        }
    }
}
