//! TAB-VCR's attribute features, and the detections that its new tags point at.

use std::path::{Path, PathBuf};

use super::formats::{Hdf5, add_ends};
use super::new_tags::{self, NewTags};
use super::regions::{Annotation, ImageRegions, Regions, WHOLE_IMAGE};
use super::{Import, Imported, Progress};
use crate::files::Fingerprint;
use crate::{Problem, Result};

/// TAB-VCR's files for one split.
#[derive(Clone, Debug)]
pub struct TabVcr {
    attributes: PathBuf,
    new_tags: Option<(PathBuf, PathBuf)>,
}

impl TabVcr {
    /// `attribute_features_<split>.h5`.
    pub fn new(attributes: impl Into<PathBuf>) -> Self {
        Self { attributes: attributes.into(), new_tags: None }
    }

    /// Adds `new_tag_features_<split>.h5`, and the folder `<split>_pickles_first_sense_match`.
    pub fn with_new_tags(self, features: impl Into<PathBuf>, matches: impl Into<PathBuf>) -> Self {
        Self { new_tags: Some((features.into(), matches.into())), ..self }
    }
}

impl Import<'_> {
    /// Writes a store of regions and, with new tags, one of tags, named `tab-vcr` by default.
    pub fn tab_vcr(&self, source: &TabVcr, mut progress: impl FnMut(Progress)) -> Result<Imported> {
        self.refuse_plain()?;
        let (import, groups) = (self.or_named("tab-vcr"), self.image_numbers()?);
        let mut digest = Fingerprint::default();
        let mut open = |path: &Path| {
            let mut file = Hdf5::open(path)?;
            file.check_is_whole(groups.iter().copied())?;
            add_ends(&mut digest, path).map(|()| file)
        };
        let mut attributes = open(&source.attributes)?;
        let mut detections = source.new_tags.as_ref().map(|(path, _)| open(path)).transpose()?;

        // Whatever can be wrong with the tags is found first, so that both stores appear or neither.
        let mut tags = None;
        if let Some((file, (_, matches))) = detections.as_mut().zip(source.new_tags.as_ref()) {
            let counts = groups.iter().map(|&group| file.rows(group, "features"));
            let (counts, mut digest) = (counts.collect::<Result<Vec<_>>>()?, digest.clone());
            let found = NewTags::read(matches, self.split, &counts, &mut digest)?;
            let shape = [self.split.records().len(), new_tags::WIDTH];
            let target = import.target("tags", shape, &digest, None);
            target.check_is_free()?;
            tags = Some((found, target));
        }

        let mut imported = import.regions(&digest, &mut progress, |image| {
            let group = groups[image.image];
            let objects = annotated(&mut attributes, group, image)?;
            let detected = detections.as_mut().map(|file| detected(file, group, image));
            ImageRegions::given(objects, detected.transpose()?, image)
        })?;
        if let Some((tags, target)) = tags {
            imported.stores.push(target.write(&mut progress, |question| Ok(tags.entry(question)))?);
            imported.notes.push(tags.summary());
        }
        Ok(imported)
    }

    fn image_numbers(&self) -> Result<Vec<u64>> {
        let number = |image| {
            let record = self.split.first_record_of(image);
            let message =
                "must end in the number by which TAB-VCR's files name the image, as in \"val-12\"";
            let problem = || Problem::new(self.split.path(), message).on_line(record.line);
            record.image_number.ok_or_else(|| problem().in_field("img_id").into())
        };
        (0..self.split.image_count()).map(number).collect()
    }
}

/// The original never uses this file's boxes, so they come from the metadata.
fn annotated(file: &mut Hdf5, group: u64, image: &Annotation) -> Result<Regions> {
    let (features, place) = (file.read(group, "features")?, file.place(group, "features"));
    let boxes = [&[WHOLE_IMAGE], &image.boxes[..]].concat();
    if features.rows() != boxes.len() {
        return Err(place.of_other_data(format!(
            "has {} rows, but {} needs one for the whole image and {} for its objects",
            features.rows(),
            image.record.img_fn,
            image.boxes.len()
        )));
    }
    Regions::new(place, boxes, features)
}

fn detected(file: &mut Hdf5, group: u64, image: &Annotation) -> Result<Regions> {
    let place = file.place(group, "boxes");
    let pixels = file.read(group, "boxes")?.corners().map_err(|fault| place.damaged(fault))?;
    // Their geometry is no input to TAB-VCR, so one that overhangs is no reason to refuse.
    let inside = |pixels| image.shares(pixels).map(|share| share.clamp(0.0, 1.0));
    let boxes = pixels.into_iter().map(inside).collect();
    Regions::new(file.place(group, "features"), boxes, file.read(group, "features")?)
}
