//! The frozen encoders against `transformers` and `torchvision`, whose results
//! `xtask/peers/encoder_reference.py` wrote.

use std::path::{Path, PathBuf};

use burn_flex::Flex;
use vcr_data::{AnnotatedImage, Split, Task};
use vcr_models::encoders::{RegionEncoder, ResNetEncoder, WordEncoder};

#[derive(serde::Deserialize)]
struct Expected {
    words: Vec<Vec<f32>>,
    boxes: Vec<[f32; 4]>,
    regions: Vec<f32>,
}

/// The largest difference, as a share of the largest expected magnitude.
fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|value| value.is_finite()));
    let gaps = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
    gaps.fold(0.0, f32::max) / expected.iter().map(|value| value.abs()).fold(0.0, f32::max)
}

fn assert_parity(folder: &Path) {
    let expected = std::fs::read(folder.join("expected.json")).unwrap();
    let expected: Expected = serde_json::from_slice(&expected).unwrap();
    let device = Default::default();

    let split = Split::read(folder, "val").unwrap();
    let bert = WordEncoder::<Flex>::load(&folder.join("bert"), 128, &device).unwrap();
    let words = bert.encode(&split.records()[0].phrasings(Task::Answer));
    let words = relative_error(&words.concat(), &expected.words.concat());

    let picture = image::open(folder.join("picture.png")).unwrap().into_rgb8();
    let resnet = ResNetEncoder::<Flex>::load(&folder.join("resnet"), &device).unwrap();
    let regions = resnet.encode(&[AnnotatedImage::new(picture, &expected.boxes)]);
    let regions = relative_error(&regions[0], &expected.regions);

    println!("relative error: BERT {words:.1e}, ResNet {regions:.1e}");
    assert!(words < 1e-3 && regions < 1e-3);
}

#[test]
fn tiny_random_encoders_match() {
    assert_parity(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/encoders"));
}

#[test]
#[ignore = "needs ENCODER_REFERENCE, a folder from `encoder_reference.py --pretrained`"]
fn pretrained_encoders_match() {
    assert_parity(&PathBuf::from(std::env::var_os("ENCODER_REFERENCE").unwrap()));
}
