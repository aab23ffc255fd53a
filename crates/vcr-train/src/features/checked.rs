//! Checking a split's images once, not before every run.

use std::path::Path;

use anyhow::Result;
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
    /// A passed check is noted under `features`, by the files' sizes and modification times.
    pub fn new(split: Split, features: &Path) -> Result<Self> {
        split.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        let note = features.join("checked").join(split.image_stamp());
        if let Ok(images) = std::fs::read_to_string(&note) {
            return Ok(Self { split, images });
        }
        let (check, warning) = check_images(&split);
        if !check.problems.is_empty() {
            return Err(Error::Invalid(check.problems).into());
        }
        warning.iter().for_each(|warning| eprintln!("warning: {warning}"));
        if let Err(error) =
            write_atomically(&note, |file| file.write_all(check.fingerprint.as_bytes()))
        {
            // Finished stores in a read-only folder are still usable.
            eprintln!("warning: the images will be checked again next time ({error})");
        }
        Ok(Self { split, images: check.fingerprint })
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
}
