//! The images of a split: reading them, checking them and noticing when they change.

mod decode;

use std::path::Path;
use std::time::UNIX_EPOCH;

pub(crate) use decode::MAX_FILE_MIB as MAX_IMAGE_MIB;
use decode::decode;
use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use rayon::prelude::*;

use crate::dataset::detections::image_digest;
use crate::dataset::record::Boxes;
use crate::files::Fingerprint;
use crate::{Error, Metadata, Object, Outline, Problem, Record, Result, Split, grid_cells};

/// An image with the object list that both tasks see.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AnnotatedImage {
    /// The picture.
    pub pixels: RgbImage,
    /// `[x1, y1, x2, y2]` in pixels: the whole image first, then every annotated object.
    pub regions: Vec<[f32; 4]>,
    /// Each annotated object's outline; empty unless an encoder needs them.
    pub outlines: Vec<Outline>,
}

impl AnnotatedImage {
    /// Puts the whole image before `boxes`.
    pub fn new(pixels: RgbImage, boxes: &[[f32; 4]]) -> Self {
        let whole = [0.0, 0.0, pixels.width() as f32, pixels.height() as f32];
        Self { regions: [&[whole], boxes].concat(), pixels, outlines: Vec::new() }
    }

    /// Reads a photo and any VCR metadata file. Also returns the class name of each box.
    ///
    /// The photo is turned upright as a viewer shows it, unless the metadata has the size of its
    /// stored pixels and not the upright size.
    pub fn read(image: &Path, metadata: Option<&Path>) -> Result<(Self, Vec<String>)> {
        let (stored, orientation) = decode(image, &mut Fingerprint::default())?;
        let upright = turned(stored.clone(), orientation);
        let Some(path) = metadata else { return Ok((Self::new(upright, &[]), Vec::new())) };
        let metadata = Metadata::read(path)?;
        let is_upright = upright.dimensions() == (metadata.width, metadata.height);
        let pixels = if is_upright { upright } else { stored };
        if let Some(fault) = size_fault(&image.display().to_string(), &pixels, &metadata) {
            return Err(Problem::new(path, fault).into());
        }
        let Metadata { boxes, names, .. } = metadata;
        if names.len() != boxes.len() {
            let message = format!(
                "has {} entries for {} boxes; give each box its class, such as \"person\"",
                names.len(),
                boxes.len()
            );
            return Err(Problem::new(path, message).in_field("names").into());
        }
        Ok((Self::new(pixels, &boxes), names))
    }

    /// Adds the boxes of `objects`, clipped to the image. The error says which is wrong.
    pub fn add_boxes(&mut self, objects: &[Object]) -> Result<(), String> {
        let boxes: Vec<_> = objects.iter().map(|object| object.corners).collect();
        let checked = Metadata::of_boxes(self.pixels.dimensions(), &boxes, Path::new(""));
        self.regions.extend(checked.map_err(|problem| problem.message)?.boxes);
        Ok(())
    }
}

/// What decoding every image of a split has found.
#[derive(Clone, Debug, Default)]
pub struct ImageCheck {
    /// Everything that is wrong, each under the line of a record that it affects.
    pub problems: Vec<Problem>,
    /// Every question that a problem affects, in order; see [`Split::without`].
    pub invalid_questions: Vec<usize>,
    /// How many boxes overhang their image and are clipped.
    pub clipped_boxes: usize,
    /// A digest of the images' bytes and boxes.
    pub fingerprint: String,
}

struct Loaded {
    pixels: RgbImage,
    metadata: Metadata,
    digest: u64,
}

impl Split {
    /// Decodes one of the distinct images.
    pub fn load_image(&self, image: usize) -> Result<AnnotatedImage> {
        let loaded = self.load(self.first_record_of(image)).map_err(Error::Invalid)?;
        Ok(AnnotatedImage::new(loaded.pixels, &loaded.metadata.boxes))
    }

    /// The [regions](AnnotatedImage::regions) of one of the distinct images.
    pub fn regions_of(&self, image: usize) -> Result<Vec<[f32; 4]>> {
        if self.is_plain() {
            return Ok(self.load_image(image)?.regions);
        }
        let file = self.image_file(&self.first_record_of(image).metadata_fn);
        let Metadata { width, height, boxes, .. } = Metadata::read(&file)?;
        Ok([vec![[0.0, 0.0, width as f32, height as f32]], boxes].concat())
    }

    /// Decodes every image and compares its boxes with the records. Calls `done` after each.
    pub fn check_images(&self, done: impl Fn() + Sync) -> ImageCheck {
        let outcomes: Vec<_> = (0..self.image_count())
            .into_par_iter()
            .map(|image| self.load(self.first_record_of(image)))
            .map(|loaded| {
                loaded
                    .map(|image| (image.metadata.boxes.len(), image.metadata.clipped, image.digest))
            })
            .inspect(|_| done())
            .collect();

        let mut check = ImageCheck::default();
        let mut digest = Fingerprint::default();
        for outcome in &outcomes {
            match outcome {
                Ok((_, clipped, image_digest)) => {
                    check.clipped_boxes += clipped;
                    digest.add_number(*image_digest);
                }
                Err(problems) => check.problems.extend_from_slice(problems),
            }
        }
        for (question, record) in self.records().iter().enumerate() {
            match outcomes[self.image_of(question)] {
                Ok((boxes, ..)) if boxes == record.objects.len() => continue,
                Ok((boxes, ..)) => {
                    let message = format!(
                        "has {} entries, but `boxes` in {} has {boxes}; give one box per object",
                        record.objects.len(),
                        self.image_file(&record.metadata_fn).display()
                    );
                    check.problems.push(self.problem(record, "objects", message));
                }
                Err(_) => {}
            }
            check.invalid_questions.push(question);
        }
        check.problems.sort_by_key(|problem| problem.line);
        check.problems = self.in_source(check.problems);
        ImageCheck { fingerprint: digest.hex(), ..check }
    }

    /// A digest of what [`check_images`](Self::check_images) reads, from names, sizes and
    /// modification times alone. While it stays the same, the check need not be repeated.
    pub fn image_stamp(&self) -> String {
        let stamps: Vec<_> = (0..self.image_count())
            .into_par_iter()
            .map(|image| {
                let record = self.first_record_of(image);
                let mut stamp = Fingerprint::default();
                if let Boxes::Listed(boxes) = &record.boxes {
                    stamp.add(bytemuck::cast_slice(boxes.as_flattened()));
                }
                if let Some(detected) = &record.detected {
                    stamp.add(&detected.image_digest);
                }
                for name in [&record.img_fn, &record.metadata_fn]
                    .into_iter()
                    .filter(|name| !name.is_empty())
                {
                    let path = self.image_file(name);
                    stamp.add(path.as_os_str().as_encoded_bytes());
                    if let Ok(file) = path.metadata() {
                        let age = file
                            .modified()
                            .ok()
                            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                        stamp
                            .add_number(file.len())
                            .add(age.unwrap_or_default().as_nanos().to_le_bytes());
                    }
                }
                stamp.number()
            })
            .collect();
        let mut digest = Fingerprint::default();
        for (question, record) in self.records().iter().enumerate() {
            digest
                .add_number(stamps[self.image_of(question)])
                .add_number(record.objects.len() as u64);
        }
        digest.hex()
    }

    pub(super) fn problem(
        &self,
        record: &Record,
        field: &str,
        message: impl std::fmt::Display,
    ) -> Problem {
        Problem::new(self.path(), message).on_line(record.line).in_field(field)
    }

    fn load(&self, record: &Record) -> Result<Loaded, Vec<Problem>> {
        let mut digest = Fingerprint::default();
        let decoded = decode(&self.image_file(&record.img_fn), &mut digest).map_err(|error| {
            self.problem(
                record,
                record.key("img_fn"),
                format!("{error}; replace it, or unpack the images again"),
            )
        });
        let (pixels, metadata) = if record.is_plain() {
            decoded
                .and_then(|(stored, orientation)| {
                    self.with_own_boxes(record, turned(stored, orientation))
                })
                .map_err(|problem| vec![problem])?
        } else {
            // VCR's boxes are on the stored pixels.
            self.with_metadata(record, decoded.map(|(stored, _)| stored))?
        };
        for corner in metadata.boxes.as_flattened() {
            digest.add_number(corner.to_bits().into());
        }
        Ok(Loaded { pixels, metadata, digest: digest.number() })
    }

    fn with_metadata(
        &self,
        record: &Record,
        pixels: Result<RgbImage, Problem>,
    ) -> Result<(RgbImage, Metadata), Vec<Problem>> {
        let metadata = Metadata::read(&self.image_file(&record.metadata_fn))
            .map_err(|error| self.problem(record, "metadata_fn", error));
        match (pixels, metadata) {
            (Ok(pixels), Ok(metadata)) => match size_fault(&record.img_fn, &pixels, &metadata) {
                Some(message) => Err(vec![self.problem(record, "img_fn", message)]),
                None => Ok((pixels, metadata)),
            },
            (pixels, metadata) => Err(pixels.err().into_iter().chain(metadata.err()).collect()),
        }
    }

    fn with_own_boxes(
        &self,
        record: &Record,
        pixels: RgbImage,
    ) -> Result<(RgbImage, Metadata), Problem> {
        let size = pixels.dimensions();
        if let Some(detected) = &record.detected
            && image_digest(&self.image_file(&record.img_fn))
                .is_ok_and(|now| now != detected.image_digest)
        {
            let message = "has changed since its objects were detected; run `detect --data` again";
            return Err(self.problem(record, "image", format!("{:?} {message}", record.img_fn)));
        }
        let grid = grid_cells(size);
        let boxes = if let Boxes::Listed(boxes) = &record.boxes { &boxes[..] } else { &grid };
        let metadata = Metadata::of_boxes(size, boxes, self.path()).map_err(|problem| {
            let field = problem.field.as_deref().unwrap_or_default().replace("boxes", "objects");
            problem.on_line(record.line).in_field(field)
        })?;
        Ok((pixels, metadata))
    }
}

fn turned(stored: RgbImage, orientation: Orientation) -> RgbImage {
    let mut upright = DynamicImage::from(stored);
    upright.apply_orientation(orientation);
    upright.into_rgb8()
}

fn size_fault(name: &str, pixels: &RgbImage, metadata: &Metadata) -> Option<String> {
    let (found, stated) = (pixels.dimensions(), (metadata.width, metadata.height));
    (found != stated).then(|| {
        format!(
            "{name} is {} × {} but its metadata says {} × {}, so the boxes would miss their objects; use the original image",
            found.0, found.1, stated.0, stated.1
        )
    })
}
