//! The size at which DETR sees an image, in each way that `transformers` lets it be stated.

use image::RgbImage;
use serde_json::Value;

use crate::encoders::preprocessor::Preprocessor;
use crate::{Error, Result};

const LONGEST_SIDE: f64 = 4096.0;

#[derive(Clone, Copy, Debug)]
pub enum InputSize {
    /// The shortest and, at most, the longest.
    Edges([f64; 2]),
    /// As large as fits in this height and width.
    Within([f64; 2]),
    Exactly([f64; 2]),
}

impl InputSize {
    pub fn read(Preprocessor { path, size, max_size, .. }: &Preprocessor) -> Result<Self> {
        let side = |value: &Value| value.as_f64().map(|side| side.min(LONGEST_SIDE));
        let pair = |first: &str, second: &str| Some([side(&size[first])?, side(&size[second])?]);
        if size.is_null() || size.is_number() {
            return Ok(Self::Edges([
                side(size).unwrap_or(800.0),
                side(max_size).unwrap_or(1333.0),
            ]));
        }
        (pair("shortest_edge", "longest_edge").map(Self::Edges))
            .or(pair("max_height", "max_width").map(Self::Within))
            .or(pair("height", "width").map(Self::Exactly))
            .ok_or_else(|| Error::file(path, "`size` must have shortest_edge and longest_edge, max_height and max_width, or height and width"))
    }

    /// `[height, width]`
    pub fn of(self, image: &RgbImage) -> [usize; 2] {
        let [height, width] = [image.height(), image.width()].map(f64::from);
        let sides = match self {
            Self::Exactly(sides) => sides,
            Self::Within([most_height, most_width]) => {
                let scale = (most_height / height).min(most_width / width);
                [height * scale, width * scale]
            }
            Self::Edges([shortest, longest]) => {
                let (short, long) = (height.min(width), height.max(width));
                let new_short = shortest.min(longest * short / long);
                let [short, long] = [new_short.round(), new_short * long / short];
                if height <= width { [short, long] } else { [long, short] }
            }
        };
        sides.map(|side| side.max(1.0) as usize)
    }
}
