//! `objects.jsonl`: the objects of a plain dataset's images, for the records that list none.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::record::parse_json;
use super::split::lines::Lines;
use crate::files::write_atomically;
use crate::{Error, Problem, Result};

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
struct Line<Name, Objects> {
    image: Name,
    objects: Objects,
}

/// The objects of each image, by its path within the dataset.
#[derive(Debug, Default)]
pub struct Detections(HashMap<String, Vec<Object>>);

impl Detections {
    /// Where a dataset folder keeps them.
    pub fn file(folder: &Path) -> PathBuf {
        folder.join("objects.jsonl")
    }

    /// Empty if the folder has none.
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, mut found) = (Self::file(folder), Self::default());
        if !path.exists() {
            return Ok(found);
        }
        for line in Lines::open(&path)? {
            let line = line?;
            let json = line.json(&path).map_err(Error::Invalid)?;
            let Line::<String, _> { image, objects } =
                parse_json(json, &path).map_err(|problem| problem.on_line(line.number))?;
            if found.0.insert(image.replace('\\', "/"), objects).is_some() {
                let message = format!("{image:?} has a line already; keep one");
                return Err(Problem::new(&path, message)
                    .on_line(line.number)
                    .in_field("image")
                    .into());
            }
        }
        if found.0.is_empty() {
            return Err(Problem::new(&path, "is empty; delete it, or write it again").into());
        }
        Ok(found)
    }

    /// Writes them into a dataset folder, ordered by image, unless there are none.
    pub fn write(&self, folder: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut images = Vec::from_iter(&self.0);
        images.sort_by_key(|entry| entry.0);
        write_atomically(&Self::file(folder), |file| {
            images.into_iter().try_for_each(|(image, objects)| {
                serde_json::to_writer(&mut *file, &Line { image, objects })?;
                writeln!(file)
            })
        })
    }

    /// The objects of an image, if it has an entry.
    pub fn of(&self, image: &str) -> Option<&[Object]> {
        self.0.get(image).map(Vec::as_slice)
    }

    /// Sets the objects of an image.
    pub fn insert(&mut self, image: &str, objects: Vec<Object>) {
        self.0.insert(image.into(), objects);
    }
}
