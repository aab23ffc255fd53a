//! Older formats of the run folder. They are brought up to date as they are read, and their files
//! stay as they are.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vcr_data::{BoxOrigin, DefaultBoxes, Split, Vocabulary};
use vcr_models::ModelConfig;
use vcr_models::vlm::VlmConfig;

use super::{CONFIG, Inputs, Run};
use crate::Settings;
use crate::settings::{Align, ObjectSettings};

/// Versions 1 and 2 have not recorded what kind of data they saw. Their dataset shows it, and where
/// that is gone, a run without rationales has most likely seen a plain one without objects.
pub fn inputs(mut inputs: Inputs, settings: &Settings) -> Inputs {
    if inputs.details.is_some() || inputs.boxes.is_some() {
        return inputs;
    }
    let has_data = inputs.data.is_dir();
    inputs.has_tags = !inputs.answers_only;
    if has_data && !Split::is_plain_file(&inputs.data, "val") {
        inputs.boxes = Some(BoxOrigin::Annotated);
        inputs.is_generated = Split::is_generated(&inputs.data, "val");
    } else if has_data
        && let Ok((val, _)) = Split::read_leniently_with(&inputs.data, "val", &DefaultBoxes::Grid)
    {
        (inputs.boxes, inputs.has_tags) = (Some(val.box_origin()), val.has_tags());
    } else {
        inputs.boxes = inputs.answers_only.then_some(BoxOrigin::Grid);
        inputs.is_generated =
            !inputs.answers_only && settings.objects.encoder == ObjectSettings::PIXELS;
    }
    inputs
}

/// A preset as the release of version 2 had it. Its studies have not recorded theirs.
pub fn preset_of_version_2(mut preset: Settings) -> Settings {
    (preset.train.use_explanations, preset.train.writing_weight) = (false, 0.0);
    if preset.preset == "scenes-uniter" {
        preset.align.similarity = Align::Dot;
    }
    match &mut preset.model {
        ModelConfig::Siglip(head) => (head.gated, preset.align.lambda) = (false, 1.0),
        ModelConfig::Vlm(model) => {
            let maps = match &*preset.preset {
                "smolvlm-256m" => [[14, 3], [15, 7], [16, 1], [23, 2]],
                _ => [[14, 7], [10, 1], [17, 3], [18, 4]],
            };
            *model = VlmConfig { maps: maps.into(), ..VlmConfig::default() };
        }
        _ => {}
    }
    preset
}

/// The `given` settings for resuming the run in `folder`. Where their preset has changed since version
/// 2, and the run has the old value, it keeps that. So the command that began it still resumes it.
pub fn settings_to_resume(mut given: Settings, folder: &Path) -> Result<Settings> {
    let (Ok(stored), Ok(today)) =
        (Settings::read(&folder.join(CONFIG)), Settings::preset(&given.preset))
    else {
        return Ok(given);
    };
    let of_preset = preset_of_version_2(today.clone()).differences(&today)?;
    for change in stored.differences(&given)?.into_iter().filter(|own| of_preset.contains(own)) {
        given = given.with_value(&change.0, change.1)?;
    }
    Ok(given)
}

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
        if let Some(file) = file.filter(|_| self.inputs.artifacts.tokenizer.is_none()) {
            let is_same = Vocabulary::read(file)? == Vocabulary::read(&self.tokenizer())?;
            ensure!(is_same, "{} is another tokeniser than its own", file.display());
        }
        Ok(())
    }
}
