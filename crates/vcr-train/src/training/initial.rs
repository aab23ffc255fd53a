//! The weights that a built-in backbone starts from.

use std::sync::Once;

use anyhow::{Result, ensure};
use burn::prelude::Backend;
use vcr_data::batch::InputShape;
use vcr_models::{Loaded, Model, ModelConfig};

use crate::features::BERT_FILES;
use crate::{Settings, hub};

pub struct Initial {
    settings: Settings,
    /// A checkpoint is about to replace the weights, so their first source may be gone.
    is_resumed: bool,
    reported: Once,
}

impl Initial {
    pub fn new(settings: &Settings, is_resumed: bool) -> Self {
        Self { settings: settings.clone(), is_resumed, reported: Once::new() }
    }

    pub fn build<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Model<B>> {
        let Settings { model, text, train, .. } = &self.settings;
        if !self.is_resumed && !train.init.is_empty() {
            let (model, loaded) = model.init_from_checkpoint(train.init.as_ref(), shape, device)?;
            ensure!(
                train.epochs > 0 || loaded.missing.is_empty(),
                "{}: these tensors are missing, so the model would be partly untrained: {}; train it, or name a fine-tuned checkpoint",
                train.init,
                loaded.missing.join(", ")
            );
            self.reported.call_once(|| self.report(loaded));
            return Ok(model);
        }
        Ok(match !self.is_resumed && text.pretrained_weights {
            true => model.init_from_bert(&hub::locate(&text.model, &BERT_FILES)?, shape, device)?,
            false => model.init(shape, device)?,
        })
    }

    fn report(&self, Loaded { missing, unused, notes, .. }: Loaded) {
        let Settings { model, objects, train, .. } = &self.settings;
        eprintln!(
            "starting from {}: {} tensors missing, {} unused",
            train.init,
            missing.len(),
            unused.len()
        );
        missing.iter().for_each(|name| eprintln!("  missing, so random: {name}"));
        unused.iter().for_each(|name| eprintln!("  unused: {name}"));
        notes.iter().for_each(|note| eprintln!("  {note}"));
        let mismatch = match model {
            ModelConfig::Uniter(config) => {
                (config.tag_grounding || config.mark_regions || objects.imported().is_none()).then_some(
                    "the published checkpoints know UNITER's own features and no tag grounding, as in the preset `paper-uniter`",
                )
            }
            _ => (objects.encoder != train.init)
                .then_some("the features come from `objects.encoder`, and not from any CNN in this file"),
        };
        mismatch.iter().for_each(|mismatch| eprintln!("warning: {mismatch}"));
    }
}
