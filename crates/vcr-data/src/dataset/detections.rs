//! `objects.jsonl`: the objects of a plain dataset's images, for the records that list none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::record::parse_json;
use super::split::lines::Lines;
use crate::files::{Fingerprint, write_atomically};
use crate::{DetectorSettings, Error, Problem, Result};

/// A named box.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(expecting = r#"an object such as {"name": "dog", "box": [x1, y1, x2, y2]}"#)]
pub struct Object {
    /// Its class, such as `person`.
    pub name: String,
    /// `[x1, y1, x2, y2]` in pixels.
    #[serde(rename = "box")]
    pub corners: [f32; 4],
}

impl Object {
    /// `corners` is `[x1, y1, x2, y2]` in pixels.
    pub fn new(name: impl Into<String>, corners: [f32; 4]) -> Self {
        Self { name: name.into(), corners }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a JSON object with `image` and `objects`")]
struct Line {
    image: String,
    objects: Vec<Object>,
    detected: Option<Provenance>,
}

/// The keys of a line and of its objects.
#[derive(Deserialize)]
struct Keys {
    objects: Vec<BTreeMap<String, IgnoredAny>>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// What a detector's line says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Provenance {
    #[serde(flatten)]
    pub detector: DetectorSettings,
    /// Of the image's file.
    pub image_digest: String,
    /// It shows whether someone has edited them.
    objects_digest: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The line as it stands in the file, with any keys that we do not read.
    json: Vec<u8>,
    pub objects: Vec<Object>,
    /// `None` for a line that the user has written or edited.
    pub detected: Option<Provenance>,
}

/// The objects of each image, by its path within the dataset.
#[derive(Clone, Debug, Default)]
pub struct Detections(pub(crate) BTreeMap<String, Entry>);

impl Detections {
    /// Where a dataset folder keeps them.
    pub fn file(folder: &Path) -> PathBuf {
        folder.join("objects.jsonl")
    }

    /// Empty if there is no such file.
    pub fn read(path: &Path) -> Result<Self> {
        let mut found = Self::default();
        if !path.exists() {
            return Ok(found);
        }
        for line in Lines::open(path)? {
            let line = line?;
            let json = line.json(path).map_err(Error::Invalid)?;
            let Line { image, objects, detected } =
                parse_json(json, path).map_err(|problem| problem.on_line(line.number))?;
            let has_only_our_keys = serde_json::from_slice(json).is_ok_and(|keys: Keys| {
                keys.others.len() == 2 && keys.objects.iter().all(|keys| keys.len() == 2)
            });
            let detected =
                detected.filter(|own| has_only_our_keys && own.objects_digest == digest(&objects));
            let entry = Entry { json: json.into(), objects, detected };
            if found.0.insert(image.replace('\\', "/"), entry).is_some() {
                let message = format!("{image:?} has a line already; keep one");
                return Err(Problem::new(path, message)
                    .on_line(line.number)
                    .in_field("image")
                    .into());
            }
        }
        if found.0.is_empty() {
            return Err(Problem::new(path, "is empty; delete it, or write it again").into());
        }
        Ok(found)
    }

    /// Writes them ordered by image, unless there are none.
    pub fn write(&self, path: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        write_atomically(path, |file| {
            self.0.values().try_for_each(|entry| file.write_all(&[&entry.json[..], b"\n"].concat()))
        })
    }

    /// Whether an image of the dataset in `folder` has the user's own objects, or those that
    /// `detector` has found in the file as it is now.
    pub fn is_current(&self, folder: &Path, image: &str, detector: &DetectorSettings) -> bool {
        self.0.get(image).is_some_and(|entry| {
            entry.detected.as_ref().is_none_or(|own| {
                own.detector == *detector
                    && image_digest(&folder.join(image)).is_ok_and(|now| now == own.image_digest)
            })
        })
    }

    /// Records what `detector` has found in an image of the dataset in `folder`.
    pub fn insert(
        &mut self,
        folder: &Path,
        image: &str,
        objects: Vec<Object>,
        detector: &DetectorSettings,
    ) -> Result<()> {
        let (image_digest, objects_digest) = (image_digest(&folder.join(image))?, digest(&objects));
        let detected =
            Some(Provenance { detector: detector.clone(), image_digest, objects_digest });
        let line = Line { image: image.into(), objects, detected };
        let json = serde_json::to_vec(&line).expect("text and numbers can be written as JSON");
        self.0.insert(line.image, Entry { json, objects: line.objects, detected: line.detected });
        Ok(())
    }

    /// Takes the lines of `other` for these images.
    pub fn take_from(&mut self, mut other: Self, images: &[String]) {
        self.0.extend(images.iter().filter_map(|image| other.0.remove_entry(image)));
    }

    /// The settings of any one of the detected lines.
    pub fn detector(&self) -> Option<&DetectorSettings> {
        self.0.values().find_map(|entry| Some(&entry.detected.as_ref()?.detector))
    }

    /// How many lines are the user's own.
    pub fn own_lines(&self) -> usize {
        self.0.values().filter(|entry| entry.detected.is_none()).count()
    }
}

pub(crate) fn image_digest(file: &Path) -> Result<String> {
    Ok(Fingerprint::default().add_file(file)?.hex())
}

/// To the nearest pixel, since pandas rounds what it saves.
fn digest(objects: &[Object]) -> String {
    let mut digest = Fingerprint::default();
    for Object { name, corners } in objects {
        digest.add(name).add(bytemuck::cast_slice(&corners.map(|at| at.round() as i32)));
    }
    digest.hex()
}
