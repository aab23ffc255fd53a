//! What sets one family of models apart. Each has a folder, and a line in [`Family::read`].

use std::path::Path;
use std::sync::Arc;

use image::RgbImage;

use super::chat::{Part, Token};
use super::{VlmConfig, qwen3_vl, smolvlm};
use crate::decoder::{DecoderConfig, Position};
use crate::encoders::{box_coverage, read_json};
use crate::tower::{TowerConfig, View};
use crate::{Error, Result};

/// The rows and columns that a picture is cut into: of tiles or of tokens, as its family has it.
pub type Grid = [usize; 2];

#[derive(Clone)]
pub struct Family {
    /// The model's class in `transformers`.
    pub class: &'static str,
    /// The special token that stands for the picture in the chat template.
    pub image_token: &'static str,
    pub decoder: DecoderConfig,
    pub tower: TowerConfig,
    pub layout: Arc<dyn Layout>,
}

impl Family {
    /// From the settings files of the model in `folder`.
    pub fn read(folder: &Path, settings: &VlmConfig) -> Result<Self> {
        let path = folder.join("config.json");
        let config = read_json(&path)?;
        match config["model_type"].as_str() {
            Some("idefics3" | "smolvlm") => smolvlm::read(folder, &config, settings),
            Some("qwen3_vl") => qwen3_vl::read(folder, &config, settings),
            _ => {
                let found = &config["model_type"];
                let known =
                    "a SmolVLM's is idefics3 or smolvlm, and a dense Qwen3-VL's is qwen3_vl";
                Err(Error::file(&path, format!("`model_type` is {found}; {known}")))
            }
        }
    }
}

/// How a picture becomes tokens, and where those lie in it and in a prompt.
pub trait Layout: Send + Sync {
    fn grid(&self, picture: &RgbImage) -> Grid;

    /// What the tower sees of a picture, in the order of its tokens.
    fn cut(&self, picture: &RgbImage) -> Vec<RgbImage>;

    /// The sizes of those.
    fn views(&self, grid: Grid) -> Vec<View>;

    /// Of any picture.
    fn most_tokens(&self) -> usize;

    /// The share of each token that a box covers, whose corners are shares of the picture.
    fn coverage(&self, grid: Grid, corners: [f32; 4]) -> Vec<f32>;

    /// What takes the image token's place in a prompt. `special` finds a special token by its text.
    fn in_prompt(&self, grid: Grid, special: &dyn Fn(&str) -> Part) -> Vec<Part>;

    /// Of each token of a prompt, which ends with a word.
    fn positions(&self, _grid: Grid, prompt: &[Token]) -> Vec<Position> {
        (0..prompt.len()).map(|at| [at; 3]).collect()
    }

    fn tokens(&self, grid: Grid) -> usize {
        self.views(grid).iter().map(|[rows, columns]| rows * columns).sum()
    }
}

/// The [`coverage`](Layout::coverage) of so many tokens that span the picture.
pub fn coverage_of(corners: [f32; 4], [rows, columns]: View) -> Vec<f32> {
    /// The thinnest box counts as one of so many.
    const RESOLUTION: u32 = 1024;
    box_coverage(corners.map(|at| at * RESOLUTION as f32), [RESOLUTION; 2], [columns, rows])
        .collect()
}
