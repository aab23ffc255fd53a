//! Older formats of the run folder. They are brought up to date as they are read, and their files
//! stay as they are.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vcr_data::Vocabulary;

use super::Run;

/// The JSON in a checkpoint's header. Version 1 names the best weights' epoch, and not their step.
pub fn checkpoint_note(mut note: Value) -> Value {
    if let Some(state) = note.get_mut("run").filter(|state| state.is_object()) {
        let is_between_epochs = state["current"]["steps"].as_u64().unwrap_or(0) == 0;
        let is_at_best = is_between_epochs && state["best_epoch"] == state["epoch"];
        if state["best_step"].is_null() && !state["best"].is_null() && is_at_best {
            state["best_step"] = json!(state["step"]);
        }
    }
    note
}

impl Run {
    /// Version 1 does not record where its tokeniser came from, so its copy is compared with `file`.
    pub(crate) fn check_unrecorded_tokenizer(&self, file: Option<&Path>) -> Result<()> {
        if let Some(file) = file.filter(|_| self.inputs.sources.tokenizer.is_none()) {
            let is_same = Vocabulary::read(file)? == Vocabulary::read(&self.tokenizer())?;
            ensure!(is_same, "{} is another tokeniser than its own", file.display());
        }
        Ok(())
    }
}
