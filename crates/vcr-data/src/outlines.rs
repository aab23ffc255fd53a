//! The polygons that a metadata file draws around its objects.

use std::path::Path;

use crate::record::parse_json;
use crate::{Problem, Result, Split, files};

/// One object's polygons, each a list of `[x, y]` in pixels.
pub type Outline = Vec<Vec<[f32; 2]>>;

/// Reads the `segms` of a metadata file with `objects` boxes. A file without any gives none.
pub fn read_outlines(path: &Path, objects: usize) -> Result<Vec<Outline>> {
    #[derive(serde::Deserialize)]
    struct File {
        segms: Option<Vec<Outline>>,
    }
    let outlines = parse_json::<File>(&files::map(path)?, path)?.segms.unwrap_or_default();
    if !outlines.is_empty() && outlines.len() != objects {
        let message = format!("has {} entries for {objects} boxes; give one each", outlines.len());
        return Err(Problem::new(path, message).in_field("segms").into());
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
