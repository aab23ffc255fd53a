//! Checking a split's images once, not before every run.

use std::path::Path;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vcr_data::files::{Fingerprint, write_atomically};
use vcr_data::{Error, Split};

use crate::check::check_images;

/// A split whose images all decode and match their records.
pub struct CheckedSplit {
    pub split: Split,
    /// A digest of the images and boxes.
    pub images: String,
}

impl CheckedSplit {
    /// Reads and checks a split. Invalid questions are an error unless they are to be skipped.
    pub fn read(data: &Path, name: &str, features: &Path, skip_invalid: bool) -> Result<Self> {
        if !skip_invalid {
            return Self::new(Split::read(data, name)?, features);
        }
        let (split, _) = Split::read_leniently(data, name)?;
        let invalid: Vec<usize> =
            noted(features, &split, "invalid", || Ok(check_images(&split).0.invalid_questions))?;
        let split = split.without(&invalid);
        let (path, kept, left_out) = (split.path(), split.records().len(), split.left_out());
        ensure!(kept > 0, "{} has no valid question; `check` lists the problems", path.display());
        if left_out > 0 {
            eprintln!(
                "warning: {}: left out {left_out} invalid questions of {}; `check` lists the problems",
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
        skip_invalid: bool,
    ) -> Result<Self> {
        let checked = match skip_invalid {
            true => Self::read(data, name, features, true)?,
            false => {
                let split = Split::read(data, name)?;
                split.labels()?;
                Self::new(split, features)?
            }
        };
        checked.split.labels()?;
        Ok(checked)
    }

    fn new(split: Split, features: &Path) -> Result<Self> {
        split.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        let images = noted(features, &split, "images", || {
            let (check, warning) = check_images(&split);
            if !check.problems.is_empty() {
                return Err(Error::Invalid(check.problems).into());
            }
            warning.iter().for_each(|warning| eprintln!("warning: {warning}"));
            Ok(check.fingerprint)
        })?;
        Ok(Self { split, images })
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
        noted(features, &self.split, "outlines", || {
            let digest = |image| {
                let outlines = serde_json::to_vec(&self.split.load_outlines(image)?)?;
                anyhow::Ok(Fingerprint::default().add(outlines).hex())
            };
            let digests = (0..self.split.image_count()).into_par_iter().map(digest);
            let digests = digests.collect::<Result<String>>()?;
            Ok(Fingerprint::default().add(&self.images).add(digests).hex())
        })
    }
}

/// What `find` says of a split's images. It is noted under `features`, by the files' sizes and
/// modification times, and a note that does not match its checksum is made anew.
fn noted<T: Serialize + DeserializeOwned>(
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
        eprintln!("warning: the images will be checked again next time ({error})");
    }
    Ok(found)
}
