//! A run as a small folder to share.

mod model_card;
mod peft;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vcr_data::files::write_atomically;
use vcr_models::ModelConfig;

use crate::Run;
use crate::backend::Host;
use crate::inputs::Sources;
use crate::run::{BEST, CONFIG, INPUTS, METRICS, TOKENIZER};

impl Run {
    /// Writes the best checkpoint to a new or empty folder, with a model card and without the
    /// optimiser's state or any local path. That folder opens as a run. LoRA adapters are also
    /// written as PEFT saves them.
    pub fn export(&self, out: &Path) -> Result<()> {
        ensure!(
            !out.exists() || out.read_dir().is_ok_and(|mut entries| entries.next().is_none()),
            "{} exists; name a new or empty folder",
            out.display()
        );
        self.check_has_best()?;
        // Loading refuses a run that its recipient could not use.
        let trained = if self.inputs.custom_backbone {
            None
        } else {
            Some(self.load::<Host>(&Default::default())?)
        };
        let shared = self.without_local_paths();
        for name in shared.local_models() {
            warning!("the run needs the local model {name}, which is not exported; share it too");
        }
        let mut files = vec![
            (PathBuf::from("README.md"), model_card::write(self, &shared)?.into_bytes()),
            (INPUTS.into(), shared.inputs.to_json()?.into_bytes()),
        ];
        for name in [METRICS, TOKENIZER, BEST] {
            let path = self.folder.join(name);
            let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
            files.push((name.into(), bytes));
        }
        if let (Some(trained), ModelConfig::Smolvlm(_)) = (&trained, &self.settings.model) {
            files.extend(shared.peft_files(&trained.networks)?);
        }
        // Last, since it marks the folder as a run.
        files.push((CONFIG.into(), toml::to_string(&shared.settings)?.into_bytes()));
        for (name, bytes) in files {
            write_atomically(&out.join(name), |file| file.write_all(&bytes))?;
        }
        Ok(())
    }

    /// A local model keeps only its last name, and is then looked for in the working directory.
    fn without_local_paths(&self) -> Self {
        let mut run = self.clone();
        (run.inputs.data, run.inputs.features) = (PathBuf::new(), "features".into());
        let Sources { encoders, frozen, tokenizer, start } = &mut run.inputs.sources;
        let inputs = encoders.iter_mut().chain([frozen, tokenizer, start].into_iter().flatten());
        let crate::Settings { objects, text, train, .. } = &mut run.settings;
        let settings = [&mut objects.encoder, &mut text.model, &mut train.init];
        for name in inputs.map(|input| &mut input.name).chain(settings) {
            let path = Path::new(name);
            if path.is_absolute() {
                *name = format!("./{}", path.file_name().unwrap_or_default().display());
            }
        }
        run
    }

    /// The models that an exported run reads from the working directory.
    pub(super) fn local_models(&self) -> Vec<&str> {
        let Sources { encoders, frozen, .. } = &self.inputs.sources;
        let mut names = Vec::from_iter(encoders.iter().chain(frozen).map(|input| &*input.name));
        names.retain(|name| name.starts_with("./"));
        names.dedup();
        names
    }
}
