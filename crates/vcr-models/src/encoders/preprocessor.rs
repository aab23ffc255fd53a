//! From an image to a network's input, as its `preprocessor_config.json` says.

use std::path::{Path, PathBuf};

use image::RgbImage;
use serde::Deserialize;
use serde_json::{Value, json};

use super::resample::{Filter, resize};
use super::{read_json, require_values};
use crate::{Error, Result};

const OWN_FILE: &str = "preprocessor_config.json";
/// `transformers` 5 saves the settings in this file, and prefers them to those in the other.
const PROCESSOR_FILE: &str = "processor_config.json";

#[derive(Clone, Debug, Deserialize)]
pub struct Preprocessor {
    /// The file that it was read from.
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(default)]
    pub size: Value,
    #[serde(default)]
    pub crop_size: Value,
    /// The longest edge, where `size` is a number.
    #[serde(default)]
    pub max_size: Value,
    #[serde(default)]
    max_image_size: Value,
    /// The least area, where `size` does not say.
    #[serde(default)]
    pub min_pixels: Value,
    do_rescale: bool,
    rescale_factor: f32,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
    /// Pillow's number for the filter.
    resample: u8,
}

/// The name of the file in a model's `folder` that has its image settings.
pub fn preprocessor_file(folder: &Path) -> &'static str {
    let is_nested = read_json(&folder.join(PROCESSOR_FILE))
        .is_ok_and(|json| json["image_processor"].is_object());
    if is_nested { PROCESSOR_FILE } else { OWN_FILE }
}

/// What `transformers` takes for the keys that a file lacks.
fn defaults(folder: &Path) -> Result<Value> {
    let (half, imagenet) = ([[0.5; 3]; 2], [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]);
    let (resample, [mean, std]) =
        match read_json(&folder.join("config.json"))?["model_type"].as_str() {
            Some("detr") => (2, imagenet),
            Some("vit") => (2, half),
            Some("dinov2" | "qwen3_vl") => {
                (3, [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
            }
            Some("idefics3" | "smolvlm") => (1, half),
            _ => (3, half),
        };
    Ok(json!({
        "do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true,
        "image_mean": mean, "image_std": std, "resample": resample,
    }))
}

/// Whether release 86c5ec8 showed the model in `folder` other pixels than it should have, so that
/// the features which it has stored must not be used.
pub fn was_misread(folder: &Path) -> bool {
    let [config, stated] =
        ["config.json", OWN_FILE].map(|name| read_json(&folder.join(name)).unwrap_or_default());
    let tower = config.get("vision_config").unwrap_or(&config);
    let sizes = tower["image_size"].as_u64().zip(tower["patch_size"].as_u64());
    let is_smolvlm = matches!(config["model_type"].as_str(), Some("idefics3" | "smolvlm"));
    let has_strip = !is_smolvlm && sizes.is_some_and(|(image, patch)| !image.is_multiple_of(patch));
    let lacks_keys =
        ["resample", "image_mean", "image_std"].iter().any(|key| stated[key].is_null());
    sizes.is_some() && (has_strip || (lacks_keys && config["model_type"] != "vit"))
}

impl Preprocessor {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(preprocessor_file(folder));
        let (stated, mut settings) = (read_json(&path)?, defaults(folder)?);
        let stated = stated.get("image_processor").unwrap_or(&stated);
        require_values(&path, stated, &[("do_resize", json!(true))])?;
        for (key, value) in stated.as_object().into_iter().flatten().filter(|own| !own.1.is_null())
        {
            // One number stands for all three colours.
            let is_shared = value.is_number() && settings[key].is_array();
            settings[key] = if is_shared { json!([value, value, value]) } else { value.clone() };
        }
        let own: Self =
            serde_json::from_value(settings).map_err(|error| Error::file(&path, error))?;
        if !(1..=3).contains(&own.resample) {
            let fault = "`resample` must be 1, 2 or 3, for Lanczos, bilinear or bicubic";
            return Err(Error::file(&path, fault));
        }
        Ok(Self { path, ..own })
    }

    /// Refuses settings that ask for another square than the tower's own, of this `side`.
    pub fn require_square(self, side: usize) -> Result<Self> {
        let stated = [
            ("size", &self.size),
            ("size.height", &self.size["height"]),
            ("size.width", &self.size["width"]),
            ("max_image_size.longest_edge", &self.max_image_size["longest_edge"]),
        ];
        for (key, value) in stated {
            if value.as_u64().is_some_and(|value| value != side as u64) {
                let fault =
                    format!("`{key}` is {value}, and only the model's own {side} is supported");
                return Err(Error::file(&self.path, fault));
            }
        }
        Ok(self)
    }

    pub fn resize(&self, image: &RgbImage, size @ [height, width]: [usize; 2]) -> RgbImage {
        let filter =
            [Filter::Lanczos, Filter::Bilinear, Filter::Bicubic][self.resample as usize - 1];
        RgbImage::from_raw(width as u32, height as u32, resize(image, size, filter))
            .expect("there are three bytes for each pixel")
    }

    /// The normalised `[height, width, 3]` pixels of `image` at that size.
    pub fn apply(&self, image: &RgbImage, size: [usize; 2]) -> Vec<f32> {
        let (scale, mean, std) = self.statistics();
        let normalise =
            |pixel: &[u8; 3]| [0, 1, 2].map(|c| (f32::from(pixel[c]) * scale - mean[c]) / std[c]);
        self.resize(image, size).as_chunks().0.iter().flat_map(normalise).collect()
    }

    /// What a byte is multiplied by, and each colour's mean and deviation after that.
    pub fn statistics(&self) -> (f32, [f32; 3], [f32; 3]) {
        let scale = if self.do_rescale { self.rescale_factor } else { 1.0 };
        if self.do_normalize {
            (scale, self.image_mean, self.image_std)
        } else {
            (scale, [0.0; 3], [1.0; 3])
        }
    }
}
