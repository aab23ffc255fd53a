//! Checking a split's images once, not before every run.

use std::path::Path;

use anyhow::{Result, ensure};
use image::imageops::{FilterType, resize};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vcr_data::files::{Fingerprint, write_atomically};
use vcr_data::{AnnotatedImage, Error, Split};
use vcr_models::Needs;

use super::check::check_images;
use crate::Settings;

/// Which invalid questions are left out. Any others are an error.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    None,
    /// Those with a wrong record, image or box.
    Invalid,
    /// Also those with a wrong outline.
    InvalidOutlines,
}

impl Skip {
    pub fn new(skip_invalid: bool, settings: &Settings, needs: &Needs) -> Self {
        let own = needs.region_encoder.as_ref().map(|(_, encoder)| encoder.needs_outlines());
        if !skip_invalid {
            Self::None
        } else if own.unwrap_or(settings.objects.reads_outlines()) {
            Self::InvalidOutlines
        } else {
            Self::Invalid
        }
    }
}

/// What a model is shown in place of each image. The boxes and the text stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Images {
    /// The picture of another question, from the other half of the split
    Swapped,
    /// Plain grey
    Blank,
}

/// A split whose images all decode and match their records.
pub struct CheckedSplit {
    pub split: Split,
    /// A digest of the images and boxes.
    pub images: String,
    replaced: Option<Images>,
}

impl CheckedSplit {
    pub fn read(data: &Path, name: &str, features: &Path, skip: Skip) -> Result<Self> {
        if skip == Skip::None {
            return Self::new(Split::read(data, name)?, features);
        }
        let (split, _) = Split::read_leniently(data, name)?;
        let mut invalid: Vec<usize> =
            cached(features, &split, "invalid", || Ok(check_images(&split).0.invalid_questions))?;
        if skip == Skip::InvalidOutlines {
            let find = || Ok(split.check_outlines().invalid_questions);
            invalid.extend(cached::<Vec<usize>>(features, &split, "invalid-outlines", find)?);
        }
        let split = split.without(&invalid);
        let (path, kept, left_out) = (split.path(), split.records().len(), split.left_out());
        ensure!(kept > 0, "{} has no valid question; `check` lists the problems", path.display());
        if left_out > 0 {
            warning!(
                "{}: left out {left_out} invalid questions of {}; `check` lists the problems",
                path.display(),
                kept + left_out
            );
        }
        Self::new(split, features)
    }

    /// The same, for a split that must have labels.
    pub fn read_labelled(data: &Path, name: &str, features: &Path, skip: Skip) -> Result<Self> {
        if skip != Skip::None {
            let checked = Self::read(data, name, features, skip)?;
            checked.split.labels()?;
            return Ok(checked);
        }
        // Before the images, which take long.
        let split = Split::read(data, name)?;
        split.labels()?;
        Self::new(split, features)
    }

    fn new(split: Split, features: &Path) -> Result<Self> {
        split.warnings().iter().for_each(|warning| warning!("{warning}"));
        let images = cached(features, &split, "images", || {
            let (check, warning) = check_images(&split);
            if !check.problems.is_empty() {
                return Err(Error::Invalid(check.problems).into());
            }
            warning.iter().for_each(|warning| warning!("{warning}"));
            Ok(check.fingerprint)
        })?;
        Ok(Self { split, images, replaced: None })
    }

    /// The same questions about other pictures, whose features get stores of their own.
    pub fn with_images(self, images: Images) -> Result<Self> {
        let mut files = self.split.records().iter().map(|record| &record.img_fn);
        ensure!(
            images == Images::Blank || files.any(|file| *file != self.split.records()[0].img_fn),
            "{} has one image, and none to swap it with; use --images blank",
            self.split.path().display()
        );
        let digest = Fingerprint::default().add(&self.images).add(format!("{images:?}")).hex();
        Ok(Self { images: digest, replaced: Some(images), ..self })
    }

    pub fn load_image(&self, index: usize) -> Result<AnnotatedImage> {
        let (mut image, count) = (self.split.load_image(index)?, self.split.image_count());
        let (width, height) = image.pixels.dimensions();
        match self.replaced {
            None => {}
            Some(Images::Blank) => image.pixels.fill(128),
            Some(Images::Swapped) => {
                let file = |index| &self.split.first_record_of(index).img_fn;
                let mut others = (0..count).map(|step| (index + count / 2 + step) % count);
                let other =
                    others.find(|&other| file(other) != file(index)).expect("there are two images");
                image.pixels = resize(
                    &self.split.load_image(other)?.pixels,
                    width,
                    height,
                    FilterType::Triangle,
                );
            }
        }
        Ok(image)
    }

    /// A digest of everything that a model sees of the split.
    pub fn fingerprint(&self) -> String {
        let mut digest = Fingerprint::default();
        digest.add(&self.images).add(self.split.text_fingerprint());
        for question in 0..self.split.records().len() {
            digest.add_number(self.split.image_of(question) as u64);
        }
        digest.hex()
    }

    /// A digest of the images, boxes and outlines, which few encoders read.
    pub fn images_with_outlines(&self, features: &Path) -> Result<String> {
        let topic =
            self.replaced.map_or("outlines".into(), |images| format!("outlines-{images:?}"));
        cached(features, &self.split, &topic, || {
            let check = self.split.check_outlines();
            if !check.problems.is_empty() {
                return Err(Error::Invalid(check.problems).into());
            }
            Ok(Fingerprint::default().add(&self.images).add(check.fingerprint).hex())
        })
    }
}

/// What `find` says of a split's images. It is cached under `features`, by the files' sizes and
/// modification times, and an entry that does not match its checksum is made anew.
fn cached<T: Serialize + DeserializeOwned>(
    features: &Path,
    split: &Split,
    topic: &str,
    find: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let path = features.join("checked").join(format!("{}.{topic}", split.image_stamp()));
    let checksum = |json: &str| Fingerprint::default().add(json).hex();
    let text = std::fs::read_to_string(&path).unwrap_or_default();
    let json = text.split_once(' ').filter(|(sum, json)| *sum == checksum(json));
    if let Some(found) = json.and_then(|(_, json)| serde_json::from_str(json).ok()) {
        return Ok(found);
    }
    let found = find()?;
    let json = serde_json::to_string(&found)?;
    if let Err(error) = write_atomically(&path, |file| write!(file, "{} {json}", checksum(&json))) {
        // Finished stores in a read-only folder are still usable.
        warning!("the images will be checked again next time ({error})");
    }
    Ok(found)
}
