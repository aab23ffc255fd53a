//! What a checkpoint remembers of its run's other files, which carry no checksum of their own.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::files::Fingerprint;

use super::claim::check_settings;
use super::{CONFIG, Run, TOKENIZER};
use crate::Settings;

/// The settings that decide what weights compute. Which maps are shown is the user's choice.
fn is_binding(key: &str) -> bool {
    (key.starts_with("model.") && key != "model.maps") || key == "text.input"
}

#[derive(Serialize, Deserialize)]
pub struct Identity {
    settings: Settings,
    tokenizer: String,
}

impl Run {
    /// Paths are left out, so that a checkpoint's bytes do not depend on where anything is.
    pub(crate) fn identity(&self) -> Result<Identity> {
        let path = self.folder.join(TOKENIZER);
        let read = || {
            let text = std::fs::read_to_string(&path)?;
            let mut json: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            json.sort_all_objects();
            anyhow::Ok(Fingerprint::default().add(json["model"].to_string()).hex())
        };
        let tokenizer = read().with_context(|| path.display().to_string())?;
        Ok(Identity { settings: self.settings.clone().apart_from_the_machine(), tokenizer })
    }
}

impl Identity {
    pub fn check_resumed(&self, run: &Run) -> Result<()> {
        check_settings(&run.folder, &self.settings, &run.identity()?.settings)
    }

    pub fn check_loaded(&self, run: &Run) -> Result<()> {
        let now = run.identity()?;
        for (key, was, now) in self.settings.differences(&now.settings)? {
            ensure!(
                !is_binding(&key),
                "{}: `{key}` is {now}, but the weights were trained with {was}; restore that",
                run.folder.join(CONFIG).display()
            );
        }
        ensure!(
            self.tokenizer == now.tokenizer,
            "{} is not the one that the run was trained with; restore it from a copy",
            run.folder.join(TOKENIZER).display()
        );
        Ok(())
    }
}
