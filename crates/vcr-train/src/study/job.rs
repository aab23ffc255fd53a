//! One run of a study, and whether the runs that are there belong to it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::Vocabulary;

use super::plan::Config;
use crate::inputs::{CheckedSplit, Sources, data_fingerprint};
use crate::run::MACHINE_KEYS;
use crate::training::Start;
use crate::{Run, Settings, Source, Training};

pub struct Job {
    pub folder: PathBuf,
    settings: Settings,
    /// Written last, so it marks the run as finished.
    pub verdicts: PathBuf,
}

impl Job {
    pub fn new(out: &Path, config: &Config, seed: u32, verdicts: &str) -> Self {
        let folder = out.join("runs").join(&config.folder).join(format!("seed-{seed}"));
        let mut settings = config.settings.clone();
        settings.train.seed = seed.into();
        Self { verdicts: folder.join(verdicts), folder, settings }
    }

    pub fn is_finished(&self) -> bool {
        self.verdicts.exists() && Run::open(&self.folder).is_ok()
    }

    pub fn run<B: AutodiffBackend>(
        &self,
        source: &Source,
        pinned: &Sources,
        device: &B::Device,
    ) -> Result<()> {
        let mut training =
            Training::<B>::new(&source.data, &self.folder, self.settings.clone(), device);
        training.pinned = pinned.clone();
        let run = training.with_features(&source.features).with_resume(true).run()?;
        run.load::<B::InnerBackend>(device)?.judge(source)?.write(&self.verdicts)
    }
}

/// Refuses any stored run of `config` that the study would not train the same way now, since it
/// would share a row with the others. Returns the sources that further seeds are pinned to.
pub fn check_stored(
    out: &Path,
    config: &Config,
    [train, val]: [&CheckedSplit; 2],
    features: &Path,
) -> Result<Sources> {
    let folders = out.join("runs").join(&config.folder).read_dir().into_iter().flatten().flatten();
    let mut runs: Vec<_> = folders.filter_map(|entry| Run::open(entry.path()).ok()).collect();
    runs.retain(|run| run.latest().exists() || run.best().exists());
    let Some(pinned) = runs.first().map(|run| run.inputs.sources.clone()) else {
        return Ok(Sources::default());
    };
    let settings = &config.settings;
    let first = if settings.train.epochs > 0 { train } else { val };
    // Finished runs can be reported without the files that they were made from.
    let data = [first, val].map(|split| data_fingerprint(split, features, settings).ok());
    let start =
        Start::new(settings, &settings.model.needs(), false, &pinned).inspect_err(|error| {
            warning!("cannot compare the stored runs with their inputs: {error:#}")
        });

    let check = |run: &Run| {
        for (key, stored, planned) in run.settings().differences(settings)? {
            ensure!(
                key == "train.seed" || MACHINE_KEYS.contains(&key.as_str()),
                "its `{key}` is {stored}, and the study's is {planned}"
            );
        }
        run.state()?.check_is_within(settings)?;
        if let [Some(train), Some(val)] = data.clone() {
            run.inputs.check_data(&[train, val])?;
        }
        let Ok(start) = &start else { return Ok(()) };
        run.inputs.sources.check_same(&start.sources)?;
        // Version 1 has no record of its tokeniser's source, but it has a copy.
        if let Some(file) =
            start.tokenizer.as_ref().filter(|_| run.inputs.sources.tokenizer.is_none())
        {
            let is_same = Vocabulary::read(file)? == Vocabulary::read(&run.tokenizer())?;
            ensure!(is_same, "{} is another tokeniser than its own", file.display());
        }
        Ok(())
    };
    for run in &runs {
        run.metrics()?;
        check(run).with_context(|| {
            format!(
                "{} is not what this study trains; move it away, or name a new folder",
                run.folder().display()
            )
        })?;
    }
    Ok(pinned)
}
