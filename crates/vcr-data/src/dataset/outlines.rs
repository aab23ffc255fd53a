//! The polygons that a metadata file draws around its objects.

use std::path::Path;

use rayon::prelude::*;

use crate::dataset::metadata::parse_metadata;
use crate::files::Fingerprint;
use crate::{ImageCheck, Problem, Result, Split};

/// One object's polygons, each a list of `[x, y]` in pixels.
pub type Outline = Vec<Vec<[f32; 2]>>;

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a polygon: a list of [x, y], or x and y in turn")]
enum Polygon {
    Points(Vec<[f32; 2]>),
    /// As COCO has them.
    Flat(Vec<f32>),
}

impl Polygon {
    fn points(self) -> Option<Vec<[f32; 2]>> {
        match self {
            Self::Points(points) => Some(points),
            Self::Flat(numbers) => {
                let (points, rest) = numbers.as_chunks();
                rest.is_empty().then(|| points.to_vec())
            }
        }
    }
}

/// Reads the `segms` of a metadata file with `objects` boxes. A file without any gives none.
pub fn read_outlines(path: &Path, objects: usize) -> Result<Vec<Outline>> {
    #[derive(serde::Deserialize)]
    struct File {
        segms: Option<Vec<Vec<Polygon>>>,
    }
    let mut outlines = Vec::new();
    for polygons in parse_metadata::<File>(path)?.segms.unwrap_or_default() {
        let Some(outline) = polygons.into_iter().map(Polygon::points).collect() else {
            let message = "has an odd number of coordinates; give [x, y] in pixels";
            let field = format!("segms[{}]", outlines.len());
            return Err(Problem::new(path, message).in_field(field).into());
        };
        outlines.push(outline);
    }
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
        if record.is_plain() {
            return Ok(Vec::new());
        }
        read_outlines(&self.image_file(&record.metadata_fn), record.objects.len())
    }

    /// Reads every image's outlines, which few encoders need. The fingerprint holds a digest for
    /// each image.
    pub fn check_outlines(&self) -> ImageCheck {
        let digest = |image| -> Result<String> {
            let outlines = serde_json::to_vec(&self.load_outlines(image)?);
            Ok(Fingerprint::default().add(outlines.expect("numbers can be written as JSON")).hex())
        };
        let digests: Vec<_> = (0..self.image_count()).into_par_iter().map(digest).collect();
        let mut check = ImageCheck::default();
        for (image, digest) in digests.iter().enumerate() {
            match digest {
                Ok(digest) => check.fingerprint += digest,
                Err(error) => {
                    let message = format!("{error} (only masked pooling reads `segms`)");
                    let record = self.first_record_of(image);
                    check.problems.push(self.problem(record, "metadata_fn", message));
                }
            }
        }
        let is_invalid = |&question: &usize| digests[self.image_of(question)].is_err();
        check.invalid_questions = (0..self.records().len()).filter(is_invalid).collect();
        check
    }
}
