//! The full-size presets, on tiny random encoders.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use crate::support::{Sandbox, json_of};

pub const TINY_VANILLA: &str = "--preset vanilla --epochs 1 --set objects.encoder=tiny/resnet \
    --set text.model=tiny/bert --set model.width=8 --set model.head_width=8";

fn tiny_encoders() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../vcr-models/tests/encoders")
}

pub fn with_tiny_encoders() -> Sandbox {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 6 --val 6 --test 3");
    sandbox.copy_in(&tiny_encoders(), "tiny");
    sandbox
}

#[test]
fn stored_word_features_equal_those_that_predict_computes() {
    let sandbox = with_tiny_encoders();
    // The tiny vocabulary lacks the scenes' words, so these make the choices differ.
    let choices = serde_json::json!([["why"], ["no", [0]], ["the", "cafe"], ["unpacking", "?"]]);
    sandbox.edit_split("val", |records| {
        for record in records {
            record["answer_choices"] = choices.clone();
            record["rationale_choices"][1] = choices[3].clone();
        }
    });
    let trained = sandbox.train("run", TINY_VANILLA);
    sandbox.predict();
    let scored = sandbox.json("score val.csv --data data");
    assert!(["q_a", "qa_r", "q_ar"].iter().all(|key| scored[key] == trained[key]));

    sandbox.edit_weights("tiny/bert/model.safetensors", |weights| {
        weights.values_mut().for_each(|tensor| tensor.1[0] += 1.0);
    });
    sandbox.refuses("eval run", &["another encoder"]);
}

#[test]
fn the_transformer_starts_from_bert() {
    let sandbox = with_tiny_encoders();
    let options = "--preset uniter --epochs 1 --set objects.encoder=pixels \
        --set text.model=tiny/bert --set optimizer.learning_rate=1e-30";
    sandbox.refuses(&format!("train --data data --out run {options}"), &["model.width", "16"]);
    let sizes = "--set model.width=16 --set model.heads=2 --set model.inner_width=24";
    sandbox.train("run", &format!("{options} {sizes} --set model.layers=3"));

    let bert = sandbox.weights("tiny/bert/model.safetensors");
    let run = sandbox.weights("run/best.safetensors");
    let words = "embeddings.word_embeddings.weight";
    assert!(run[&format!("shared.{words}")].1.starts_with(&bert[words].1));
    // PyTorch stores a linear layer's weight transposed.
    let theirs = &bert["encoder.layer.2.attention.self.key.weight"].1;
    let ours = &run["shared.layers.2.attention.key.weight"].1;
    assert!((0..256).all(|at| ours[at] == theirs[at % 16 * 16 + at / 16]));
}

/// Serves the tiny ResNet as the hub would, and returns the address.
fn mock_hub() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let weights = std::fs::read(tiny_encoders().join("resnet/model.safetensors")).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = match request[0].trim_end_matches(" HTTP/1.1") {
                "HEAD /owner/resnet/resolve/main/model.safetensors" => (200, &[][..]),
                "GET /owner/resnet/resolve/abc123/model.safetensors" => (200, &weights[..]),
                _ => (404, &[][..]),
            };
            let headers = format!("x-repo-commit: abc123\r\ncontent-length: {}", body.len());
            write!(stream, "HTTP/1.1 {status} \r\n{headers}\r\n\r\n").unwrap();
            stream.write_all(body).unwrap();
        }
    });
    address
}

#[test]
fn a_named_encoder_is_downloaded_once_unless_offline() {
    let sandbox = with_tiny_encoders();
    let prepare = "prepare --data data --json --set objects.encoder=owner/resnet";
    sandbox.refuses(prepare, &["owner/resnet", "HF_HUB_OFFLINE"]);

    let mut online = sandbox.command(prepare);
    online.env_clear().env("HOME", sandbox.path("home")).env("HF_ENDPOINT", mock_hub());
    let downloaded = json_of(online.env("HF_HUB_CACHE", sandbox.path("cache")));
    assert_eq!(json_of(&mut sandbox.command(prepare)), downloaded);
    assert_eq!(sandbox.json("prepare --data data --set objects.encoder=tiny/resnet"), downloaded);
}
