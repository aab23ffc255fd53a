//! SigLIP, detection and the tests of what a model sees, on tiny random networks.

use std::path::Path;

use burn_flex::Flex;
use serde_json::json;
use vcr_data::Split;
use vcr_models::encoders::{RegionEncoder, SentenceEncoder, VisionTransformer};

use crate::support::{Sandbox, assert_close, numbers};

pub const SIGLIP: &str = "--preset siglip --set objects.encoder=models/siglip --set text.model=models/siglip --set model.width=8";
const ASK: &str = "--image models/picture.png --question why --answer red --answer blue";

pub fn with_models(sandbox: Sandbox) -> Sandbox {
    sandbox.copy_in(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../vcr-models/tests/encoders"),
        "models",
    );
    sandbox
}

pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| f64::from(a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>());
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

#[test]
fn untrained_siglip_has_only_its_cosines_whatever_the_seed() {
    let sandbox = with_models(Sandbox::new());
    sandbox.train("run", &format!("{SIGLIP} --epochs 0 --seed 7"));
    let (folder, device) = (sandbox.path("models/siglip"), Default::default());
    let split = Split::read(&sandbox.path("data"), "val").unwrap();
    let (record, image) = (&split.records()[0], split.load_image(0).unwrap());
    let regions =
        VisionTransformer::<Flex>::load(&folder, &device).unwrap().encode(&[image]).remove(0);
    let responses: Vec<_> = record
        .written_out(vcr_data::Task::Answer)
        .into_iter()
        .skip(2)
        .step_by(3)
        .flatten()
        .collect();
    let vectors = SentenceEncoder::<Flex>::load(&folder, &device).unwrap().encode(&responses);
    let weight = |text: &[f32]| {
        let fit = |region: &[f32]| (50.0 * cosine(text, region)).exp();
        (fit(&regions[..16]) * regions.chunks(16).map(fit).sum::<f64>()).sqrt()
    };
    let weights: Vec<_> = vectors.chunks(16).map(weight).collect();
    let expected: Vec<_> =
        weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect();
    // The stores round to f16.
    assert_close(&sandbox.predict()[&record.annot_id][..4], &expected, 1e-2);

    let with_run = sandbox.json(&format!("ask run {ASK} --box dog:5,5,90,70"));
    let without = sandbox.json(&format!("ask {ASK} --box dog:5,5,90,70 --model models/siglip"));
    assert_eq!(with_run["answers"], without["answers"]);
    assert_eq!(without["objects"], json!([{"name": "dog", "box": [5.0, 5.0, 90.0, 70.0]}]));
}

#[test]
fn siglip_learns_is_aligned_and_resumes_to_the_same_weights() {
    let sandbox = with_models(Sandbox::new());
    let options =
        format!("{SIGLIP} --set schedule.kind=constant --set optimizer.learning_rate=0.002");
    sandbox.train("run", &format!("{options} --epochs 6"));
    let lines: Vec<serde_json::Value> = sandbox
        .read("run/metrics.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    // These random towers show nothing of a scene's answer, so `siglip_head` tests learning that.
    for loss in ["loss", "rationale_loss", "align_loss"] {
        assert!(
            lines[5]["train"][loss].as_f64().unwrap() < lines[0]["train"][loss].as_f64().unwrap(),
            "{loss}"
        );
    }
    sandbox.train("parts", &format!("{options} --epochs 2"));
    sandbox.train("parts", &format!("{options} --epochs 6 --resume"));
    assert_eq!(sandbox.weight_gap("run", "parts"), 0.0);
    sandbox.edit_json("models/siglip/tokenizer_config.json", |config| {
        config["pad_token"] = json!("<unk>")
    });
    sandbox.refuses("eval run", &["another encoder"]);
}

#[test]
fn training_takes_the_direction_of_the_mean_training_image() {
    let sandbox = with_models(Sandbox::new());
    sandbox.train("run", &format!("{SIGLIP} --epochs 2"));
    let split = Split::read(&sandbox.path("data"), "train").unwrap();
    let encoder =
        VisionTransformer::<Flex>::load(&sandbox.path("models/siglip"), &Default::default());
    let (encoder, mut expected) = (encoder.unwrap(), [0.0; 16]);
    let unit = |values: &[f32]| {
        let length = values.iter().map(|value| value * value).sum::<f32>().sqrt();
        Vec::from_iter(values.iter().map(|value| f64::from(value / length)))
    };
    for question in 0..split.records().len() {
        let regions = encoder.encode(&[split.load_image(split.image_of(question)).unwrap()]);
        expected
            .iter_mut()
            .zip(unit(&regions[0][..16]))
            .for_each(|(sum, value)| *sum += value as f32);
    }
    let found = &sandbox.weights("run/best.safetensors")["shared.typical_image"].1;
    assert_close(&unit(found), &unit(&expected), 1e-3);
}

#[test]
fn any_image_model_feeds_any_backbone() {
    let sandbox = with_models(Sandbox::new());
    for (model, preset) in
        [("siglip", "scenes-vanilla"), ("vit", "scenes-uniter"), ("dinov2", "scenes-r2c")]
    {
        sandbox.train(
            model,
            &format!("--preset {preset} --epochs 1 --set objects.encoder=models/{model}"),
        );
        assert!(sandbox.read(&format!("{model}/inputs.json")).contains("\"object_width\": 16"));
    }
    let train = "train --data data --out run --set objects.encoder";
    sandbox.refuses(
        &format!("{train}=models/vit --set objects.pooling=mask"),
        &["objects.pooling=box"],
    );
    sandbox.refuses(&format!("{train}=models/detr"), &["config.json", "detr"]);
    sandbox.refuses(
        &format!("train --data data --out run {SIGLIP} --set text.model=models/bert"),
        &["tokenizer_config.json"],
    );
    sandbox.refuses("train --data data --out run --epochs 0", &["train.epochs"]);
}

#[test]
fn other_images_change_what_a_model_sees_unless_it_is_blind() {
    let sandbox = Sandbox::trained("scenes-vanilla");
    sandbox.train("blind", "--epochs 1 --set objects.encoder=none");
    let own = sandbox.json("eval run");
    let mut entropies = vec![own["entropy"].clone()];
    for images in ["swapped", "blank"] {
        let seeing = sandbox.json(&format!("eval run --images {images}"));
        let other = &seeing["images"];
        assert!(!entropies.contains(&other["scores"]["entropy"]));
        entropies.push(other["scores"]["entropy"].clone());
        assert_close(
            &numbers(&other["q_a"]["drop"]),
            &[numbers(&own["q_a"])[0] - numbers(&other["scores"]["q_a"])[0]],
            1e-9,
        );

        let blind = sandbox.json(&format!("eval blind --images {images}"));
        assert_eq!(blind["images"]["scores"]["entropy"], blind["entropy"]);
        assert_eq!(blind["images"]["q_ar"], json!({"drop": 0.0, "interval": [0.0, 0.0]}));
    }
    assert_eq!(sandbox.json("eval run"), own);
}

#[test]
fn detect_writes_the_boxes_that_ask_finds_by_itself() {
    let sandbox = with_models(Sandbox::empty());
    let detector = "--detector models/detr --threshold 0";
    let found = sandbox.json(&format!("detect --image models/picture.png {detector}"));
    assert_eq!(found["names"].as_array().unwrap().len(), 5);
    assert!(image::open(sandbox.path("boxes.png")).is_ok());
    sandbox.refuses(
        &format!("detect --image models/picture.png {detector} --out boxes.json"),
        &["--overwrite"],
    );

    let ask = format!("ask {ASK} --answer [4] --model models/siglip");
    let (given, own) = (
        sandbox.json(&format!("{ask} --boxes boxes.json")),
        sandbox.json(&format!("{ask} {detector}")),
    );
    assert_eq!((&given["answers"], &given["objects"]), (&own["answers"], &own["objects"]));
    let both = sandbox.json(&format!("{ask} {detector} --box 1,2,30,40 --detect"));
    assert_eq!(
        (&both["objects"][0]["name"], &both["objects"][5]),
        (&json!("object"), &own["objects"][4])
    );
    sandbox.refuses(&format!("{ask} --box 900,2,990,40"), &["is no box in a 768 × 320 image"]);
    sandbox.refuses(&format!("{ask} --box 1,2,30,40"), &["tag 4 is out of range"]);
    sandbox.refuses(&format!("{ask} --detector models/vit"), &["model_type"]);
}
