//! The paper's experiments, and the controls for them.

use anyhow::Result;
use toml::Value;

use super::design::{Design, Variant};
use crate::Settings;
use crate::settings::Align;

pub const NAMES: [&str; 6] =
    ["alignment", "reattention", "lambda", "backbones", "paper", "controls"];
const TUNED_LAMBDAS: [f64; 3] = [0.05, 0.2, 1.0];
/// Of the learning rate, for the row that has no λ.
const TUNED_FACTORS: [f64; 3] = [0.5, 1.0, 2.0];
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
                set: [(key.into(), value)].into_iter().collect(),
                ..Variant::default()
            }));
        }
    }
    Ok(Design { variants, ..Design::default() })
}

/// Alignment, beside what could explain a gain away. Every row tunes three candidates.
pub fn controls(base: &Settings, names_evidence: bool) -> Design {
    let row = |name: &str, similarity: &str| Variant {
        name: name.into(),
        table: Some(format!("Controls, {}", base.preset)),
        set: [("align.similarity".into(), similarity.into())].into_iter().collect(),
        tune: [("align.lambda".into(), TUNED_LAMBDAS.to_vec().into())].into_iter().collect(),
        ..Variant::default()
    };
    let rates = TUNED_FACTORS.map(|factor| factor * base.optimizer.learning_rate);
    let tune = [("optimizer.learning_rate".into(), rates.to_vec().into())].into_iter().collect();
    let unaligned = Variant { tune, ..row("none", "none") };
    let mut text_only = Variant { name: "text only".into(), ..unaligned.clone() };
    text_only.set.insert("objects.encoder".into(), "none".into());
    let mut shuffled =
        row("shuffled partner", if base.align.similarity == Align::Rank { "rank" } else { "dot" });
    shuffled.set.insert("align.shuffle_partner".into(), true.into());
    let mut variants = vec![
        unaligned,
        row("Dot", "dot"),
        row("Rank", "rank"),
        shuffled,
        row("entropy", "entropy"),
    ];
    if names_evidence {
        variants.push(row("taught the evidence", "evidence"));
    }
    // Some backbones cannot do without an image.
    if base.clone().with("objects.encoder", "none").is_ok_and(|blind| blind.validate().is_ok()) {
        variants.push(text_only);
    }
    Design { variants, ..Design::default() }
}

/// The main table: TAB-VCR, which the vanilla model is set against, and then each backbone without
/// and with its preset's alignment.
fn backbones(family: &str) -> Vec<Variant> {
    let row = |name: &str, preset: &str, baseline: &str| Variant {
        name: name.into(),
        table: Some("Backbones".into()),
        preset: Some(format!("{family}{preset}")),
        baseline: Some(baseline.into()),
        ..Variant::default()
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
