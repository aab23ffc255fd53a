//! Remembering what a check of a split's images has found.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vcr_data::Split;
use vcr_data::files::{Fingerprint, write_atomically};

/// What `find` says of a split's images. It is cached under `features`, by the files' sizes and
/// modification times, and an entry that does not match its checksum is made anew.
pub fn cached<T: Serialize + DeserializeOwned>(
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
