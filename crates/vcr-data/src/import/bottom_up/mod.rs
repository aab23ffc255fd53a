//! Bottom-up attention features, as `.npz` files or TSV rows.

mod index;
mod npz;
mod tsv;

use std::path::PathBuf;

use index::Location;

use super::formats::Place;
use super::regions::{Annotation, ImageRegions, Regions};
use super::{Import, Imported, Progress};
use crate::Result;
use crate::files::Fingerprint;

/// Folders of `.npz` files and TSV files, in any mix. At least one kind of box must be given.
#[derive(Clone, Debug, Default)]
pub struct BottomUp {
    annotated: Vec<PathBuf>,
    detections: Vec<PathBuf>,
}

impl BottomUp {
    /// Adds features of the annotated boxes. Without them, detections stand in.
    pub fn with_annotated(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.annotated.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Adds features of a detector's own boxes.
    pub fn with_detections(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.detections.extend(paths.into_iter().map(Into::into));
        self
    }
}

impl Import<'_> {
    /// Writes a store of regions, named `bottom-up` by default.
    pub fn bottom_up(
        &self,
        source: &BottomUp,
        mut progress: impl FnMut(Progress),
    ) -> Result<Imported> {
        self.refuse_plain()?;
        let mut digest = Fingerprint::default();
        let mut locate = |paths: &[PathBuf], prefix| {
            index::locate(paths, prefix, self.split, digest.add(prefix), &mut progress)
        };
        let annotated = locate(&source.annotated, "vcr_gt")?;
        let detections = locate(&source.detections, "vcr")?;
        self.or_named("bottom-up").regions(&digest, &mut progress, |image| {
            let read =
                |all: &[Location]| all.get(image.image).map(|at| read(at, image)).transpose();
            match (read(&annotated)?, read(&detections)?) {
                (Some(annotated), detections) => ImageRegions::given(annotated, detections, image),
                (None, Some(detections)) => ImageRegions::derived(detections, image),
                (None, None) => Err(Place::whole(self.split.path())
                    .refuse("has nothing to import; give annotated boxes, detections or both")),
            }
        })
    }
}

fn read(location: &Location, image: &Annotation) -> Result<Regions> {
    match location {
        Location::File(path) => npz::read(path, image),
        Location::Row(row) => row.read(image),
    }
}

/// Pixel boxes only mean something in an image of the size that they were found in.
fn check_size(size: [f32; 2], image: &Annotation, place: &Place) -> Result<()> {
    if size == image.size {
        Ok(())
    } else {
        Err(place.of_other_data(format!(
            "is for an image of {} × {}, but {} is {} × {}",
            size[0], size[1], image.record.img_fn, image.size[0], image.size[1]
        )))
    }
}
