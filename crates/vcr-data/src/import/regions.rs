//! From a source's boxes and features to the rows of a region store.

use std::path::Path;

use super::formats::{Matrix, Place};
use super::{Import, Imported, Progress};
use crate::batch::Examples;
use crate::files::Fingerprint;
use crate::store::{Layout, Origin, f16};
use crate::{Metadata, Record, Result};

/// x1, y1, x2, y2 as shares of the image's size.
pub(super) type Corners = [f32; 4];
pub(super) const WHOLE_IMAGE: Corners = [0.0, 0.0, 1.0, 1.0];
/// How far a stored corner may lie from the annotated one. Extractors round and clip boxes.
const CORNER_TOLERANCE: f32 = 0.05;
/// The detections that the usual extractors keep at most.
const MOST_DETECTIONS: usize = 100;

/// What the dataset says about an image.
pub(super) struct Annotation<'a> {
    /// Its index among the split's distinct images.
    pub image: usize,
    pub record: &'a Record,
    pub size: [f32; 2],
    pub boxes: Vec<Corners>,
}

impl Annotation<'_> {
    pub fn shares(&self, [x1, y1, x2, y2]: [f32; 4]) -> Corners {
        let [width, height] = self.size;
        [x1 / width, y1 / height, x2 / width, y2 / height]
    }
}

/// What one key of a source holds: a row of features for each box.
pub(super) struct Regions {
    place: Place,
    boxes: Vec<Corners>,
    features: Matrix,
}

impl Regions {
    pub fn new(place: Place, boxes: Vec<Corners>, features: Matrix) -> Result<Self> {
        if boxes.len() != features.rows() {
            let (boxes, rows) = (boxes.len(), features.rows());
            return Err(place.damaged(format!("{rows} rows of features for {boxes} boxes")));
        }
        if !boxes.as_flattened().iter().all(|&corner| f16::from_f32(corner).is_finite()) {
            return Err(place.damaged("a box has a corner that is NaN or far outside the image"));
        }
        Ok(Self { place, boxes, features })
    }

    /// Keeps the first `count`.
    pub fn truncated(mut self, count: usize) -> Self {
        self.boxes.truncate(count);
        self.features.truncate(count);
        self
    }

    /// Checks that these are the annotated objects, and puts a whole image first if there is none.
    fn with_whole_image(mut self, annotation: &Annotation) -> Result<(Self, Origin)> {
        let (rows, objects) = (self.boxes.len(), annotation.boxes.len());
        let image = &annotation.record.img_fn;
        let origin = if rows == objects {
            self.boxes.insert(0, WHOLE_IMAGE);
            self.features.prepend_zeros();
            Origin::Absent
        } else if rows == objects + 1 && are_close(self.boxes[0], WHOLE_IMAGE) {
            Origin::Given
        } else {
            let fault = format!("has {rows} boxes, but {image} has {objects} annotated objects");
            return Err(self.place.of_other_data(fault));
        };
        self.sort_like(&annotation.boxes);
        let mut pairs = self.boxes[1..].iter().zip(&annotation.boxes).enumerate();
        match pairs.find(|(_, (stored, annotated))| !are_close(**stored, **annotated)) {
            None => Ok((self, origin)),
            Some((object, (stored, annotated))) => Err(self.place.of_other_data(format!(
                "puts object {object} at {stored:.2?}, but in {image} it is at {annotated:.2?}"
            ))),
        }
    }

    /// Puts the boxes after the whole image into the order of `annotated`, by their overlap. Boxes
    /// that fit in their own order keep it.
    fn sort_like(&mut self, annotated: &[Corners]) {
        if self.boxes[1..].iter().zip(annotated).all(|(stored, own)| are_close(*stored, *own)) {
            return;
        }
        let mut pairs: Vec<_> = (1..self.boxes.len())
            .flat_map(|row| (0..annotated.len()).map(move |object| (row, object)))
            .collect();
        let fit = |&(row, object): &(usize, usize)| overlap(self.boxes[row], annotated[object]);
        pairs.sort_by(|a, b| fit(b).total_cmp(&fit(a)));
        // Row 0, the whole image, also stands for an object that has no row yet.
        let (mut rows, mut is_taken) = (vec![0; self.boxes.len()], vec![false; self.boxes.len()]);
        for (row, object) in pairs {
            if !is_taken[row] && rows[1 + object] == 0 {
                (rows[1 + object], is_taken[row]) = (row, true);
            }
        }
        let values = rows.iter().flat_map(|&row| self.features.row(row)).copied().collect();
        self.features = Matrix::new(self.features.columns(), values);
        self.boxes = rows.iter().map(|&row| self.boxes[row]).collect();
    }

    /// The detections' mean for the whole image, and for each object the one that overlaps it most.
    fn derive_annotated(&self, annotation: &Annotation) -> Result<Self> {
        if self.boxes.is_empty() {
            let fault = "has no detections to stand in for the annotated objects; extract them again with a lower threshold";
            return Err(self.place.refuse(fault));
        }
        let mut values = self.features.mean_row();
        for &object in &annotation.boxes {
            let fit = |row: &usize| overlap(self.boxes[*row], object);
            // Backwards, so that the first of equals wins.
            let best = (0..self.boxes.len()).rev().max_by(|a, b| fit(a).total_cmp(&fit(b)));
            values.extend(self.features.row(best.unwrap_or_default()));
        }
        let boxes = [&[WHOLE_IMAGE], &annotation.boxes[..]].concat();
        let features = Matrix::new(self.features.columns(), values);
        Ok(Self { place: self.place.clone(), boxes, features })
    }

    fn append_to(&self, entry: &mut Vec<f16>, width: usize) -> Result<()> {
        let features = self.features.to_f16(width, &self.place)?;
        for (corners, row) in self.boxes.iter().zip(features.chunks(width)) {
            entry.extend(corners.map(f16::from_f32));
            entry.extend(row);
        }
        Ok(())
    }
}

/// All that a source holds for an image.
pub(super) struct ImageRegions {
    layout: Layout,
    /// The whole image, then the objects.
    annotated: Regions,
    detections: Option<Regions>,
}

impl ImageRegions {
    pub fn given(annotated: Regions, detections: Option<Regions>, of: &Annotation) -> Result<Self> {
        let (annotated, whole_image) = annotated.with_whole_image(of)?;
        let layout =
            Layout { whole_image, annotated: Origin::Given, detections: detections.is_some() };
        Ok(Self { layout, annotated, detections })
    }

    pub fn derived(detections: Regions, of: &Annotation) -> Result<Self> {
        let layout =
            Layout { whole_image: Origin::Derived, annotated: Origin::Derived, detections: true };
        Ok(Self {
            layout,
            annotated: detections.derive_annotated(of)?,
            detections: Some(detections),
        })
    }

    fn entry(&self, layout: Layout, width: usize) -> Result<Vec<f16>> {
        if self.layout != layout {
            let fault = "differs from the first image in whether it has a box for the whole image";
            return Err(self.annotated.place.of_other_data(fault));
        }
        let mut entry = Vec::new();
        for regions in [&self.annotated].into_iter().chain(&self.detections) {
            regions.append_to(&mut entry, width)?;
        }
        entry.shrink_to_fit();
        Ok(entry)
    }
}

impl Import<'_> {
    /// Writes the region store. The first image decides its width and layout.
    pub(super) fn regions(
        &self,
        source: &Fingerprint,
        progress: &mut dyn FnMut(Progress),
        mut read: impl FnMut(&Annotation) -> Result<ImageRegions>,
    ) -> Result<Imported> {
        let first = read(&self.annotation(0)?)?;
        let (layout, width) = (first.layout, first.annotated.features.columns());
        if width == 0 {
            return Err(first.annotated.place.damaged("it has no features"));
        }
        let detections = first.detections.map_or(0, |found| found.boxes.len().max(MOST_DETECTIONS));
        let shape = [self.split.image_count(), Examples::region_store_width(width)];
        let store = (self.target("regions", shape, source, Some(layout)))
            .with_typical_rows(first.annotated.boxes.len() + detections)
            .write(progress, |image| read(&self.annotation(image)?)?.entry(layout, width))?;
        let note = match layout.whole_image {
            Origin::Given => None,
            Origin::Absent => Some("the source has no features for the whole image"),
            Origin::Derived => Some(
                "each annotated object has the features of the detection that overlaps it most, and the whole image the detections' mean",
            ),
        };
        let notes = note.into_iter().map(String::from).collect();
        Ok(Imported { name: self.name().into(), stores: vec![store], layout: Some(layout), notes })
    }

    fn annotation(&self, image: usize) -> Result<Annotation<'_>> {
        let record = self.split.first_record_of(image);
        let metadata = Metadata::read(&self.split.image_file(&record.metadata_fn))?;
        let size = [metadata.width as f32, metadata.height as f32];
        let empty = Annotation { image, record, size, boxes: Vec::new() };
        let boxes = metadata.boxes.iter().map(|&pixels| empty.shares(pixels)).collect();
        Ok(Annotation { boxes, ..empty })
    }
}

/// An image's file name without its folder and extension.
pub(super) fn image_stem(record: &Record) -> &str {
    Path::new(&record.img_fn).file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
}

fn are_close(a: Corners, b: Corners) -> bool {
    a.iter().zip(b).all(|(a, b)| (a.clamp(0.0, 1.0) - b).abs() <= CORNER_TOLERANCE)
}

/// Intersection over union. Boxes that do not meet score below 0, and the nearer the higher.
fn overlap(a: Corners, b: Corners) -> f32 {
    let area = |[x1, y1, x2, y2]: Corners| (x2 - x1).max(0.0) * (y2 - y1).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 {
        shared / (area(a) + area(b) - shared)
    } else {
        -a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>()
    }
}
