//! The polygons that a metadata file draws around its objects.

use std::path::Path;

use crate::metadata::parse_metadata;
use crate::{Problem, Result, Split};

/// One object's polygons, each a list of `[x, y]` in pixels.
pub type Outline = Vec<Vec<[f32; 2]>>;

/// Reads the `segms` of a metadata file with `objects` boxes. A file without any gives none.
pub fn read_outlines(path: &Path, objects: usize) -> Result<Vec<Outline>> {
    #[derive(serde::Deserialize)]
    struct File {
        segms: Option<Vec<Outline>>,
    }
    let outlines = parse_metadata::<File>(path)?.segms.unwrap_or_default();
    if !outlines.is_empty() && outlines.len() != objects {
        let message = format!("has {} entries for {objects} boxes; give one each", outlines.len());
        return Err(Problem::new(path, message).in_field("segms").into());
    }
    let is_finite = |outline: &Outline| outline.iter().flatten().flatten().all(|x| x.is_finite());
    if let Some(index) = outlines.iter().position(|outline| !is_finite(outline)) {
        let message = "has a coordinate that is too large; give [x, y] in pixels";
        return Err(Problem::new(path, message).in_field(format!("segms[{index}]")).into());
    }
    Ok(outlines)
}

impl Split {
    /// The outlines in one of the distinct images.
    pub fn load_outlines(&self, image: usize) -> Result<Vec<Outline>> {
        let record = self.first_record_of(image);
        read_outlines(&self.image_file(&record.metadata_fn), record.objects.len())
    }
}
