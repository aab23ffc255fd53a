//! Finding the objects of a photograph, or of every image in a plain dataset.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use burn::prelude::Backend;
use image::RgbImage;
use rayon::prelude::*;
use vcr_data::{AnnotatedImage, Detections, Object, Split};
use vcr_models::encoders::{Detection, Detector};

use super::sources::find_detector;
use crate::backend::faults::checked;
use crate::process::Progress;

const IMAGES_PER_PASS: usize = 8;
/// The file is written whole each time, so not after every pass.
const PASSES_PER_SAVE: usize = 32;

/// A DETR, and how sure it must be of an object.
pub struct ObjectDetector<B: Backend> {
    detector: Detector<B>,
    threshold: f32,
    device: B::Device,
}

pub(crate) const MODEL: &str = "facebook/detr-resnet-50";
/// VCR's own boxes were kept from this score up.
pub(crate) const THRESHOLD: f32 = 0.7;

impl<B: Backend> ObjectDetector<B> {
    /// Loads a DETR, by its Hugging Face name or its folder.
    pub fn load(model: &str, threshold: f32, device: &B::Device) -> Result<Self> {
        ensure!((0.0..1.0).contains(&threshold), "the threshold must be at least 0 and below 1");
        let folder = find_detector(model)?;
        let detector = checked::<B, _>(device, || Ok(Detector::load(&folder, device)?))?;
        Ok(Self { detector, threshold, device: device.clone() })
    }

    /// The objects of each image, the surest first.
    pub fn detect(&self, images: &[RgbImage]) -> Result<Vec<Vec<Detection>>> {
        checked::<B, _>(&self.device, || Ok(self.detector.detect(images, self.threshold)))
    }

    /// Adds each image of a plain dataset that it lacks to the folder's `objects.jsonl`, and counts
    /// those. An interrupted call can be repeated.
    pub fn detect_dataset(&self, data: &Path) -> Result<usize> {
        let mut found = Detections::read(data)?;
        let (mut missing, mut seen) = (Vec::new(), HashSet::new());
        for name in Split::names_in(data)? {
            let split = Split::read(data, name)?;
            ensure!(
                split.is_plain(),
                "{} is in VCR's format, whose tags point at the boxes that it has",
                split.path().display()
            );
            let images = split.records().iter().map(|record| record.img_fn.clone());
            missing.extend(
                images.filter(|image| found.of(image).is_none() && seen.insert(image.clone())),
            );
        }
        let progress = Progress::new("detecting objects".to_string(), missing.len(), "images");
        for part in missing.chunks(IMAGES_PER_PASS * PASSES_PER_SAVE) {
            let outcome = part.chunks(IMAGES_PER_PASS).try_for_each(|pass| {
                let read =
                    |image| anyhow::Ok(AnnotatedImage::read(&data.join(image), None)?.0.pixels);
                let images = pass.par_iter().map(read).collect::<Result<Vec<_>>>()?;
                for (image, objects) in pass.iter().zip(self.detect(&images)?) {
                    found.insert(
                        image,
                        objects
                            .into_iter()
                            .map(|found| Object::new(found.name, found.corners))
                            .collect(),
                    );
                }
                progress.advance(pass.len());
                anyhow::Ok(())
            });
            found.write(data)?;
            outcome?;
        }
        progress.finish();
        Ok(missing.len())
    }
}
