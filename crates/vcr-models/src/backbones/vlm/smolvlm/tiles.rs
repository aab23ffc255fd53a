//! A picture in SmolVLM's tiles, with the same pixels and the same prompt as its own processor gives.

use image::RgbImage;
use image::imageops::crop_imm;
use itertools::iproduct;

use crate::encoders::Preprocessor;
use crate::tower::View;
use crate::vlm::chat::{Part, Token};
use crate::vlm::family::{Grid, Layout, coverage_of};

/// `transformers` shrinks anything larger.
const LONGEST_EDGE: u64 = 4096;

/// Any tiles come row by row, and then the whole picture squeezed into one.
pub struct Tiles {
    pub preprocessor: Preprocessor,
    /// Pixels per side of a tile.
    pub side: usize,
    /// Tokens per side of a tile.
    pub tokens: usize,
    /// Tiles along the picture's longer side.
    pub most: usize,
}

impl Layout for Tiles {
    /// Each side is stretched to whole tiles.
    fn grid(&self, picture: &RgbImage) -> Grid {
        let Some(scaled) = self.scaled_size(picture).filter(|_| self.most > 1) else {
            return [1, 1];
        };
        let longest = scaled[0].max(scaled[1]).next_multiple_of(self.side);
        let size =
            in_proportion(scaled.map(|length| length as f64), longest, |length| length as usize);
        size.map(|length| length.div_ceil(self.side).clamp(1, self.most))
    }

    fn cut(&self, picture: &RgbImage) -> Vec<RgbImage> {
        let (side, resize) =
            (self.side, |picture: &_, size| self.preprocessor.resize(picture, size));
        let scaled = self.scaled_size(picture).map(|size| resize(picture, size));
        let scaled = scaled.as_ref().unwrap_or(picture);
        if self.most == 1 {
            return vec![resize(scaled, [side; 2])];
        }
        let [rows, columns] = self.grid(picture);
        let stretched = resize(scaled, [rows * side, columns * side]);
        let tile = |at: usize| {
            let [x, y, side] = [at % columns * side, at / columns * side, side].map(|at| at as u32);
            crop_imm(&stretched, x, y, side, side).to_image()
        };
        (0..rows * columns).map(tile).chain([resize(&stretched, [side; 2])]).collect()
    }

    fn views(&self, [rows, columns]: Grid) -> Vec<View> {
        vec![[self.tokens; 2]; rows * columns + usize::from(rows * columns > 1)]
    }

    fn most_tokens(&self) -> usize {
        self.tokens([self.most; 2])
    }

    fn coverage(&self, [rows, columns]: Grid, corners: [f32; 4]) -> Vec<f32> {
        let (side, mut shares) = (self.tokens, Vec::new());
        if rows * columns > 1 {
            let all = coverage_of(corners, [rows * side, columns * side]);
            let cells = iproduct!(0..rows, 0..columns, 0..side, 0..side);
            shares.extend(cells.map(|(row, column, y, x)| {
                all[(row * side + y) * columns * side + column * side + x]
            }));
        }
        shares.extend(coverage_of(corners, [side; 2]));
        shares
    }

    fn in_prompt(&self, [rows, columns]: Grid, special: &dyn Fn(&str) -> Part) -> Vec<Part> {
        let (around, line_end) = (special("<fake_token_around_image>"), Part::Text("\n".into()));
        let mut tokens = (0..).map(|at| Part::Token(Token::Image(at)));
        let mut tile = |name: &str| -> Vec<_> {
            let own = tokens.by_ref().take(self.tokens.pow(2));
            [around.clone(), special(name)].into_iter().chain(own).collect()
        };
        let mut parts = Vec::new();
        if rows * columns > 1 {
            for row in 1..=rows {
                parts.extend(
                    (1..=columns).flat_map(|column| tile(&format!("<row_{row}_col_{column}>"))),
                );
                parts.push(line_end.clone());
            }
            parts.push(line_end);
        }
        parts.extend(tile("<global-img>"));
        parts.push(around);
        parts
    }
}

impl Tiles {
    /// The processor first scales a picture to a set length: `[height, width]`.
    fn scaled_size(&self, picture: &RgbImage) -> Option<[usize; 2]> {
        let longest = match self.most {
            1 => self.preprocessor.size["longest_edge"].as_u64()?.clamp(1, LONGEST_EDGE) as usize,
            tiles => tiles * self.side,
        };
        let even = |length: f64| (length as usize).next_multiple_of(2).max(1);
        Some(in_proportion([picture.height(), picture.width()].map(f64::from), longest, even))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_lies_on_its_tile_and_on_the_whole_image() {
        let folder =
            std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/encoders/smolvlm");
        let tiles = Tiles {
            preprocessor: Preprocessor::read(&folder).unwrap(),
            side: 50,
            tokens: 2,
            most: 2,
        };
        let [left, right, whole] = [[0.0; 4], [0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 0.5]];
        assert_eq!(tiles.coverage([1, 2], [0.5, 0.5, 0.75, 1.0]), [left, right, whole].concat());
    }
}
