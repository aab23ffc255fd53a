//! What a run has computed, and how far that is from another's.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tensors::{self, Tensors, Values, largest, whole_gap, worst_gap};

pub struct Results {
    losses: Vec<f64>,
    norms: Vec<f64>,
    pub loss_scales: Vec<f64>,
    /// Adam's first moment, which is a mean of the gradients.
    gradients: Values,
    /// Of a trained weight its change, and of a statistic its value.
    weights: Values,
    features: Values,
    /// Probabilities and maps.
    predictions: Vec<f64>,
    leaderboard: Vec<f64>,
}

pub struct Gap {
    pub figure: &'static str,
    pub size: f64,
    /// The tensor that has it, if any.
    pub place: String,
}

impl Results {
    pub fn read(folder: &Path, start: &Tensors) -> Result<Self> {
        let is_curves = |file: &PathBuf| file.to_string_lossy().contains("events.out.tfevents");
        let events =
            files_in(&folder.join("run")).find(is_curves).context("the run has no curves")?;
        let events = fs::read(events)?;
        let curve = |name| curve(&events, name);

        let latest = tensors::read(&folder.join("run/latest.safetensors"))?;
        let (mut gradients, mut weights) = (Values::new(), Values::new());
        for (name, (_, before)) in start {
            let mut after = latest[name].1.clone();
            if let Some((_, moment)) = latest.get(&format!("optimizer.moment_1.{name}")) {
                gradients.insert(name.clone(), moment.clone());
                after.iter_mut().zip(before).for_each(|(after, before)| *after -= before);
            }
            weights.insert(name.clone(), after);
        }

        let mut features = Values::new();
        for shard in files_in(&folder.join("features")).flat_map(|store| files_in(&store)) {
            if shard.extension().is_some_and(|end| end == "safetensors") {
                let (_, values) =
                    tensors::read(&shard)?.remove("values").context("a shard has values")?;
                features.insert(shard.strip_prefix(folder)?.display().to_string(), values);
            }
        }
        let mut predictions = Vec::new();
        for line in fs::read_to_string(folder.join("verdicts.jsonl"))?.lines() {
            let verdict: Value = serde_json::from_str(line)?;
            for task in ["answers", "rationales"] {
                predictions.extend(
                    ["maps", "probabilities"].iter().flat_map(|key| numbers(&verdict[task][key])),
                );
            }
        }
        if let Ok(scores) = fs::read(folder.join("hidden.json")) {
            predictions.extend(numbers(&serde_json::from_slice::<Value>(&scores)?["faithfulness"]));
        }
        let rows = fs::read_to_string(folder.join("leaderboard.csv"))?;
        let cells = rows.lines().skip(1).flat_map(|row| row.split(',').skip(1));
        let results = Self {
            losses: ["loss", "answer_loss", "rationale_loss", "align_loss"].map(curve).concat(),
            norms: curve("gradient_norm"),
            loss_scales: curve("loss_scale"),
            gradients,
            weights,
            features,
            predictions,
            leaderboard: cells.map(str::parse).collect::<Result<_, _>>()?,
        };
        let Self { losses, norms, predictions, leaderboard, .. } = &results;
        let has_all = [losses, norms, predictions, leaderboard].iter().all(|own| !own.is_empty());
        ensure!(has_all, "{} lacks some results", folder.display());
        Ok(results)
    }

    pub fn gaps(&self, found: &Self) -> Vec<Gap> {
        let relative = |a: f64, b: f64| (b - a).abs() / a.abs().max(1e-3);
        let gap = |figure, size| Gap { figure, size, place: String::new() };
        let worst = |figure, (size, place)| Gap { figure, size, place };
        vec![
            gap("loss", widest(&self.losses, &found.losses, relative)),
            gap("norm", widest(&self.norms, &found.norms, relative)),
            gap("gradient", whole_gap(&self.gradients, &found.gradients)),
            worst("worst tensor", worst_gap(&self.gradients, &found.gradients)),
            worst("weights", worst_gap(&self.weights, &found.weights)),
            worst("features", worst_gap(&self.features, &found.features)),
            gap("predictions", widest(&self.predictions, &found.predictions, |a, b| (b - a).abs())),
            gap("leaderboard", widest(&self.leaderboard, &found.leaderboard, |a, b| (b - a).abs())),
        ]
    }
}

pub fn widest(expected: &[f64], found: &[f64], gap: impl Fn(f64, f64) -> f64) -> f64 {
    if expected.len() != found.len() {
        return f64::INFINITY;
    }
    largest(expected.iter().zip(found).map(|(&expected, &found)| gap(expected, found)))
}

/// The values that are neither lists nor objects, in order.
pub fn leaves(json: &Value) -> Vec<&Value> {
    match json {
        Value::Array(parts) => parts.iter().flat_map(leaves).collect(),
        Value::Object(parts) => parts.values().flat_map(leaves).collect(),
        _ => vec![json],
    }
}

pub fn numbers(json: &Value) -> Vec<f64> {
    leaves(json).into_iter().filter_map(Value::as_f64).collect()
}

/// In TensorBoard's file, a value follows its tag and the byte that names its field.
fn curve(events: &[u8], name: &str) -> Vec<f64> {
    let tag = format!("train/{name}\x15");
    let values = events.windows(tag.len() + 4).filter_map(|own| own.strip_prefix(tag.as_bytes()));
    values.filter_map(|bytes| Some(f32::from_le_bytes(bytes.try_into().ok()?).into())).collect()
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
