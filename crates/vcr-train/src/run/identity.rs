//! What a checkpoint remembers of all that gives its weights their meaning.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::files::Fingerprint;

use super::{CONFIG, Run};
use crate::Settings;
use crate::settings::{Binds, binds};

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// Without paths, so that a checkpoint's bytes do not depend on where anything is.
    settings: Settings,
    /// A digest of the tokeniser's tokens.
    tokenizer: String,
    /// A digest of its tokens and its rules, if the checkpoint has recorded that.
    whole_tokenizer: Option<String>,
    /// A digest of the frozen weights, which the checkpoint leaves out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    frozen: Option<String>,
}

impl Identity {
    pub fn of(run: &Run, frozen: Option<String>) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(run.tokenizer())?)?);
        let mut json = serde_json::Value::Null;
        if run.has_tokenizer() {
            json = read().with_context(|| run.tokenizer().display().to_string())?;
        }
        json.sort_all_objects();
        let digest = |json: &serde_json::Value| Fingerprint::default().add(json.to_string()).hex();
        Ok(Self {
            settings: run.settings.clone().apart_from_the_machine(),
            tokenizer: digest(&json["model"]),
            whole_tokenizer: Some(digest(&json)),
            frozen,
        })
    }

    /// For training on from these weights. `frozen` is the digest of the model as it is built now.
    pub fn check_resumed(&self, run: &Run, frozen: Option<String>) -> Result<()> {
        let now = Self::of(run, frozen)?;
        check_resumable(&run.folder, &self.settings, &now.settings)?;
        self.check_digests(&now, run)
    }

    /// For any other use of them.
    pub fn check_loaded(&self, run: &Run, frozen: Option<String>) -> Result<()> {
        let (now, config) = (Self::of(run, frozen)?, run.folder.join(CONFIG));
        for (key, was, now) in self.settings.differences(&now.settings)? {
            let change = format!(
                "{}: `{key}` is {now}, but the weights were trained with {was}",
                config.display()
            );
            ensure!(binds(&key) < Binds::Outputs, "{change}; restore that");
            if binds(&key) > Binds::Extent {
                warning!("{change}");
            }
        }
        self.check_digests(&now, run)
    }

    fn check_digests(&self, now: &Self, run: &Run) -> Result<()> {
        let has_same_rules =
            self.whole_tokenizer.is_none() || self.whole_tokenizer == now.whole_tokenizer;
        ensure!(
            !run.has_tokenizer() || (self.tokenizer == now.tokenizer && has_same_rules),
            "{} is not the one that the run was trained with; restore it from a copy",
            run.tokenizer().display()
        );
        ensure!(
            self.frozen == now.frozen,
            "the backbone's frozen weights are not those that {} was trained with; load them from the same files",
            run.folder.display()
        );
        Ok(())
    }
}

pub fn check_resumable(folder: &Path, earlier: &Settings, now: &Settings) -> Result<()> {
    let changes: Vec<_> = (earlier.differences(now)?.into_iter())
        .filter(|(key, ..)| binds(key) > Binds::Extent)
        .map(|(key, was, now)| format!("`{key}` was {was} and is now {now}"))
        .collect();
    ensure!(
        changes.is_empty(),
        "cannot resume {}: {}; restore that, or name a new folder",
        folder.display(),
        changes.join(", ")
    );
    Ok(())
}
