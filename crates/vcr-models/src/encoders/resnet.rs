//! Region features from a frozen ResNet, in R2C's arrangement.

use std::path::Path;

use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::module::{conv2d, max_pool2d};
use burn::tensor::ops::ConvOptions;
use image::imageops::{self, FilterType};
use rayon::prelude::*;
use vcr_data::AnnotatedImage;

use super::roi_align::roi_align;
use super::{RegionEncoder, to_host};
use crate::Result;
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
#[derive(Debug)]
struct Conv<B: Backend> {
    weight: Tensor<B, 4>,
    bias: Tensor<B, 1>,
    stride: usize,
}

impl<B: Backend> Conv<B> {
    fn load(
        weights: &Weights,
        conv: &str,
        norm: &str,
        inputs: usize,
        device: &B::Device,
    ) -> Result<Self> {
        let weight: Tensor<B, 4> = weights.tensor(&format!("{conv}.weight"), device)?;
        let [outputs, found_inputs, ..] = weight.dims();
        let mismatch = || weights.error(format!("`{conv}` does not fit a plain ResNet"));
        let statistic = |name: &str| {
            let tensor: Tensor<B, 1> = weights.tensor(&format!("{norm}.{name}"), device)?;
            if tensor.dims() == [outputs] && found_inputs == inputs {
                Ok(tensor)
            } else {
                Err(mismatch())
            }
        };
        let scale = statistic("weight")? / (statistic("running_var")? + BATCH_NORM_EPSILON).sqrt();
        Ok(Self {
            bias: statistic("bias")? - statistic("running_mean")? * scale.clone(),
            weight: weight * scale.reshape([outputs, 1, 1, 1]),
            stride: 1,
        })
    }

    fn outputs(&self) -> usize {
        self.weight.dims()[0]
    }

    fn forward(&self, input: Tensor<B, 4>) -> Tensor<B, 4> {
        let options = ConvOptions::new([self.stride; 2], [self.weight.dims()[2] / 2; 2], [1; 2], 1);
        conv2d(input, self.weight.clone(), Some(self.bias.clone()), options)
    }
}

/// A basic block of two convolutions, or a bottleneck of three.
#[derive(Debug)]
struct Block<B: Backend> {
    convs: Vec<Conv<B>>,
    downsample: Option<Conv<B>>,
}

impl<B: Backend> Block<B> {
    fn load(
        weights: &Weights,
        name: &str,
        inputs: usize,
        stride: usize,
        device: &B::Device,
    ) -> Result<Self> {
        let load = |conv: &str, norm: &str, inputs| {
            Conv::load(
                weights,
                &format!("{name}.{conv}"),
                &format!("{name}.{norm}"),
                inputs,
                device,
            )
        };
        // R2C strides in a block's first convolution, where torchvision does so in its 3 × 3.
        let mut convs = vec![Conv { stride, ..load("conv1", "bn1", inputs)? }];
        convs.push(load("conv2", "bn2", convs[0].outputs())?);
        if weights.has(&format!("{name}.conv3.weight")) {
            convs.push(load("conv3", "bn3", convs[1].outputs())?);
        }
        let mut block = Self { convs, downsample: None };
        if stride > 1 || block.outputs() != inputs {
            block.downsample =
                Some(Conv { stride, ..load("downsample.0", "downsample.1", inputs)? });
        }
        Ok(block)
    }

    fn outputs(&self) -> usize {
        self.convs[self.convs.len() - 1].outputs()
    }

    fn forward(&self, input: Tensor<B, 4>) -> Tensor<B, 4> {
        let first = self.convs[0].forward(input.clone());
        let update = self.convs[1..].iter().fold(first, |x, conv| conv.forward(relu(x)));
        let shortcut = match &self.downsample {
            Some(conv) => conv.forward(input),
            None => input,
        };
        relu(update + shortcut)
    }
}

/// Fits an image into 768 × 384 and runs three stages on it. Each region is then cut out with
/// RoIAlign, passed through the last stage at stride 1, and averaged.
#[derive(Debug)]
pub struct ResNetEncoder<B: Backend> {
    stem: Conv<B>,
    trunk: Vec<Block<B>>,
    head: Vec<Block<B>>,
}

impl<B: Backend> ResNetEncoder<B> {
    /// Loads the `model.safetensors` of a ResNet of any depth, with timm's or torchvision's names.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        let weights = Weights::read(folder, &[])?;
        let stem = Conv { stride: 2, ..Conv::load(&weights, "conv1", "bn1", 3, device)? };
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
        Ok(Self { stem, trunk, head: stage(4, 1)? })
    }

    fn encode_canvas(&self, canvas: Canvas) -> Vec<f32> {
        let pixels = TensorData::new(canvas.pixels, [1, 3, CANVAS_HEIGHT, CANVAS_WIDTH]);
        let stem = relu(self.stem.forward(Tensor::from_data(pixels, &self.stem.bias.device())));
        let pooled = max_pool2d(stem, [3; 2], [2; 2], [1; 2], [1; 2], false);
        let map = self.trunk.iter().fold(pooled, |x, block| block.forward(x)).squeeze_dim(0);
        let passes = canvas.regions.chunks(REGIONS_PER_PASS).map(|regions| {
            let cells =
                self.head.iter().fold(roi_align(map.clone(), regions), |x, block| block.forward(x));
            cells.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2)
        });
        passes.flat_map(to_host).collect()
    }
}

impl<B: Backend> RegionEncoder for ResNetEncoder<B> {
    fn width(&self) -> usize {
        self.head[self.head.len() - 1].outputs()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let canvases: Vec<_> = images.par_iter().map(Canvas::new).collect();
        canvases.into_iter().map(|canvas| self.encode_canvas(canvas)).collect()
    }
}

/// An image centred on black and normalised.
struct Canvas {
    /// `[3, height, width]`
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
        let plane = |c: usize| {
            canvas.pixels().map(move |pixel| {
                (f32::from(pixel[c]) / 255.0 - IMAGENET_MEAN[c]) / IMAGENET_STD[c]
            })
        };

        let offsets = [left, top, left, top];
        let to_cells = |region: &[f32; 4]| {
            std::array::from_fn(|k| (region[k] * scale as f32 + offsets[k] as f32) / STRIDE)
        };
        Self {
            pixels: (0..3).flat_map(plane).collect(),
            regions: image.regions.iter().map(to_cells).collect(),
        }
    }
}
