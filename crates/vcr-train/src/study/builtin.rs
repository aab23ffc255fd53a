//! The paper's experiments.

use anyhow::Result;
use toml::Value;
use vcr_models::ModelConfig;

use super::design::{Design, Variant};
use crate::Settings;

pub const NAMES: [&str; 4] = ["alignment", "reattention", "lambda", "paper"];
const LAMBDAS: [f64; 4] = [0.1, 0.2, 0.4, 1.0];

/// The study `name` on `preset`; for `paper`, on both presets of its family.
pub fn design(name: &str, preset: &str) -> Result<Design> {
    let (studies, presets) = match (name, preset.starts_with("scenes-")) {
        ("paper", true) => (&NAMES[..3], &["scenes-vanilla", "scenes-uniter"][..]),
        ("paper", false) => (&NAMES[..3], &["vanilla", "uniter"][..]),
        _ => (&[name][..], &[preset][..]),
    };
    let mut variants = Vec::new();
    for &preset in presets {
        let has_reattention = matches!(Settings::preset(preset)?.model, ModelConfig::Vanilla(_));
        for &study in studies {
            if name == "paper" && study == "reattention" && !has_reattention {
                continue;
            }
            let (title, rows) = table(study);
            variants.extend(rows.into_iter().map(|(name, key, value)| Variant {
                name,
                table: Some(format!("{title}, {preset}")),
                preset: Some(preset.into()),
                set: [(key.into(), value)].into_iter().collect(),
            }));
        }
    }
    Ok(Design { variants, ..Design::default() })
}

/// A title, and for each row its name and the one setting that it changes.
fn table(study: &str) -> (&'static str, Vec<(String, &'static str, Value)>) {
    let similarity = |name: &str, value: &str| (name.into(), "align.similarity", value.into());
    let attention = |name: &str, value: &str| (name.into(), "model.attention", value.into());
    let baseline = similarity("none", "none");
    match study {
        "alignment" => {
            ("Alignment", vec![baseline, similarity("Dot", "dot"), similarity("Rank", "rank")])
        }
        "reattention" => (
            "Re-attention",
            vec![
                attention("full", "full"),
                attention("no token-wise", "no-token-wise"),
                attention("all means", "all-means"),
            ],
        ),
        _ => {
            let sweep =
                LAMBDAS.map(|lambda| (format!("λ = {lambda}"), "align.lambda", lambda.into()));
            ("Weight of alignment", [baseline].into_iter().chain(sweep).collect())
        }
    }
}
