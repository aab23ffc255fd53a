//! One dataset of a study, with the folder of the runs on it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use vcr_data::files::Fingerprint;
use vcr_data::scenes::Scenes;
use vcr_data::{DefaultBoxes, Split};

use super::Study;
use super::job::{Job, check_stored, folder_of};
use super::plan::Plan;
use super::record::lock;
use crate::Source;
use crate::inputs::{Artifacts, CheckedSplit, Skip, refuse_overlap};
use crate::process::Progress;

/// Where a dataset is, or is to be drawn, and which seeds train on it.
#[derive(Clone)]
pub struct StudyFolders {
    pub data: PathBuf,
    pub out: PathBuf,
    pub seeds: Vec<u32>,
    pub scenes: Option<Scenes>,
}

/// A place whose data and stored runs have been checked.
pub struct StudyData {
    pub place: StudyFolders,
    /// The split that its runs are scored on.
    pub split: Split,
    pub source: Source,
    /// That split's name and a digest of the data, for the names of files.
    pub stamp: String,
    /// The same as runs of formats 1 and 2 have it.
    pub older_stamp: String,
    /// For each of the plan's configs, the folder of its seeds.
    pub folders: Vec<PathBuf>,
    /// For each, the files that its stored runs were made from.
    pub pinned: Vec<Artifacts>,
    pub tests_faithfulness: bool,
}

impl StudyData {
    pub fn open(study: &Study, plan: &Plan, place: StudyFolders, name: &str) -> Result<Self> {
        place.draw_scenes()?;
        let (features, skip) = (&study.features, plan.skip());
        let read = |name: &str| {
            CheckedSplit::read_labelled(&place.data, name, features, skip, &DefaultBoxes::Folder)
        };
        let (train, val) = (read("train")?, read("val")?);
        let other = if name == "val" { None } else { Some(read(name)?) };
        refuse_overlap(&other.as_ref().unwrap_or(&val).split, &train.split)?;
        let (mut older, mut digest) = (Fingerprint::default(), Fingerprint::default());
        for split in [&train, &val].into_iter().chain(&other) {
            older.add(split.fingerprint());
            digest.add(split.fingerprint()).add(split.details(features, false)?);
        }
        let folders =
            Vec::from_iter(plan.configs.iter().map(|config| folder_of(&place.out, config, plan)));
        let pinned = plan
            .configs
            .iter()
            .zip(&folders)
            .map(|(config, folder)| check_stored(folder, config, [&train, &val], features));
        let pinned = pinned.collect::<Result<_>>()?;
        let source = Source {
            data: place.data.clone(),
            columns: Vec::new(),
            features: features.clone(),
            split: name.into(),
            skip_invalid: skip != Skip::None,
        };
        let [stamp, older_stamp] = [digest, older].map(|digest| format!("{name}-{}", digest.hex()));
        Ok(Self {
            place,
            split: other.unwrap_or(val).with_made_rationales(plan.uses_explanations()).split,
            source,
            stamp,
            older_stamp,
            folders,
            pinned,
            tests_faithfulness: false,
        })
    }

    /// Seed by seed, so that a study cut short has every variant.
    pub fn jobs<'a>(&'a self, plan: &Plan, configs: &[usize]) -> Vec<Job<'a>> {
        let of_seed = |&seed| configs.iter().map(move |&config| Job::new(self, plan, config, seed));
        self.place.seeds.iter().flat_map(of_seed).collect()
    }
}

impl StudyFolders {
    /// The folder appears whole, and of several shards only one draws it.
    fn draw_scenes(&self) -> Result<()> {
        let Some(scenes) = self.scenes.filter(|_| !self.data.exists()) else { return Ok(()) };
        let draw = || {
            let _lock = lock(&self.out.join(".lock"))?;
            if self.data.exists() {
                return Ok(());
            }
            let partial = tempfile::Builder::new().prefix(".partial-").tempdir_in(&self.out)?;
            let progress = Progress::new(
                "drawing scenes",
                scenes.train + scenes.val + scenes.test,
                "questions",
            );
            scenes.write(&partial.path().join("data"), |done| progress.advance(done))?;
            anyhow::Ok(std::fs::rename(partial.path().join("data"), &self.data)?)
        };
        draw().with_context(|| self.data.display().to_string())
    }
}
