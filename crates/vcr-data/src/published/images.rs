//! A row's image: bytes, base64, a path, or the id of another row.

use std::path::Path;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::Value;

use super::choices::{kind_of, text_of};
use super::rows::Row;
use crate::dataset::images::MAX_IMAGE_MIB;
use crate::dataset::split::lists::list;
use crate::files::Fingerprint;
use crate::{Error, Result};

/// In VLMEvalKit's files, a cell of at most this length is the `index` of the row that has the image.
const LONGEST_ID: usize = 64;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub enum Image {
    Bytes(Vec<u8>),
    Path(String),
    /// Or a path without an ending, if no row has this id.
    OfRow(String),
}

impl Image {
    /// The one image in these columns.
    pub fn read(row: &Row, columns: &[String]) -> Result<Self, String> {
        let mut images = Vec::new();
        for column in columns {
            let before = images.len();
            for (_, bytes) in row.binaries.iter().filter(|binary| binary.0 == *column) {
                images.push(Self::of_bytes(bytes.data())?);
            }
            if images.len() == before {
                Self::gather(row.fields.get(column).unwrap_or(&Value::Null), &mut images)?;
            }
        }
        match <[Self; 1]>::try_from(images) {
            Ok([image]) => Ok(image),
            Err(images) if images.is_empty() => {
                Err("has no image; --skip-invalid leaves such questions out".into())
            }
            Err(images) => Err(format!(
                "has {} images, and a question can have one; --skip-invalid leaves such questions out",
                images.len()
            )),
        }
    }

    fn of_bytes(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MAX_IMAGE_MIB << 20 {
            return Err(format!("has {} bytes; the limit is {MAX_IMAGE_MIB} MiB", bytes.len()));
        }
        Ok(Self::Bytes(bytes.into()))
    }

    fn gather(cell: &Value, images: &mut Vec<Self>) -> Result<(), String> {
        match cell {
            Value::Array(cells) => cells.iter().try_for_each(|cell| Self::gather(cell, images)),
            // The hub's `Image`, where it holds no binary value.
            Value::Object(fields)
                if fields.contains_key("path") || fields.contains_key("bytes") =>
            {
                let filled = ["bytes", "path"]
                    .into_iter()
                    .filter_map(|key| fields.get(key))
                    .find(|own| !own.is_null());
                filled.map_or(Ok(()), |cell| Self::gather(cell, images))
            }
            Value::String(text) if text.starts_with('[') && text.ends_with(']') => {
                Self::gather(&list::<String>(text, r#"["photo.jpg"]"#)?, images)
            }
            _ => {
                let text =
                    text_of(cell).map_err(|_| format!("is {}, and not an image", kind_of(cell)))?;
                images.extend(text.map(Self::of_text).transpose()?);
                Ok(())
            }
        }
    }

    fn of_text(text: String) -> Result<Self, String> {
        let encoded =
            text.strip_prefix("data:").and_then(|rest| rest.split_once(',')).map(|parts| parts.1);
        match encoded {
            None if text.contains('.') && text.parse::<f64>().is_err() => Ok(Self::Path(text)),
            None if text.len() <= LONGEST_ID => Ok(Self::OfRow(text)),
            _ => {
                let encoded = encoded.unwrap_or(&text).replace(['\n', '\r'], "");
                Self::of_bytes(
                    &BASE64
                        .decode(encoded)
                        .map_err(|error| format!("is neither a path nor base64 ({error})"))?,
                )
            }
        }
    }
}

/// A name for an image of a `split` that is the same for the same bytes.
pub fn name_of(bytes: &[u8], split: &str) -> String {
    let digest = Fingerprint::default().add(bytes).hex();
    let ending = image::guess_format(bytes).map_or("bin", |format| format.extensions_str()[0]);
    format!("unpacked-images/{split}/{}/{digest}.{ending}", &digest[..2])
}

/// Writes a file unless it is there. Returns whether it now holds these `bytes`.
pub fn store(path: &Path, bytes: &[u8]) -> Result<bool> {
    // A power cut can leave an empty file.
    if let Some(stored) = std::fs::read(path).ok().filter(|stored| !stored.is_empty()) {
        return Ok(stored == bytes);
    }
    // Unlike `write_atomically`, this does not wait for the disk after each of a million files.
    let partial = path.with_extension("partial");
    std::fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| std::fs::write(&partial, bytes))
        .and_then(|()| std::fs::rename(&partial, path))
        .map_err(Error::io(path))?;
    Ok(true)
}
