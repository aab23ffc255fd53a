//! Checking a split's images once, not before every run.

use std::path::Path;

use anyhow::{Result, ensure};
use vcr_data::files::Fingerprint;
use vcr_data::{DefaultBoxes, Error, Split};
use vcr_models::Needs;

use super::cache::cached;
use super::check::check_images;
use super::pictures::Pictures;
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
        if !skip_invalid {
            Self::None
        } else if reads_outlines(settings, needs) {
            Self::InvalidOutlines
        } else {
            Self::Invalid
        }
    }
}

pub fn reads_outlines(settings: &Settings, needs: &Needs) -> bool {
    let own = needs.region_encoder.as_ref().map(|(_, encoder)| encoder.needs_outlines());
    own.unwrap_or(settings.objects.reads_outlines())
}

/// A split whose images all decode and match their records.
pub struct CheckedSplit {
    pub split: Split,
    /// A digest of the images and boxes.
    pub images: String,
    pub(super) pictures: Pictures,
}

impl CheckedSplit {
    pub fn read(
        data: &Path,
        name: &str,
        features: &Path,
        skip: Skip,
        boxes: &DefaultBoxes,
    ) -> Result<Self> {
        if skip == Skip::None {
            return Self::new(Split::read_with(data, name, boxes)?, features);
        }
        let (split, _) = Split::read_leniently_with(data, name, boxes)?;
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
    pub fn read_labelled(
        data: &Path,
        name: &str,
        features: &Path,
        skip: Skip,
        boxes: &DefaultBoxes,
    ) -> Result<Self> {
        if skip != Skip::None {
            let checked = Self::read(data, name, features, skip, boxes)?;
            checked.split.labels()?;
            return Ok(checked);
        }
        // Before the images, which take long.
        let split = Split::read_with(data, name, boxes)?;
        split.labels()?;
        Self::new(split, features)
    }

    fn new(split: Split, features: &Path) -> Result<Self> {
        split.warnings().iter().for_each(|warning| warning!("{warning}"));
        let images = cached(features, &split, "pictures", || {
            let (check, warning) = check_images(&split);
            if !check.problems.is_empty() {
                return Err(Error::Invalid(check.problems).into());
            }
            warning.iter().for_each(|warning| warning!("{warning}"));
            Ok(check.fingerprint)
        })?;
        Ok(Self { split, images, pictures: Pictures::Own })
    }

    /// If it has explanations and no rationales, and `is_wanted`, it gets rationales made of those.
    pub fn with_made_rationales(self, is_wanted: bool) -> Self {
        Self {
            split: if is_wanted { self.split.with_made_rationales() } else { self.split },
            ..self
        }
    }

    /// A digest of what else a model sees, beside the [`fingerprint`](Self::fingerprint).
    pub fn details(&self, features: &Path, with_outlines: bool) -> Result<String> {
        let outlines =
            if with_outlines { self.images_with_outlines(features)? } else { String::new() };
        Ok(Fingerprint::default().add(self.split.details_fingerprint()).add(outlines).hex())
    }

    /// A digest of the split's words, labels, images and boxes.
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
        if let Pictures::Given(_) = self.pictures {
            return Ok(self.images.clone());
        }
        cached(features, &self.split, &format!("outlines-{}", self.images), || {
            let check = self.split.check_outlines();
            if !check.problems.is_empty() {
                return Err(Error::Invalid(check.problems).into());
            }
            Ok(Fingerprint::default().add(&self.images).add(check.fingerprint).hex())
        })
    }
}
