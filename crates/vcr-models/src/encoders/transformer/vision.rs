//! Region features from one pass of a vision transformer.

use std::path::Path;

use burn::prelude::*;
use vcr_data::AnnotatedImage;

use super::config::TowerConfig;
use super::patches::Patches;
use super::pooling::{AttentionPool, coverage};
use super::tower::{Parts, Tower, tokens_per_pass};
use crate::Result;
use crate::encoders::preprocessor::Preprocessor;
use crate::encoders::resample::cubic;
use crate::encoders::{RegionEncoder, to_host};
use crate::layers::{exact_product, select_rows};

pub fn check_vision_folder(folder: &Path) -> Result<()> {
    TowerConfig::read(folder, "vision").map(drop)
}

/// SigLIP's image tower, ViT or DINOv2, on the image squeezed into a square.
///
/// SigLIP pools each region with its own head. The others give the whole image their class token,
/// and each box the mean of the patches that it covers.
#[derive(Debug)]
pub struct VisionTransformer<B: Backend> {
    preprocessor: Preprocessor,
    /// Pixels per side, of which a strip narrower than a patch is not seen.
    side: usize,
    /// Patches per side.
    grid: usize,
    patches: Patches<B>,
    /// `[grid × grid, width]`
    positions: Tensor<B, 2>,
    summary: Summary<B>,
    tower: Tower<B>,
}

#[derive(Debug)]
enum Summary<B: Backend> {
    /// With its position, `[1, width]`.
    ClassToken(Tensor<B, 2>),
    Head(Box<AttentionPool<B>>),
}

impl<B: Backend> VisionTransformer<B> {
    /// Loads `config.json`, `preprocessor_config.json` and `model.safetensors`.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        let (config, preprocessor) =
            (TowerConfig::read(folder, "vision")?, Preprocessor::read(folder)?);
        let (weights, width, patch) = (config.weights(folder)?, config.hidden_size, config.patch());
        // DINOv2 has positions for a larger image than it is usually given.
        let cropped = preprocessor.crop_size["height"]
            .as_u64()
            .filter(|side| (patch as u64..=2048).contains(side));
        let side = cropped.map_or(config.image_size, |side| side as usize);
        let (known, grid) = (config.image_size / patch, side / patch);
        let preprocessor =
            if cropped.is_some() { preprocessor } else { preprocessor.require_square(side)? };

        let patches = Patches::load(&weights, &config, device)?;
        let (positions, summary) = if config.is_siglip() {
            let parts = Parts { weights: &weights, prefix: "head.", config: &config, device };
            let head = AttentionPool::load(parts)?;
            (
                weights.of_shape("positions", [known * known, width], device)?,
                Summary::Head(head.into()),
            )
        } else {
            let all = weights
                .of_shape::<B, 3>("positions", [1, 1 + known * known, width], device)?
                .squeeze_dim::<2>(0);
            let token = weights
                .of_shape::<B, 3>("embeddings.cls_token", [1, 1, width], device)?
                .squeeze_dim(0);
            (
                all.clone().narrow(0, 1, known * known),
                Summary::ClassToken(token + all.narrow(0, 0, 1)),
            )
        };
        drop(weights);
        let (positions, tower) =
            (resize(positions, known, grid), Tower::load(folder, &config, device)?);
        Ok(Self { preprocessor, side, grid, patches, positions, summary, tower })
    }

    fn encode_pass(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let (width, side) = (self.width(), self.side);
        let preprocessor = &self.preprocessor;
        let embedded = self
            .patches
            .forward(images, side, |image| preprocessor.apply(&image.pixels, [side; 2]));
        let mut tokens = embedded + self.positions.clone().unsqueeze();
        if let Summary::ClassToken(token) = &self.summary {
            tokens = Tensor::cat(
                vec![tokens, token.clone().unsqueeze::<3>().expand([images.len(), 1, width])],
                1,
            );
        }
        let length = tokens.dims()[1];
        let states = self.tower.forward(tokens.flatten(0, 1), length, None);

        let mut rows = to_host(self.pool(states, images)).into_iter();
        images
            .iter()
            .map(|image| rows.by_ref().take(image.regions.len() * width).collect())
            .collect()
    }

    /// A row for each region of all the images, from the tower's `states`.
    fn pool(&self, states: Tensor<B, 2>, images: &[AnnotatedImage]) -> Tensor<B, 2> {
        let ([tokens, width], count) = (states.dims(), self.positions.dims()[0]);
        let length = tokens / images.len();
        let most = images.iter().map(|image| image.regions.len()).fold(1, usize::max);
        let (mut covered, mut real) = (vec![0.0; images.len() * most * length], Vec::new());
        for (first, image) in (0..).step_by(most).zip(images) {
            for (row, shares) in (first..).zip(coverage(image, self.grid).chunks(count)) {
                if row == first && length > count {
                    // The class token.
                    covered[row * length + count] = 1.0;
                } else {
                    covered[row * length..][..count].copy_from_slice(shares);
                }
                real.push(row);
            }
        }
        let covered = TensorData::new(covered, [images.len(), most, length]);
        let covered = Tensor::from_data(covered, &states.device());
        if let Summary::Head(head) = &self.summary {
            return head.forward(states, covered, &real);
        }
        let shares = covered.clone() / covered.sum_dim(2).clamp_min(1e-30);
        let means = exact_product(shares, states.reshape([images.len(), length, width]));
        select_rows(means.flatten(0, 1), real)
    }
}

impl<B: Backend> RegionEncoder for VisionTransformer<B> {
    fn width(&self) -> usize {
        self.positions.dims()[1]
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let per_pass = (tokens_per_pass::<B>() / (self.grid * self.grid)).max(1);
        images.chunks(per_pass).flat_map(|pass| self.encode_pass(pass)).collect()
    }
}

/// A square grid of positions at another size, by PyTorch's bicubic interpolation.
fn resize<B: Backend>(positions: Tensor<B, 2>, from: usize, to: usize) -> Tensor<B, 2> {
    if from == to {
        return positions;
    }
    let mut axis = vec![vec![0.0; from]; to];
    for (cell, weights) in axis.iter_mut().enumerate() {
        let centre = (cell as f32 + 0.5) * from as f32 / to as f32 - 0.5;
        for source in [-1.0, 0.0, 1.0, 2.0].map(|step| centre.floor() + step) {
            weights[(source.max(0.0) as usize).min(from - 1)] +=
                cubic((source - centre).abs().into(), -0.75) as f32;
        }
    }
    let mut weights = Vec::new();
    for (row, column) in axis.iter().flat_map(|row| axis.iter().map(move |column| (row, column))) {
        weights.extend(row.iter().flat_map(|y| column.iter().map(move |x| y * x)));
    }
    let weights =
        Tensor::from_data(TensorData::new(weights, [1, to * to, from * from]), &positions.device());
    exact_product(weights, positions.unsqueeze()).squeeze_dim(0)
}
