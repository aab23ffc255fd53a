//! One run of a study, and whether the runs that are there belong to it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::files::write_atomically;

use super::data::StudyData;
use super::plan::{Config, Plan};
use super::record::{lock, subfolders};
use crate::evaluation::reasoning::QuestionReasoning;
use crate::inputs::{Artifacts, CheckedSplit, data_digest};
use crate::settings::{Binds, FIT, binds};
use crate::training::Start;
use crate::{Evaluation, Run, Settings, Training};

pub struct Job<'a> {
    pub folder: PathBuf,
    settings: Settings,
    dataset: &'a StudyData,
    pinned: &'a Artifacts,
    /// Written last, so it marks the run as finished.
    verdicts: PathBuf,
    reasoning: Option<PathBuf>,
}

impl<'a> Job<'a> {
    pub fn new(dataset: &'a StudyData, plan: &Plan, config: usize, seed: u32) -> Self {
        let (pinned, folder) =
            (&dataset.pinned[config], dataset.folders[config].join(format!("seed-{seed}")));
        let config = &plan.configs[config];
        let mut settings = config.settings.clone();
        settings.train.seed = seed.into();
        let has_verdicts =
            |stamp: &&String| folder.join(format!("verdicts-{stamp}.jsonl")).exists();
        let stamp = Some(&dataset.older_stamp).filter(has_verdicts).unwrap_or(&dataset.stamp);
        let verdicts = folder.join(format!("verdicts-{stamp}.jsonl"));
        let reasoning =
            dataset.tests_faithfulness.then(|| folder.join(format!("reasoning-{stamp}.json")));
        Self { folder, settings, dataset, pinned, verdicts, reasoning }
    }

    pub fn is_finished(&self) -> bool {
        self.verdicts.exists()
            && self.reasoning.iter().all(|file| file.exists())
            && Run::open(&self.folder).is_ok()
    }

    /// Waits for any other process that has this run, and returns whether there was work left.
    pub fn run<B: AutodiffBackend>(&self, device: &B::Device) -> Result<bool> {
        let _lock =
            lock(&self.folder.with_file_name(format!(".lock-{}", self.settings.train.seed)))?;
        if self.is_finished() {
            return Ok(false);
        }
        self.train_and_score::<B>(device).map(|()| true)
    }

    fn train_and_score<B: AutodiffBackend>(&self, device: &B::Device) -> Result<()> {
        let source = &self.dataset.source;
        // A finished run may lack only its measures of reasoning, and have lost its latest checkpoint.
        let run = match Run::open(&self.folder) {
            Ok(run) if self.verdicts.exists() && run.best().exists() => run,
            _ => {
                let mut training =
                    Training::<B>::new(&source.data, &self.folder, self.settings.clone(), device);
                training.pinned = self.pinned.clone();
                training.with_features(&source.features).with_resume(true).run()?
            }
        };
        let trained = run.load::<B::InnerBackend>(device)?;
        let loader = trained.labelled(source)?;
        let evaluation = trained.evaluate_and_explain(&loader, trained.learnt_writing())?;
        if let Some(path) = &self.reasoning {
            let questions = trained.reasoning(source, &loader, &evaluation)?;
            write_atomically(path, |file| Ok(serde_json::to_writer(file, &questions)?))?;
        }
        evaluation.write(&self.verdicts)
    }

    pub fn evaluation(&self) -> Result<Evaluation> {
        Evaluation::read(&self.verdicts, &self.dataset.split)
    }

    /// Each question's measures of reasoning; none unless the study asks for them.
    pub fn reasoning(&self) -> Result<Vec<QuestionReasoning>> {
        let Some(path) = &self.reasoning else { return Ok(Vec::new()) };
        let questions =
            std::fs::read(path).ok().and_then(|json| serde_json::from_slice::<Vec<_>>(&json).ok());
        (questions.filter(|all| all.len() == self.dataset.split.records().len()))
            .with_context(|| format!("{} is damaged; delete it to have it rebuilt", path.display()))
    }
}

/// Where the runs of `config` are in `out`: under its own name, or else under any other that has
/// runs with its settings.
pub fn folder_of(out: &Path, config: &Config, plan: &Plan) -> PathBuf {
    let (runs, is_same) = (out.join("runs"), |run: Run| {
        let differences = run.settings().differences(&config.settings);
        differences.is_ok_and(|all| all.iter().all(|(key, ..)| key == "train.seed" || key == FIT))
    });
    let own = runs.join(&config.folder);
    let is_planned =
        |folder: &PathBuf| plan.configs.iter().any(|other| folder.ends_with(&other.folder));
    let mut others = subfolders(&runs).filter(|folder| !own.exists() && !is_planned(folder));
    let found = others.find(|folder| {
        subfolders(folder).find_map(|seed| Run::open(seed).ok()).is_some_and(is_same)
    });
    found.unwrap_or(own)
}

/// Refuses any stored run of `config` that the study would not train the same way now, since it
/// would share a row with the others. Returns the artifacts that further seeds are pinned to.
pub fn check_stored(
    folder: &Path,
    config: &Config,
    [train, val]: [&CheckedSplit; 2],
    features: &Path,
) -> Result<Artifacts> {
    let mut runs: Vec<_> = subfolders(folder).filter_map(|seed| Run::open(seed).ok()).collect();
    runs.retain(|run| run.latest().exists() || run.best().exists());
    let Some(pinned) = runs.first().map(|run| run.inputs.artifacts.clone()) else {
        return Ok(Artifacts::default());
    };
    let settings = &config.settings;
    let splits = settings.splits().map(|name| if name == "train" { train } else { val });
    // Finished runs can be reported without the files that they were made from.
    let data =
        splits.map(|split| data_digest(split, features, settings, &settings.model.needs()).ok());
    let start =
        Start::new(settings, &settings.model.needs(), false, &pinned).inspect_err(|error| {
            warning!("cannot compare the stored runs with their inputs: {error:#}")
        });

    let check = |run: &Run| {
        for (key, stored, planned) in run.settings().differences(settings)? {
            ensure!(
                key == "train.seed" || binds(&key) == Binds::Machine,
                "its `{key}` is {stored}, and the study's is {planned}"
            );
        }
        run.state()?.check_is_within(settings)?;
        if let [Some(train), Some(val)] = data.clone() {
            run.inputs.check_data(&[train, val])?;
        }
        let Ok(start) = &start else { return Ok(()) };
        run.inputs.artifacts.check_same(&start.artifacts)?;
        run.check_unrecorded_tokenizer(start.tokenizer.as_deref())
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
