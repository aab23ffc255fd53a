//! What a ResNet's folder says beside its weights.

use std::path::Path;

use serde_json::{Value, json};

use super::resnet::{IMAGENET_MEAN, IMAGENET_STD};
use crate::{Error, Result};

pub const SUPPORTED: &str = "the supported models are SigLIP, ViT, DINOv2 and plain ResNets, such as timm/resnet50.a1_in1k, microsoft/resnet-50 or torchvision's";

/// Refuses a folder whose `config.json` or `preprocessor_config.json` describes anything but a
/// plain ImageNet ResNet.
pub fn check_resnet_folder(folder: &Path) -> Result<()> {
    for name in ["config.json", "preprocessor_config.json"] {
        let path = folder.join(name);
        // Without settings that can be read, the tensors alone decide.
        if let Some((key, value)) = unsupported(&super::read_json(&path).unwrap_or_default()) {
            return Err(Error::file(&path, format!("`{key}` is {value}; {SUPPORTED}")));
        }
    }
    Ok(())
}

/// The first key, of timm's or of `transformers`', that would change the features.
fn unsupported(config: &Value) -> Option<(&'static str, Value)> {
    let equals = |expected: Value| move |value: &Value| *value == expected;
    let is_near = |expected: [f32; 3]| {
        move |value: &Value| {
            let found = serde_json::from_value::<[f32; 3]>(value.clone());
            found.is_ok_and(|found| found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3))
        }
    };
    type Rule<'a> = &'a dyn Fn(&Value) -> bool;
    let rules: [(&str, Rule); 12] = [
        ("architecture", &|name| name.as_str().is_some_and(is_plain)),
        ("model_args", &equals(json!({}))),
        ("pretrained_cfg.mean", &is_near(IMAGENET_MEAN)),
        ("pretrained_cfg.std", &is_near(IMAGENET_STD)),
        ("model_type", &|kind| kind == "resnet" || kind == "timm_wrapper"),
        ("hidden_act", &equals(json!("relu"))),
        ("num_channels", &equals(json!(3))),
        ("downsample_in_first_stage", &equals(json!(false))),
        ("do_normalize", &equals(json!(true))),
        ("do_rescale", &equals(json!(true))),
        ("image_mean", &is_near(IMAGENET_MEAN)),
        ("image_std", &is_near(IMAGENET_STD)),
    ];
    rules.into_iter().find_map(|(key, is_supported)| {
        let value = key.split('.').fold(config, |table, part| &table[part]);
        (!value.is_null() && !is_supported(value)).then(|| (key, value.clone()))
    })
}

/// timm marks every other design by letters, as in `seresnet50`, `resnetblur50` and `resnet50d`.
fn is_plain(architecture: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let mut words = architecture.split('_').skip_while(|word| !word.contains("resnet"));
    words.next().and_then(|word| word.strip_prefix("resnet")).is_some_and(is_number)
        && words.all(|word| is_number(word) || word == "v1b")
}
