//! The paper's experiments.

use anyhow::Result;
use toml::Value;

use super::design::{Design, Variant};
use crate::Settings;

pub const NAMES: [&str; 5] = ["alignment", "reattention", "lambda", "backbones", "paper"];
const LAMBDAS: [f64; 4] = [0.1, 0.2, 0.4, 1.0];
/// The prefixes of the families of presets. The third family has none.
const FAMILIES: [&str; 2] = ["scenes-", "paper-"];
/// Each backbone with attention, and its preset in any family.
const BACKBONES: [(&str, &str); 5] = [
    ("vanilla", "vanilla"),
    ("R2C", "r2c"),
    ("UNITER", "uniter"),
    ("VILLA", "villa"),
    ("VL-BERT", "vl-bert"),
];

/// The study `name` on `preset`; for `backbones` and `paper`, on the presets of its family.
pub fn design(name: &str, preset: &str) -> Result<Design> {
    let family = FAMILIES.into_iter().find(|family| preset.starts_with(family)).unwrap_or_default();
    let mut variants = Vec::new();
    if ["backbones", "paper"].contains(&name) {
        variants = backbones(family);
    }
    let (studies, presets) = match name {
        "backbones" => (&[][..], Vec::new()),
        "paper" => {
            (&NAMES[..3], ["vanilla", "uniter"].map(|model| format!("{family}{model}")).into())
        }
        _ => (&[name][..], vec![preset.to_owned()]),
    };
    for preset in presets {
        let has_reattention = Settings::preset(&preset)?.with("model.attention", "full").is_ok();
        for &study in studies {
            if name == "paper" && study == "reattention" && !has_reattention {
                continue;
            }
            let (title, rows) = table(study);
            variants.extend(rows.into_iter().map(|(name, key, value)| Variant {
                name,
                table: Some(format!("{title}, {preset}")),
                preset: Some(preset.clone()),
                baseline: None,
                set: [(key.into(), value)].into_iter().collect(),
            }));
        }
    }
    Ok(Design { variants, ..Design::default() })
}

/// The main table: TAB-VCR, which the vanilla model is set against, and then each backbone without
/// and with its preset's alignment.
fn backbones(family: &str) -> Vec<Variant> {
    let row = |name: &str, preset: &str, baseline: &str| Variant {
        name: name.into(),
        table: Some("Backbones".into()),
        preset: Some(format!("{family}{preset}")),
        baseline: Some(baseline.into()),
        set: Default::default(),
    };
    let mut rows = vec![row("TAB-VCR", "tab-vcr", "TAB-VCR")];
    for (name, preset) in BACKBONES {
        let mut unaligned = row(name, preset, if name == "vanilla" { "TAB-VCR" } else { name });
        unaligned.set.insert("align.similarity".into(), "none".into());
        rows.extend([unaligned, row(&format!("{name} + GIST"), preset, name)]);
    }
    rows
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
