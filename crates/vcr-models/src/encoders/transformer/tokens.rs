//! SmolVLM's image tower and connector: from an image to the tokens that its decoder reads.

use std::path::Path;

use burn::prelude::*;
use vcr_data::AnnotatedImage;

use super::config::{TowerConfig, VLM_FAMILIES};
use super::patches::Patches;
use super::tower::{Tower, tokens_per_pass};
use crate::encoders::preprocessor::Preprocessor;
use crate::encoders::{ImageEncoder, read_json};
use crate::layers::{Activation, FrozenLinear, to_host};
use crate::{Error, Result};

/// `transformers` shrinks anything larger.
const LONGEST_EDGE: u64 = 4096;

/// How an image becomes a square of tokens.
#[derive(Clone, Copy, Debug)]
pub struct TokenGrid {
    /// Tokens per side.
    pub side: usize,
    /// Patches per side of a token.
    merged: usize,
}

impl TokenGrid {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json = read_json(&path)?;
        let family = &json["model_type"];
        if !VLM_FAMILIES.iter().any(|known| family == known) {
            let fault =
                format!("`model_type` is {family}, and a SmolVLM's is one of {VLM_FAMILIES:?}");
            return Err(Error::file(&path, fault));
        }
        let config = TowerConfig::read(folder, "vision")?;
        let patches = config.image_size / config.patch();
        let merged = json["scale_factor"].as_u64().unwrap_or(2) as usize;
        if patches == 0 || !patches.is_multiple_of(merged) {
            let fault =
                format!("`scale_factor` must divide the {patches} patches of an image's side");
            return Err(Error::file(&path, fault));
        }
        Ok(Self { side: patches / merged, merged })
    }
}

/// Gives SmolVLM's tokens for an image that is squeezed into one tile.
#[derive(Debug)]
pub struct ImageTokenizer<B: Backend> {
    preprocessor: Preprocessor,
    /// Pixels per side of the tile.
    tile: usize,
    grid: TokenGrid,
    patches: Patches<B>,
    positions: Tensor<B, 2>,
    tower: Tower<B>,
    connector: FrozenLinear<B>,
    width: usize,
}

impl<B: Backend> ImageTokenizer<B> {
    /// Loads `config.json`, `preprocessor_config.json` and the weights.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        const CONNECTOR: &str = "model.connector.modality_projection.proj.weight";
        let (grid, config) = (TokenGrid::read(folder)?, TowerConfig::read(folder, "vision")?);
        let (weights, inner) = (config.weights(folder)?, config.hidden_size);
        let width = weights.shape(CONNECTOR).and_then(|shape| shape.first().copied()).unwrap_or(1);
        let connector = weights.of_shape(CONNECTOR, [width, inner * grid.merged.pow(2)], device)?;
        Ok(Self {
            preprocessor: Preprocessor::read(folder)?.require_square(config.image_size)?,
            tile: config.image_size,
            grid,
            patches: Patches::load(&weights, &config, device)?,
            positions: weights.of_shape(
                "positions",
                [(grid.side * grid.merged).pow(2), inner],
                device,
            )?,
            tower: Tower::load(folder, &config, device)?,
            connector: FrozenLinear::exact(
                connector,
                Tensor::zeros([width], device),
                Activation::None,
            ),
            width,
        })
    }

    fn encode_pass(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let (&Self { ref preprocessor, tile, .. }, TokenGrid { side, merged }) = (self, self.grid);
        let embedded =
            self.patches.forward(images, tile, |image| pixels(preprocessor, image, tile));
        let tokens = (embedded + self.positions.clone().unsqueeze()).flatten(0, 1);
        let [patches, inner] = self.positions.dims();
        // A token is a square of patches, side by side.
        let squares = (self.tower.forward(tokens, patches, None))
            .reshape([images.len() * side, merged, side, merged * inner])
            .swap_dims(1, 2)
            .reshape([images.len() * side * side, merged * merged * inner]);
        let tokens = to_host(self.connector.forward(squares));
        tokens.chunks(side * side * self.width).map(Vec::from).collect()
    }
}

/// The model's own processor scales the image to a set length before it makes the tile.
fn pixels(preprocessor: &Preprocessor, image: &AnnotatedImage, tile: usize) -> Vec<f32> {
    let Some(longest) = preprocessor.size["longest_edge"].as_u64() else {
        return preprocessor.apply(&image.pixels, [tile; 2]);
    };
    let longest = longest.clamp(1, LONGEST_EDGE) as f64;
    let aspect = f64::from(image.pixels.width()) / f64::from(image.pixels.height());
    let even = |length: f64| (length as usize).next_multiple_of(2).max(1);
    let size = if aspect >= 1.0 {
        [even(longest / aspect), longest as usize]
    } else {
        [longest as usize, even(longest * aspect)]
    };
    preprocessor.apply(&preprocessor.resize(&image.pixels, size), [tile; 2])
}

impl<B: Backend> ImageEncoder for ImageTokenizer<B> {
    fn dims(&self) -> [usize; 2] {
        [self.grid.side.pow(2), self.width]
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let per_pass = (tokens_per_pass::<B>() / self.positions.dims()[0]).max(1);
        images.chunks(per_pass).flat_map(|pass| self.encode_pass(pass)).collect()
    }
}
