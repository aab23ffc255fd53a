//! SmolVLM's image tower and connector: from an image to the tokens that its decoder reads.

use std::path::Path;

use burn::prelude::*;
use image::RgbImage;
use rayon::prelude::*;
use vcr_data::AnnotatedImage;

use super::config::{TowerConfig, VLM_FAMILIES};
use super::patches::Patches;
use super::tiles::Tiles;
use super::tower::{Tower, tokens_per_pass};
use crate::encoders::preprocessor::Preprocessor;
use crate::encoders::{ImageEncoder, Tiling, read_json, with_marks};
use crate::layers::{Activation, FrozenLinear, to_host};
use crate::{Error, Result};

/// How a tile becomes a square of tokens.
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

    /// Of an image in so many rows and columns of tiles. More than one are followed by the whole image.
    pub fn tokens(&self, [rows, columns]: [usize; 2]) -> usize {
        (rows * columns + usize::from(rows * columns > 1)) * self.side.pow(2)
    }
}

/// Gives SmolVLM's tokens for an image: a square of them for each of its tiles.
#[derive(Debug)]
pub struct ImageTokenizer<B: Backend> {
    tiles: Tiles,
    has_marks: bool,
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
            tiles: Tiles {
                preprocessor: Preprocessor::read(folder)?.require_square(config.image_size)?,
                side: config.image_size,
                most: 1,
            },
            has_marks: false,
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

    /// Cuts an image into tiles, this many along its longer side, and adds the whole image as one more.
    /// With 1 there is only that one.
    pub fn with_tiles(self, most: usize) -> Self {
        Self { tiles: Tiles { most, ..self.tiles }, ..self }
    }

    /// Draws [marks](with_marks) on an image first.
    pub fn with_marks(self, has_marks: bool) -> Self {
        Self { has_marks, ..self }
    }

    /// The tokens of one tile after another.
    fn encode_pass(&self, tiles: &[RgbImage]) -> Vec<f32> {
        let (&Tiles { ref preprocessor, side: pixels, .. }, TokenGrid { side, merged }) =
            (&self.tiles, self.grid);
        let embedded = self.patches.forward(tiles, pixels, |tile| preprocessor.normalise(tile));
        let tokens = (embedded + self.positions.clone().unsqueeze()).flatten(0, 1);
        let [patches, inner] = self.positions.dims();
        // A token is a square of patches, side by side.
        let squares = (self.tower.forward(tokens, patches, None))
            .reshape([tiles.len() * side, merged, side, merged * inner])
            .swap_dims(1, 2)
            .reshape([tiles.len() * side * side, merged * merged * inner]);
        to_host(self.connector.forward(squares))
    }
}

impl<B: Backend> ImageEncoder for ImageTokenizer<B> {
    fn dims(&self) -> [usize; 2] {
        [self.grid.tokens([self.tiles.most; 2]), self.width]
    }

    fn tiling(&self) -> Option<&dyn Tiling> {
        (self.tiles.most > 1).then_some(&self.tiles)
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let (tiles, has_marks) = (&self.tiles, self.has_marks);
        let cut = |image: &AnnotatedImage| {
            if has_marks { tiles.cut(&with_marks(image)) } else { tiles.cut(&image.pixels) }
        };
        let cut: Vec<_> = images.par_iter().map(cut).collect();
        let sizes =
            Vec::from_iter(cut.iter().map(|own| own.len() * self.grid.side.pow(2) * self.width));
        let all = Vec::from_iter(cut.into_iter().flatten());
        let per_pass = (tokens_per_pass::<B>() / self.positions.dims()[0]).max(1);
        let mut values = all.chunks(per_pass).flat_map(|pass| self.encode_pass(pass));
        sizes.into_iter().map(|size| values.by_ref().take(size).collect()).collect()
    }
}
