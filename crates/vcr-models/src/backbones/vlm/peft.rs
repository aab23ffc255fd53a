//! What was trained, as PEFT saves it.

use std::collections::BTreeMap;

use burn::prelude::*;
use serde_json::{Value, json};

use super::Vlm;
use crate::layers::lora;

impl<B: Backend> Vlm<B> {
    /// What PEFT keeps in `adapter_config.json`, apart from the base model's name, and in
    /// `adapter_model.safetensors`.
    pub fn to_peft(&self) -> (Value, BTreeMap<String, TensorData>) {
        let targets = lora::target_modules(self.adapters.iter().flatten());
        let mut config = json!({
            "peft_type": "LORA",
            "r": self.config.rank,
            "lora_alpha": self.config.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,
            "inference_mode": true,
            "auto_mapping": {
                "base_model_class": self.frozen.family.class, "parent_library": "transformers",
            },
        });
        let mut tensors = lora::in_peft_layout(self.adapters.iter().flatten());
        if let Some(tower) = &self.tower {
            let (adapted, whole) = tower.peft_modules();
            config["target_modules"] = format!("{targets}|{adapted}").into();
            config["rank_pattern"] = json!({adapted: self.config.tower_rank});
            config["modules_to_save"] = json!(whole);
            tensors.extend(tower.in_peft_layout());
        }
        (config, tensors)
    }
}
