//! Where the boxes of a record that lists no objects come from.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Detections, Result};

/// Cells per side of the grid.
pub(crate) const GRID: usize = 3;

/// Where a split's boxes come from. A record's own objects count under any origin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "origin", rename_all = "kebab-case")]
pub enum BoxOrigin {
    /// The dataset has them all.
    Annotated,
    /// A detector has found them.
    Detected(DetectorSettings),
    /// They are the cells of a 3 × 3 grid.
    Grid,
}

/// What decides the objects that a detector finds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DetectorSettings {
    /// A folder, or a Hugging Face name with its revision.
    pub model: String,
    /// Of its files.
    pub fingerprint: String,
    /// Objects with a score above this are kept.
    pub threshold: f32,
}

/// Wherever the files are.
impl PartialEq for DetectorSettings {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint && self.threshold == other.threshold
    }
}

/// What reading gives a record that lists no objects.
#[derive(Clone, Debug, Default)]
pub enum DefaultBoxes {
    /// Its line in `objects.jsonl`, or the grid if there is no such file.
    #[default]
    Folder,
    /// The grid, unless the user has written a line for it there.
    Grid,
    /// Its line among these.
    Detected(Detections),
}

/// The objects of each image, for the records that list none.
pub(crate) struct ImageObjects {
    pub lines: Detections,
    /// Whether an image that has no line gets the grid.
    pub allows_grid: bool,
}

impl DefaultBoxes {
    pub(crate) fn resolve(&self, folder: &Path) -> Result<ImageObjects> {
        if let Self::Detected(detections) = self {
            return Ok(ImageObjects { lines: detections.clone(), allows_grid: false });
        }
        let mut lines = Detections::read(&Detections::file(folder))?;
        let is_grid = matches!(self, Self::Grid) || lines.0.is_empty();
        lines.0.retain(|_, entry| !is_grid || entry.detected.is_none());
        Ok(ImageObjects { lines, allows_grid: is_grid })
    }
}

/// `[x1, y1, x2, y2]` of each cell, row by row.
pub fn grid_cells((width, height): (u32, u32)) -> [[f32; 4]; GRID * GRID] {
    std::array::from_fn(|cell| {
        let (column, row) = (cell % GRID, cell / GRID);
        let [x, y] = [width, height]
            .map(|side| move |line: usize| (line as u64 * u64::from(side) / GRID as u64) as f32);
        [x(column), y(row), x(column + 1), y(row + 1)]
    })
}
