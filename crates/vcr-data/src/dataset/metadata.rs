//! An image's metadata file.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::dataset::record::{object_count_fault, parse_json};
use crate::dataset::sentence::Whole;
use crate::{Problem, Result, files};

/// The largest file. Real ones, nearly all outlines, stay below 1 MB.
const MAX_FILE_MIB: u64 = 8;

/// The size of an image and the boxes of its objects.
#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    /// In pixels.
    pub width: u32,
    /// In pixels.
    pub height: u32,
    /// `[x1, y1, x2, y2]` in pixels, one per object, clipped to the image.
    pub boxes: Vec<[f32; 4]>,
    /// The class name of each box; empty if the file has none.
    pub names: Vec<String>,
    /// How many boxes overhung the image.
    pub clipped: usize,
}

#[derive(serde::Deserialize)]
#[serde(expecting = "a JSON object with boxes, width and height")]
struct File {
    width: Whole,
    height: Whole,
    boxes: Vec<Vec<f32>>,
    names: Option<Vec<String>>,
}

impl File {
    fn has_shares(&self) -> bool {
        let mut corners = self.boxes.iter().flat_map(|numbers| numbers.iter().take(4));
        // A detector's boxes may overhang a little.
        corners.clone().all(|corner| corner.abs() < 1.1)
            && corners.any(|corner| corner.fract() != 0.0)
            && self.width.0.min(self.height.0) > 1
    }

    /// Whether every box would fit the image as x, y, width and height.
    fn has_sizes(&self) -> bool {
        let fits =
            |start: f32, size: f32, side: Whole| size > 0.0 && start + size <= side.0 as f32 + 1.0;
        self.boxes.iter().all(|numbers| {
            matches!(numbers[..], [x, y, w, h, ..] if fits(x, w, self.width) && fits(y, h, self.height))
        })
    }
}

impl Metadata {
    /// Reads a VCR metadata file.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::checked(parse_metadata(path)?, path)?)
    }

    /// Checks boxes from elsewhere by the same rules. `path` only names them in the problem.
    pub(crate) fn of_boxes(
        (width, height): (u32, u32),
        boxes: &[[f32; 4]],
        path: &Path,
    ) -> Result<Self, Problem> {
        let boxes = boxes.iter().map(Vec::from).collect();
        Self::checked(File { width: Whole(width), height: Whole(height), boxes, names: None }, path)
    }

    fn checked(file: File, path: &Path) -> Result<Self, Problem> {
        if let Some(fault) = object_count_fault(file.boxes.len()) {
            return Err(Problem::new(path, fault).in_field("boxes"));
        }
        let (width, height) = (file.width.0, file.height.0);
        if file.has_shares() {
            let message = format!(
                "all lie in the first pixel, so they look like shares of the image; multiply x by {width} and y by {height}"
            );
            return Err(Problem::new(path, message).in_field("boxes"));
        }
        let names = file.names.clone().unwrap_or_default();
        let mut metadata = Self { width, height, boxes: Vec::new(), names, clipped: 0 };
        for (index, numbers) in file.boxes.iter().enumerate() {
            let fault =
                |message: String| Problem::new(path, message).in_field(format!("boxes[{index}]"));
            let (&[x1, y1, x2, y2] | &[x1, y1, x2, y2, _]) = &numbers[..] else {
                return Err(fault(format!(
                    "has {} numbers; expected [x1, y1, x2, y2, score]",
                    numbers.len()
                )));
            };
            let (right, bottom) = (width as f32, height as f32);
            if [x1, y1, x2, y2].iter().any(|corner| corner.is_nan())
                || x2 < x1
                || y2 < y1
                || x1 > right
                || y1 > bottom
                || x2 < 0.0
                || y2 < 0.0
            {
                let hint = if file.has_sizes() {
                    ", and these look like x, y, width, height: add x to the width and y to the height"
                } else {
                    ""
                };
                let message = format!(
                    "{numbers:?} is no box in a {width} × {height} image; expected the corners x1, y1, x2, y2{hint}"
                );
                return Err(fault(message));
            }
            let inside = [x1.max(0.0), y1.max(0.0), x2.min(right), y2.min(bottom)];
            metadata.clipped += usize::from(inside != [x1, y1, x2, y2]);
            metadata.boxes.push(inside);
        }
        Ok(metadata)
    }
}

/// Parses the keys of a metadata file that `T` names.
pub(crate) fn parse_metadata<T: DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(parse_json(&files::read_at_most(path, MAX_FILE_MIB)?, path)?)
}
