//! The questions and pretrained models that the cases read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use safetensors::SafeTensors;
use serde_json::{Map, Value};
use vcr_data::scenes::Scenes;

use crate::standin::workspace;
use crate::tensors::{self, Tensors};

/// Writes `scenes`, `long`, `many`, `tiny` and `wide` to `folder`.
pub fn write(folder: &Path) -> Result<()> {
    for (name, questions) in [("scenes", 8), ("long", 8), ("many", 64)] {
        Scenes::new(questions, 4, 3, 0).write(&folder.join(name), |_| ())?;
    }
    lengthen_questions(&folder.join("long/train.jsonl"))?;
    let tiny = folder.join("tiny");
    std::os::unix::fs::symlink(workspace().join("crates/vcr-models/tests/encoders"), &tiny)?;
    for model in ["smolvlm", "qwen", "siglip", "bert"] {
        widen(&tiny.join(model), &folder.join("wide").join(model))?;
    }
    // The tests' BERT knows no word of a scene, so all choices would be the same to it.
    let words = "[PAD] [UNK] [CLS] [SEP] it is also red green blue cyan purple circle square cross triangle star";
    edit_json(&folder.join("wide/bert/tokenizer.json"), |tokenizer| {
        let vocabulary = words.split(' ').zip(0..).map(|(word, id)| (word.into(), id.into()));
        tokenizer["model"]["vocab"] = Map::from_iter(vocabulary).into();
    })
}

fn lengthen_questions(records: &Path) -> Result<()> {
    let mut lines = Vec::new();
    for (number, line) in fs::read_to_string(records)?.lines().enumerate() {
        let mut record: Value = serde_json::from_str(line)?;
        let question = record["question"].as_array().context("a question is a list")?;
        record["question"] = vec![question.clone(); 1 + 2 * number].concat().into();
        lines.push(record.to_string());
    }
    Ok(fs::write(records, lines.join("\n"))?)
}

fn edit_json(file: &Path, edit: impl FnOnce(&mut Value)) -> Result<()> {
    let mut json = serde_json::from_slice(&fs::read(file)?)?;
    edit(&mut json);
    Ok(fs::write(file, json.to_string())?)
}

/// Writes a tiny model again with random weights, eight times as wide, so that its heads have 64 or 128 values.
fn widen(model: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    let mut tensors = Tensors::new();
    for entry in model.read_dir()? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if path.extension().is_some_and(|end| end == "safetensors") {
            for (name, view) in SafeTensors::deserialize(&fs::read(path)?)?.tensors() {
                tensors.insert(name.clone(), (wide_shape(&name, view.shape()), Vec::new()));
            }
        } else if !name.to_string_lossy().contains(".safetensors") {
            fs::copy(path, to.join(name))?;
        }
    }
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    for (name, (shape, values)) in &mut tensors {
        let is_gain = name.to_lowercase().contains("norm") && name.ends_with("weight");
        let spread = match shape[..] {
            [rows, _, ..] if rows > 1 => {
                (shape[1..].iter().product::<usize>() as f64).sqrt().recip()
            }
            _ => 0.1,
        };
        let normal = burn::tensor::Distribution::Normal(f64::from(u8::from(is_gain)), spread);
        let mut sampler = normal.sampler::<_, f32>(random);
        values.resize_with(shape.iter().product(), || sampler.sample());
    }
    tensors::write(&to.join("model.safetensors"), &tensors)?;
    edit_json(&to.join("config.json"), widen_sizes)
}

fn wide_shape(name: &str, shape: &[usize]) -> Vec<usize> {
    let is_table = name.contains("position_embedding") || name.contains("token_embedding");
    let is_patch = |axis| axis > 0 && shape.len() == 5;
    let is_width = |axis, size| {
        [16, 24, 32, 48, 64].contains(&size) && (axis > 0 || !is_table) && !is_patch(axis)
    };
    shape
        .iter()
        .enumerate()
        .map(|(axis, &size)| if is_width(axis, size) { 8 * size } else { size })
        .collect()
}

fn widen_sizes(config: &mut Value) {
    const WIDTHS: [&str; 4] = ["hidden_size", "intermediate_size", "head_dim", "projection_size"];
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        match value.as_u64() {
            Some(size) if WIDTHS.contains(&key.as_str()) => *value = (8 * size).into(),
            _ => widen_sizes(value),
        }
    }
}
