//! UNITER's image and text databases.

mod images;
mod text;

use std::path::PathBuf;

use images::ImageDb;

use super::regions::{ImageRegions, image_stem};
use super::{Import, Imported, Progress};
use crate::batch::{TextEncoding, Units};
use crate::files::Fingerprint;
use crate::{Result, Vocabulary};

/// The folders of UNITER's databases for one split.
#[derive(Debug)]
pub struct Uniter {
    annotated: PathBuf,
    detections: Option<PathBuf>,
    text: Option<(PathBuf, TextEncoding)>,
}

impl Uniter {
    /// The `img_db` of the annotated objects, such as `img_db/vcr_gt_val`.
    pub fn new(annotated: impl Into<PathBuf>) -> Self {
        Self { annotated: annotated.into(), detections: None, text: None }
    }

    /// Adds the `img_db` of the detections, such as `img_db/vcr_val`.
    pub fn with_detections(self, detections: impl Into<PathBuf>) -> Self {
        Self { detections: Some(detections.into()), ..self }
    }

    /// Adds the `txt_db`, which names the images' keys. Its token ids are compared with those
    /// that `vocabulary` gives.
    pub fn with_text(self, text: impl Into<PathBuf>, vocabulary: Vocabulary) -> Self {
        let uncut = TextEncoding::new(vocabulary, Units::Pieces, usize::MAX);
        Self { text: Some((text.into(), uncut)), ..self }
    }
}

/// An image's key among the annotated objects, and among the detections.
type ImageKeys = [String; 2];

impl Import<'_> {
    /// Writes a store of regions, named `uniter` by default.
    pub fn uniter(&self, source: &Uniter, mut progress: impl FnMut(Progress)) -> Result<Imported> {
        self.refuse_plain()?;
        let annotated = ImageDb::annotated(&source.annotated)?;
        let detections = source.detections.as_deref().map(ImageDb::detections).transpose()?;
        let (keys, comparison) = match &source.text {
            None => (self.usual_keys(), None),
            Some((folder, encoding)) => {
                let (keys, note) = text::compare(folder, self.split, encoding, &mut progress)?;
                (keys, Some(note))
            }
        };
        let mut digest = Fingerprint::default();
        for (role, database) in [&annotated].into_iter().chain(&detections).enumerate() {
            database.check_and_add(keys.iter().map(|keys| keys[role].as_str()), &mut digest)?;
        }
        let mut imported = self.or_named("uniter").regions(&digest, &mut progress, |image| {
            let [annotated_key, detections_key] = &keys[image.image];
            let objects = annotated.read(annotated_key)?;
            let detected = detections.as_ref().map(|db| db.read(detections_key)).transpose()?;
            ImageRegions::given(objects, detected, image)
        })?;
        imported.notes.extend(comparison);
        Ok(imported)
    }

    fn usual_keys(&self) -> Vec<ImageKeys> {
        let keys = |image| {
            let (split, stem) = (self.split.name(), image_stem(self.split.first_record_of(image)));
            [format!("vcr_gt_{split}_{stem}.npz"), format!("vcr_{split}_{stem}.npz")]
        };
        (0..self.split.image_count()).map(keys).collect()
    }
}
