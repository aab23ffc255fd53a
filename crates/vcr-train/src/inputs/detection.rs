//! Finding the objects of a photograph, or of every image in a plain dataset.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use image::RgbImage;
use rayon::prelude::*;
use vcr_data::files::Fingerprint;
use vcr_data::{
    AnnotatedImage, BoxOrigin, DefaultBoxes, Detections, DetectorSettings, Object, Split,
};
use vcr_models::encoders::{Detection, Detector};

use super::artifacts::find_detector;
use crate::backend::faults::checked;
use crate::process::Progress;
use crate::process::signals::{self, Deferral};

pub const MODEL: &str = "facebook/detr-resnet-50";
/// VCR's own boxes were kept from this score up.
pub const THRESHOLD: f32 = 0.7;
const IMAGES_PER_PASS: usize = 8;
/// The file is written whole each time, so not after every pass.
const BETWEEN_SAVES: Duration = Duration::from_secs(20);

/// A DETR, which is loaded when it is first needed.
pub struct ObjectDetector<B: Backend> {
    settings: DetectorSettings,
    detector: OnceCell<Detector<B>>,
    device: B::Device,
}

/// Of a DETR by its Hugging Face name or its folder.
pub fn detector_settings(name: &str, threshold: f32) -> Result<DetectorSettings> {
    ensure!((0.0..1.0).contains(&threshold), "the threshold must be at least 0 and below 1");
    let found = find_detector(name)?;
    let model = match found.hub_name().zip(found.revision.as_ref()) {
        Some((name, revision)) => format!("{name}@{revision}"),
        None => std::path::absolute(name)?.display().to_string(),
    };
    Ok(DetectorSettings { model, fingerprint: found.fingerprint, threshold })
}

impl<B: Backend> ObjectDetector<B> {
    /// Without `settings`, it is the default one.
    pub fn new(settings: Option<&DetectorSettings>, device: &B::Device) -> Result<Self> {
        let settings = settings.cloned().map_or_else(|| detector_settings(MODEL, THRESHOLD), Ok)?;
        Ok(Self { settings, detector: OnceCell::new(), device: device.clone() })
    }

    /// The objects of each image, the surest first.
    pub fn detect(&self, images: &[RgbImage]) -> Result<Vec<Vec<Detection>>> {
        checked::<B, _>(&self.device, || Ok(self.loaded()?.detect(images, self.settings.threshold)))
    }

    fn loaded(&self) -> Result<&Detector<B>> {
        if let Some(detector) = self.detector.get() {
            return Ok(detector);
        }
        let DetectorSettings { model, fingerprint, .. } = &self.settings;
        let found = find_detector(model)?;
        ensure!(
            found.fingerprint == *fingerprint,
            "{model} is no longer the detector that found the run's boxes; restore the original"
        );
        let detector = Detector::load(&found.path, &self.device)?;
        Ok(self.detector.get_or_init(|| detector))
    }

    /// Brings a plain dataset's `objects.jsonl` up to date, and counts the images that needed it.
    pub fn detect_dataset(&self, data: &Path) -> Result<usize> {
        let mut images = BTreeSet::new();
        for name in Split::names_in(data)? {
            let split = Split::read_leniently_with(data, name, &DefaultBoxes::Grid)?.0;
            ensure!(
                split.is_plain(),
                "{} is in VCR's format, whose tags point at the boxes that it has",
                split.path().display()
            );
            images.extend(images_without_objects(&split));
        }
        let (found, count) = self.update(&Detections::file(data), data, &Vec::from_iter(images))?;
        if found.own_lines() > 0 {
            note!(
                "{} lines name no detector or have been edited, and stay as they are; delete one to have it detected",
                found.own_lines()
            );
        }
        Ok(count)
    }

    /// Gives `file` a current line for each of the `images`, and counts the new ones. Whatever ends
    /// it, the lines so far are kept.
    fn update(&self, file: &Path, data: &Path, images: &[String]) -> Result<(Detections, usize)> {
        let mut found = Detections::read(file)?;
        let missing = self.missing(&found, data, images);
        if missing.is_empty() {
            return Ok((found, 0));
        }
        let folder = file.parent().unwrap_or(data);
        (std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)))
            .with_context(|| format!("cannot write {}; copy the splits to a folder of your own, with a link to the images", file.display()))?;

        let progress = Progress::new("detecting objects", missing.len(), "images");
        let (_deferral, mut saved) = (Deferral::begin(), Instant::now());
        note!("{} images need their objects detected", missing.len());
        let outcome = missing.chunks(IMAGES_PER_PASS).try_for_each(|pass| {
            let read = |image| anyhow::Ok(AnnotatedImage::read(&data.join(image), None)?.0.pixels);
            let pixels = pass.par_iter().map(read).collect::<Result<Vec<_>>>()?;
            for (image, detections) in pass.iter().zip(self.detect(&pixels)?) {
                found.insert(data, image, objects(detections), &self.settings)?;
            }
            progress.advance(pass.len());
            if saved.elapsed() > BETWEEN_SAVES {
                found.write(file)?;
                saved = Instant::now();
            }
            anyhow::Ok(signals::check()?)
        });
        found.write(file)?;
        outcome?;
        progress.finish();
        Ok((found, missing.len()))
    }

    fn missing(&self, found: &Detections, data: &Path, images: &[String]) -> Vec<String> {
        let settings = &self.settings;
        images
            .par_iter()
            .filter(|image| !found.is_current(data, image, settings))
            .cloned()
            .collect()
    }
}

/// Boxes like those of a run with this `origin`, for the records of these splits that have none.
/// What the dataset lacks is detected, and kept under `features`.
pub fn boxes_like<B: Backend>(
    origin: Option<&BoxOrigin>,
    data: &Path,
    splits: &[&str],
    features: &Path,
    device: &B::Device,
) -> Result<DefaultBoxes> {
    let wanted = match origin {
        None => return Ok(DefaultBoxes::Folder),
        Some(BoxOrigin::Grid) => return Ok(DefaultBoxes::Grid),
        Some(BoxOrigin::Annotated) => None,
        Some(BoxOrigin::Detected(settings)) => Some(settings),
    };
    let mut images = BTreeSet::new();
    for name in splits.iter().filter(|name| Split::is_plain_file(data, name)) {
        images.extend(images_without_objects(
            &Split::read_leniently_with(data, name, &DefaultBoxes::Grid)?.0,
        ));
    }
    if images.is_empty() {
        return Ok(DefaultBoxes::Grid);
    }
    let detect = || {
        let mut known = Detections::read(&Detections::file(data))?;
        let detector = ObjectDetector::<B>::new(wanted.or(known.detector()), device)?;
        let missing = detector.missing(&known, data, &Vec::from_iter(images));
        let DetectorSettings { fingerprint, threshold, .. } = &detector.settings;
        let name = Fingerprint::default()
            .add(std::path::absolute(data)?.as_os_str().as_encoded_bytes())
            .add(format!("{fingerprint} {threshold}"))
            .hex();
        let (found, _) =
            detector.update(&features.join(format!("detected/{name}.jsonl")), data, &missing)?;
        known.take_from(found, &missing);
        anyhow::Ok(DefaultBoxes::Detected(known))
    };
    detect().context(
        "this run needs the objects' boxes, which the dataset lacks, and detecting them failed",
    )
}

fn images_without_objects(split: &Split) -> Vec<String> {
    split
        .records()
        .iter()
        .filter(|record| record.is_on_grid())
        .map(|record| record.img_fn.clone())
        .collect()
}

pub fn objects(found: Vec<Detection>) -> Vec<Object> {
    found.into_iter().map(|found| Object::new(found.name, found.corners)).collect()
}
