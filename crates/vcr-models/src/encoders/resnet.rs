//! A frozen ResNet whose last stage runs on regions.

use burn::prelude::*;
use rayon::prelude::*;
use vcr_data::AnnotatedImage;

use crate::Result;
use crate::layers::{Convolution, max_pool};
use crate::weights::Weights;

/// Pixels per cell of the third stage's map.
pub const STRIDE: f32 = 16.0;
const BATCH_NORM_EPSILON: f64 = 1e-5;

/// The pixels that a ResNet was trained on.
#[derive(Clone, Copy, Debug)]
pub enum Colours {
    /// RGB, standardised.
    ImageNet,
    /// BGR from 0 to 255, less the mean.
    Caffe,
}

impl Colours {
    pub fn normalise(self, rgb: [u8; 3]) -> [f32; 3] {
        const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
        const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
        const CAFFE_MEAN: [f32; 3] = [102.9801, 115.9465, 122.7717];
        std::array::from_fn(|c| match self {
            Self::ImageNet => (f32::from(rgb[c]) / 255.0 - IMAGENET_MEAN[c]) / IMAGENET_STD[c],
            Self::Caffe => f32::from(rgb[2 - c]) - CAFFE_MEAN[c],
        })
    }
}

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
        // R2C and VL-BERT stride in a block's first convolution, where torchvision does so in its 3 × 3.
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

/// Its last stage has stride 1.
#[derive(Debug)]
pub struct ResNet<B: Backend> {
    stem: Convolution<B>,
    trunk: Vec<Block<B>>,
    head: Vec<Block<B>>,
    device: B::Device,
}

impl<B: Backend> ResNet<B> {
    /// Takes any depth, with timm's or torchvision's names.
    pub fn load(weights: &Weights, device: &B::Device) -> Result<Self> {
        let stem = load_convolution(weights, ["conv1", "bn1"], 3, 2, device)?;
        let mut channels = stem.outputs();
        let mut stage = |number: usize, stride: usize| {
            let name = |index| format!("layer{number}.{index}");
            let depth = (1..)
                .find(|&index| !weights.has(&format!("{}.conv1.weight", name(index))))
                .unwrap_or(1);
            (0..depth)
                .map(|index| {
                    let block = Block::load(
                        weights,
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

    pub fn width(&self) -> usize {
        self.head[self.head.len() - 1].outputs()
    }

    /// From normalised `[height, width, 3]` pixels to the third stage's map.
    pub fn trunk(&self, pixels: Vec<f32>, [height, width]: [usize; 2]) -> Tensor<B, 3> {
        let pixels =
            Tensor::from_data(TensorData::new(pixels, [1, height, width, 3]), &self.device);
        let pooled = max_pool(self.stem.rectified(pixels, None));
        self.trunk.iter().fold(pooled, |x, block| block.forward(x)).squeeze_dim(0)
    }

    pub fn head(&self, regions: Tensor<B, 4>) -> Tensor<B, 4> {
        self.head.iter().fold(regions, |x, block| block.forward(x))
    }

    /// Prepares images on all threads. The CPU encodes them side by side too, and a GPU in turn.
    pub fn for_each<'a, T: Send>(
        &self,
        images: &'a [AnnotatedImage],
        prepare: impl Fn(&'a AnnotatedImage) -> T + Sync,
        encode: impl Fn(T) -> Vec<f32> + Sync,
    ) -> Vec<Vec<f32>> {
        if self.stem.is_serial() {
            return images.par_iter().with_max_len(1).map(|image| encode(prepare(image))).collect();
        }
        images.par_iter().map(&prepare).collect::<Vec<_>>().into_iter().map(encode).collect()
    }
}
