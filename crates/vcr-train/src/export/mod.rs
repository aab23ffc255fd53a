//! A run as a small folder to share.

mod model_card;
mod peft;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vcr_data::BoxOrigin;
use vcr_data::files::write_atomically;
use vcr_models::ModelConfig;
use vcr_models::vlm::Tags;

use crate::Run;
use crate::backend::Host;
use crate::inputs::Artifacts;
use crate::run::{BEST, CONFIG, INPUTS, METRICS, TOKENIZER};
use crate::settings::without_folders;

impl Run {
    /// Writes the best checkpoint to a new or empty folder, with a model card and without the
    /// optimiser's state or any local path. That folder opens as a run. LoRA adapters are also
    /// written as PEFT saves them.
    /// If it was trained on tags as tokens, they are written only `with_peft`, since PEFT cannot spell those.
    pub fn export(&self, out: &Path, with_peft: bool) -> Result<()> {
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
        let mut files = Vec::new();
        if let (Some(trained), ModelConfig::Vlm(config)) = (&trained, &self.settings.model) {
            let is_plain = match config.tags {
                Tags::Names | Tags::Positions => true,
                Tags::Tokens => !self.inputs.has_tags,
                Tags::Marks => false,
            };
            if with_peft || is_plain {
                let base = self.inputs.artifacts.find(&self.settings, &trained.needs)?;
                files = shared.peft_files(&trained.networks, base.frozen_folder())?;
            } else {
                note!(
                    "there are no files for PEFT, which cannot spell this run's tags; add --peft to have them, or train with model.tags=names"
                );
            }
        }
        files.push((
            "README.md".into(),
            model_card::write(self, &shared, !files.is_empty())?.into_bytes(),
        ));
        files.push((INPUTS.into(), shared.inputs.to_json()?.into_bytes()));
        for name in [METRICS, BEST].into_iter().chain(self.has_tokenizer().then_some(TOKENIZER)) {
            let path = self.folder.join(name);
            let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
            files.push((name.into(), bytes));
        }
        // Last, since it marks the folder as a run.
        files.push((CONFIG.into(), toml::to_string(&shared.settings)?.into_bytes()));
        write_folder(out, &files)
            .with_context(|| format!("cannot write {}; name a new or empty folder", out.display()))
    }

    /// A local model keeps only its last name, and is then looked for in the working directory.
    fn without_local_paths(&self) -> Self {
        let mut run = self.clone();
        (run.inputs.data, run.inputs.features) = (PathBuf::new(), "features".into());
        run.inputs.published = None;
        let Artifacts { encoders, frozen, tokenizer, start } = &mut run.inputs.artifacts;
        let inputs = encoders.iter_mut().chain([frozen, tokenizer, start].into_iter().flatten());
        let crate::Settings { objects, text, train, .. } = &mut run.settings;
        let settings = [&mut objects.encoder, &mut text.model, &mut train.init];
        let detector = match &mut run.inputs.boxes {
            Some(BoxOrigin::Detected(detector)) => Some(&mut detector.model),
            _ => None,
        };
        for name in inputs.map(|input| &mut input.name).chain(settings).chain(detector) {
            *name = without_folders(name);
        }
        run
    }

    /// The models that an exported run reads from the working directory.
    pub(super) fn local_models(&self) -> Vec<&str> {
        let Artifacts { encoders, frozen, .. } = &self.inputs.artifacts;
        let mut names = Vec::from_iter(encoders.iter().chain(frozen).map(|input| &*input.name));
        names.retain(|name| name.starts_with("./"));
        names.dedup();
        names
    }
}

/// A new folder appears whole. An empty one may be a mount or the working directory, so it is
/// filled in place, by whoever first makes its hidden part.
fn write_folder(out: &Path, files: &[(PathBuf, Vec<u8>)]) -> Result<()> {
    let write = |folder: &Path| {
        files.iter().try_for_each(|(name, bytes)| {
            write_atomically(&folder.join(name), |file| file.write_all(bytes))
        })
    };
    if out.exists() {
        let claim = out.join(".partial-export");
        std::fs::create_dir(&claim)?;
        let written = if out.read_dir()?.count() == 1 {
            write(out).map_err(Into::into)
        } else {
            Err(anyhow::anyhow!("it is not empty"))
        };
        std::fs::remove_dir(claim)?;
        return written;
    }
    let parent = std::path::absolute(out)?.parent().context("it has no parent")?.to_owned();
    std::fs::create_dir_all(&parent)?;
    let partial = tempfile::Builder::new().prefix(".partial-").tempdir_in(parent)?;
    write(&partial.path().join("export"))?;
    Ok(std::fs::rename(partial.path().join("export"), out)?)
}
