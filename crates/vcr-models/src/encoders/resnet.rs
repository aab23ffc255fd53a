//! A frozen [ResNet](https://arxiv.org/abs/1512.03385) whose last stage runs on regions.

use std::path::Path;

use burn::prelude::*;
use rayon::prelude::*;

use super::resnet_config::{SUPPORTED, check_resnet_folder};
use crate::Result;
use crate::layers::{Convolution, max_pool};
use crate::weights::Weights;

/// Pixels per cell of the third stage's map.
pub const STRIDE: f32 = 16.0;
const BATCH_NORM_EPSILON: f64 = 1e-5;
pub const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
/// Parts of `transformers`' names, and torchvision's.
pub const TRANSFORMERS_NAMES: [(&str, &str); 15] = [
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.0\.layers", "layer1"),
    (r"^encoder\.stages\.1\.layers", "layer2"),
    (r"^encoder\.stages\.2\.layers", "layer3"),
    (r"^encoder\.stages\.3\.layers", "layer4"),
    (r"layer\.0\.convolution", "conv1"),
    (r"layer\.1\.convolution", "conv2"),
    (r"layer\.2\.convolution", "conv3"),
    (r"layer\.0\.normalization", "bn1"),
    (r"layer\.1\.normalization", "bn2"),
    (r"layer\.2\.normalization", "bn3"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
];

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
        const CAFFE_MEAN: [f32; 3] = [102.9801, 115.9465, 122.7717];
        std::array::from_fn(|c| match self {
            Self::ImageNet => (f32::from(rgb[c]) / 255.0 - IMAGENET_MEAN[c]) / IMAGENET_STD[c],
            Self::Caffe => f32::from(rgb[2 - c]) - CAFFE_MEAN[c],
        })
    }
}

/// Where a ResNet halves its map.
#[derive(Clone, Copy, PartialEq)]
pub enum Strides {
    /// R2C's and VL-BERT's way: in a block's first convolution, and not in the last stage.
    ForRegions,
    /// torchvision's: in a block's first 3 × 3.
    Plain,
}

/// A convolution with its frozen batch norm folded in.
fn load_convolution<B: Backend>(
    weights: &Weights,
    [conv, norm]: [&str; 2],
    inputs: usize,
    stride: usize,
    device: &B::Device,
) -> Result<Convolution<B>> {
    let misfit = || weights.error(format!("`{conv}` is missing or of another design; {SUPPORTED}"));
    let weight: Tensor<B, 4> = weights
        .shape(&format!("{conv}.weight"))
        .ok_or_else(misfit)
        .and_then(|_| weights.tensor(&format!("{conv}.weight"), device))?;
    let [outputs, found_inputs, height, width] = weight.dims();
    let fits = found_inputs == inputs && height == width && width % 2 == 1 && outputs > 0;
    let statistic = |name: &str| {
        let name = format!("{norm}.{name}");
        if !fits || weights.shape(&name) != Some(&[outputs]) {
            return Err(misfit());
        }
        weights.tensor::<B, 1>(&name, device)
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
        (stride, strides): (usize, Strides),
        device: &B::Device,
    ) -> Result<Self> {
        let load = |parts: [&str; 2], inputs, stride| {
            let [conv, norm] = parts.map(|part| format!("{name}.{part}"));
            load_convolution(weights, [&conv, &norm], inputs, stride, device)
        };
        let is_bottleneck = weights.has(&format!("{name}.conv3.weight"));
        let [first, second] =
            if is_bottleneck && strides == Strides::Plain { [1, stride] } else { [stride, 1] };
        let mut earlier = vec![load(["conv1", "bn1"], inputs, first)?];
        let mut last = load(["conv2", "bn2"], earlier[0].outputs(), second)?;
        if is_bottleneck {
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
        let shortcut = if let Some(conv) = &self.downsample { conv.linear(input) } else { input };
        self.last.rectified(update, Some(shortcut))
    }
}

#[derive(Debug)]
pub struct ResNet<B: Backend> {
    stem: Convolution<B>,
    trunk: Vec<Block<B>>,
    head: Vec<Block<B>>,
    device: B::Device,
}

impl<B: Backend> ResNet<B> {
    /// Reads a folder of timm's, torchvision's or `transformers`'.
    pub fn read(folder: &Path, device: &B::Device) -> Result<Self> {
        check_resnet_folder(folder)?;
        Self::load(&Weights::read(folder, &TRANSFORMERS_NAMES)?, Strides::ForRegions, device)
    }

    /// Takes any depth, with torchvision's names.
    pub fn load(weights: &Weights, strides: Strides, device: &B::Device) -> Result<Self> {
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
                        (if index == 0 { stride } else { 1 }, strides),
                        device,
                    )?;
                    channels = block.outputs();
                    Ok(block)
                })
                .collect::<Result<Vec<_>>>()
        };
        let trunk = [stage(1, 1)?, stage(2, 2)?, stage(3, 2)?].into_iter().flatten().collect();
        let head = stage(4, if strides == Strides::Plain { 2 } else { 1 })?;
        // A classifier after the last stage changes no feature, and anything before it does.
        let is_in_stages = |name: &&str| {
            ["conv1", "bn1", "maxpool", "layer"].iter().any(|part| name.starts_with(part))
                && !name.ends_with("num_batches_tracked")
        };
        if let Some(name) = weights.unread().find(is_in_stages) {
            return Err(
                weights.error(format!("`{name}` has no place in a plain ResNet; {SUPPORTED}"))
            );
        }
        Ok(Self { stem, trunk, head, device: device.clone() })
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
    pub fn for_each<'a, I: Sync, T: Send, U: Send>(
        &self,
        images: &'a [I],
        prepare: impl Fn(&'a I) -> T + Sync,
        encode: impl Fn(T) -> U + Sync,
    ) -> Vec<U> {
        if self.stem.is_serial() {
            return images.par_iter().with_max_len(1).map(|image| encode(prepare(image))).collect();
        }
        images.par_iter().map(&prepare).collect::<Vec<_>>().into_iter().map(encode).collect()
    }
}
