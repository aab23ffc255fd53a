//! A run's LoRA adapters, as PEFT saves them.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use vcr_models::Model;

use crate::Run;
use crate::backend::Host;
use crate::run::Networks;

/// `AutoTokenizer` and `AutoProcessor` look for the base model's beside the adapters.
const PROCESSOR_FILES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
];

impl Run {
    /// With a network for each task, the files are in the folders `answer` and `rationale`.
    pub(super) fn peft_files(
        &self,
        networks: &Networks<Model<Host>>,
        base: &Path,
    ) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let mut files = Vec::new();
        for name in PROCESSOR_FILES.into_iter().filter(|name| base.join(name).exists()) {
            files.push((name.into(), std::fs::read(base.join(name))?));
        }
        for (task, network) in networks.named() {
            let Model::Vlm(network) = network else { bail!("the run has another backbone") };
            let (mut config, tensors) = network.to_peft();
            if let Some(base) = &self.inputs.artifacts.frozen {
                config["base_model_name_or_path"] = base.hub_name().unwrap_or(&base.name).into();
                config["revision"] = base.revision.clone().into();
            }
            let views = tensors.iter().map(|(name, data)| {
                Ok((name, TensorView::new(Dtype::F32, data.shape.to_vec(), data.as_bytes())?))
            });
            let format = [("format".into(), "pt".into())].into();
            let weights = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(format))?;
            let is_only = task == "shared" || self.inputs.answers_only;
            let folder = Path::new(if is_only { "" } else { task });
            files.push((folder.join("adapter_model.safetensors"), weights));
            files.push((folder.join("adapter_config.json"), serde_json::to_vec_pretty(&config)?));
        }
        Ok(files)
    }
}
