//! The built-in presets. One may name another as its `preset`, and change some of its settings.

use anyhow::{Context, Result};
use toml::{Table, Value};

use super::{FORMAT_VERSION, Settings};

macro_rules! presets {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

#[rustfmt::skip]
const PRESETS: &[(&str, &str)] = presets![
    "scenes-vanilla", "scenes-uniter", "scenes-villa", "scenes-vl-bert", "scenes-tab-vcr", "scenes-r2c",
    "vanilla", "uniter", "villa", "vl-bert", "tab-vcr", "r2c", "siglip", "smolvlm", "smolvlm-256m",
    "qwen3-vl-2b", "qwen3-vl-4b", "qwen3-vl-8b",
    "paper-vanilla", "paper-uniter", "paper-villa", "paper-vl-bert", "paper-tab-vcr", "paper-r2c",
    "paper-uniter-large", "paper-villa-large", "paper-vl-bert-large",
];

/// The names that [`Settings::preset`] knows.
pub fn preset_names() -> Vec<&'static str> {
    PRESETS.iter().map(|preset| preset.0).collect()
}

/// Each name with the comment that its file begins with.
pub(crate) fn preset_summaries() -> impl Iterator<Item = (&'static str, &'static str)> {
    let summary = |text: &'static str| text.lines().next()?.strip_prefix("# ");
    PRESETS.iter().map(move |&(name, text)| (name, summary(text).unwrap_or_default()))
}

impl Settings {
    /// A built-in preset.
    pub fn preset(name: &str) -> Result<Self> {
        let mut table = table_of(name)?;
        table.insert("format_version".into(), FORMAT_VERSION.into());
        table.insert("preset".into(), name.into());
        let mut settings: Self = table.try_into()?;
        // The setting's own default is for stored runs, which were trained without.
        settings.train.use_explanations = true;
        Ok(settings)
    }
}

fn table_of(name: &str) -> Result<Table> {
    let (_, text) = (PRESETS.iter().find(|preset| preset.0 == name)).with_context(|| {
        format!("unknown preset `{name}`; choose from {}", preset_names().join(", "))
    })?;
    let mut own: Table = text.parse()?;
    let Some(Value::String(base)) = own.remove("preset") else { return Ok(own) };
    let mut table = table_of(&base)?;
    for (section, changes) in own {
        match (table.get_mut(&section), changes) {
            (Some(Value::Table(known)), Value::Table(changes)) => known.extend(changes),
            (_, changes) => _ = table.insert(section, changes),
        }
    }
    Ok(table)
}
