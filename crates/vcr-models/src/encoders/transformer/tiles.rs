//! Cutting a picture into SmolVLM's tiles, to the same pixels as its own processor.

use image::RgbImage;
use image::imageops::crop_imm;
use vcr_data::AnnotatedImage;

use crate::encoders::Tiling;
use crate::encoders::preprocessor::Preprocessor;

/// `transformers` shrinks anything larger.
const LONGEST_EDGE: u64 = 4096;

#[derive(Debug)]
pub struct Tiles {
    pub preprocessor: Preprocessor,
    /// Pixels per side of a tile.
    pub side: usize,
    /// Tiles along the picture's longer side.
    pub most: usize,
}

impl Tiles {
    /// Any tiles row by row, and then the whole picture squeezed into one.
    pub fn cut(&self, picture: &RgbImage) -> Vec<RgbImage> {
        let (side, resize) =
            (self.side, |picture: &_, size| self.preprocessor.resize(picture, size));
        let scaled = self.scaled_size(picture).map(|size| resize(picture, size));
        let scaled = scaled.as_ref().unwrap_or(picture);
        if self.most == 1 {
            return vec![resize(scaled, [side; 2])];
        }
        let [rows, columns] = self.grid_of(picture);
        let stretched = resize(scaled, [rows * side, columns * side]);
        let tile = |at: usize| {
            let [x, y, side] = [at % columns * side, at / columns * side, side].map(|at| at as u32);
            crop_imm(&stretched, x, y, side, side).to_image()
        };
        (0..rows * columns).map(tile).chain([resize(&stretched, [side; 2])]).collect()
    }

    /// The processor first scales a picture to a set length: `[height, width]`.
    fn scaled_size(&self, picture: &RgbImage) -> Option<[usize; 2]> {
        let longest = match self.most {
            1 => self.preprocessor.size["longest_edge"].as_u64()?.clamp(1, LONGEST_EDGE) as usize,
            tiles => tiles * self.side,
        };
        let even = |length: f64| (length as usize).next_multiple_of(2).max(1);
        Some(in_proportion([picture.height(), picture.width()].map(f64::from), longest, even))
    }

    /// Each side is stretched to whole tiles.
    fn grid_of(&self, picture: &RgbImage) -> [usize; 2] {
        let Some(scaled) = self.scaled_size(picture).filter(|_| self.most > 1) else {
            return [1, 1];
        };
        let longest = scaled[0].max(scaled[1]).next_multiple_of(self.side);
        let size =
            in_proportion(scaled.map(|length| length as f64), longest, |length| length as usize);
        size.map(|length| length.div_ceil(self.side).clamp(1, self.most))
    }
}

/// The `[height, width]` of these proportions whose longer side is `longest`.
fn in_proportion([height, width]: [f64; 2], longest: usize, round: fn(f64) -> usize) -> [usize; 2] {
    let aspect = width / height;
    if aspect >= 1.0 {
        [round(longest as f64 / aspect), longest]
    } else {
        [longest, round(longest as f64 * aspect)]
    }
}

impl Tiling for Tiles {
    fn grid(&self, image: &AnnotatedImage) -> [usize; 2] {
        self.grid_of(&image.pixels)
    }
}
