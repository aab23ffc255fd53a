//! What each setting decides, and how two sets of settings differ.

use anyhow::Result;
use toml::{Table, Value};

use super::{Settings, leaves};

/// What a change of a setting changes. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Binds {
    /// How a run fits its machine.
    Machine,
    /// How long it trains and in which numbers, which a resumed run may change.
    Extent,
    /// Which weights it ends with.
    Training,
    /// What trained weights compute.
    Outputs,
    /// Which weights there are, so that not even a new run can start from the old ones.
    Weights,
}

pub fn binds(key: &str) -> Binds {
    match key.split_once('.').unwrap_or_default() {
        ("train", "loss_scale" | "nccl" | "gradient_checkpointing")
        | ("train", "checkpoint_steps" | "checkpoint_minutes")
        | ("train", "micro_batch" | "micro_tokens" | "fit_micro_batch")
        | ("text", "store_features") => Binds::Machine,
        ("train", "epochs" | "steps" | "patience" | "precision") => Binds::Extent,
        ("model", "maps" | "beams" | "length_penalty") => Binds::Training,
        ("model", name) if name.ends_with("dropout") || name.ends_with("loss") => Binds::Outputs,
        ("objects", _) | ("text", "max_pieces") => Binds::Outputs,
        ("model", _) | ("text", "input") | ("train", "share_networks") => Binds::Weights,
        _ => Binds::Training,
    }
}

impl Settings {
    /// Without the paths, and without the settings that decide nothing about the weights.
    pub(crate) fn apart_from_the_machine(mut self) -> Self {
        let Self { objects, text, train, .. } = &mut self;
        (objects.encoder, text.model, train.init) = Default::default();
        (train.checkpoint_steps, train.checkpoint_minutes) = Default::default();
        (train.epochs, train.steps, train.patience) = Default::default();
        self
    }

    /// Each setting that differs, with its value here and in `other`.
    pub(crate) fn differences(&self, other: &Self) -> Result<Vec<(String, Value, Value)>> {
        let theirs: Table = leaves(Table::try_from(other)?).into_iter().collect();
        let differing = leaves(Table::try_from(self)?).into_iter().filter_map(|(key, value)| {
            let other = theirs.get(&key).filter(|&other| *other != value)?.clone();
            Some((key, value, other))
        });
        Ok(differing.filter(|(key, ..)| key != "format_version").collect())
    }
}

/// The nearest key if one is near, and else those of the same section.
pub(super) fn suggestion(table: Table, wrong: &str) -> String {
    let mut keys: Vec<_> =
        leaves(table).into_iter().map(|leaf| leaf.0).filter(|key| key.contains('.')).collect();
    let (section, name) = wrong.split_once('.').unwrap_or(("", wrong));
    let distance = |key: &String| {
        let (own_section, own_name) = key.split_once('.').unwrap_or_default();
        [(own_name, name), (own_section, section)].map(|(a, b)| strsim::osa_distance(a, b))
    };
    let is_near = |key: &&String| distance(key)[0] <= name.len().min(9) / 3;
    if let Some(nearest) = keys.iter().filter(is_near).min_by_key(|key| distance(key)) {
        return format!("did you mean `{nearest}`?");
    }
    if keys.iter().any(|key| distance(key)[1] == 0) {
        keys.retain(|key| distance(key)[1] == 0);
    }
    format!("choose from {}", keys.join(", "))
}
