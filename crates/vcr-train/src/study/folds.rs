//! Cross-validation: train and val are pooled, and dealt out into ordinary dataset folders.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use burn::prelude::Backend;
use serde_json::Value;
use vcr_data::files::{Fingerprint, link, write_atomically};
use vcr_data::{DefaultBoxes, Detections, Record, SPLITS, Split};

use super::Study;
use super::plan::Plan;
use super::record::subfolders;
use crate::Settings;
use crate::inputs::{CheckedSplit, Skip, prepare_subsets};

/// Which questions always share a fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// Those whose images' names are the same up to an @, as VCR's stills of one clip are
    Clip,
    /// Those about one image
    Image,
}

impl Group {
    pub(super) fn of(self, record: &Record) -> &str {
        if self == Self::Clip { record.clip() } else { &record.img_fn }
    }

    pub(super) fn name(self) -> &'static str {
        if self == Self::Clip { "clip" } else { "image" }
    }
}

/// The datasets of a cross-validation. Each fold is tested once; the next is val, and the others are
/// trained on.
pub struct Folds {
    /// Its val split has every question, fold by fold.
    pub pool: PathBuf,
    /// Each holds the dataset `data`.
    pub folds: Vec<PathBuf>,
}

impl Folds {
    pub fn write(study: &Study, plan: &Plan, count: usize) -> Result<Self> {
        let group = study.group;
        ensure!(
            plan.configs
                .iter()
                .all(|c| c.settings.objects.imported().is_none()
                    && c.settings.text.imported().is_none()),
            "imported features belong to the dataset's own splits, so they cannot be cross-validated; leave --folds out"
        );
        let read = |name| {
            anyhow::Ok(
                CheckedSplit::read_labelled(
                    study.data(),
                    name,
                    &study.features,
                    plan.skip(),
                    &DefaultBoxes::Folder,
                )?
                .split,
            )
        };
        let splits = [read("train")?, read("val")?];
        let records = || splits.iter().flat_map(|split| split.records());
        let fold_of = deal(records().map(|record| group.of(record)), count);
        ensure!(
            (3..=fold_of.len()).contains(&count),
            "--folds must be from 3 to the number of {}s in train and val, which is {}",
            group.name(),
            fold_of.len()
        );

        let has_unique_ids = HashSet::<_>::from_iter(records().map(|record| &record.annot_id))
            .len()
            == records().count();
        let mut lines = vec![String::new(); count];
        for split in &splits {
            split.read_fields(|question, mut fields| {
                let record = &split.records()[question];
                if !has_unique_ids {
                    let key = if split.is_plain() { "id" } else { "annot_id" };
                    fields
                        .insert(key.into(), format!("{}/{}", split.name(), record.annot_id).into());
                }
                // A question then has the same rationales in each dataset that holds its fold.
                if !record.explanations.is_empty() {
                    fields.insert("rationale_pool".into(), fold_of[group.of(record)].into());
                }
                lines[fold_of[group.of(record)]] += &format!("{}\n", Value::from(fields));
            })?;
        }
        let mut shared = BTreeSet::from([Path::new("vcr1images")]);
        let detections = Detections::file(Path::new(""));
        if splits[0].is_plain() {
            let tops = records()
                .filter_map(|record| Path::new(&record.img_fn).iter().find(|&part| part != "."));
            shared = tops.map(Path::new).chain([&*detections]).collect();
        }
        let write = |folder: &Path, splits: &[(&str, String)]| {
            for (name, text) in splits {
                let path = folder.join(format!("{name}.jsonl"));
                if !path.exists() {
                    write_atomically(&path, |file| file.write_all(text.as_bytes()))?;
                }
            }
            let link = |name: &&Path| link(&study.data().join(name), &folder.join(name));
            anyhow::Ok(
                shared.iter().filter(|name| study.data().join(name).exists()).try_for_each(link)?,
            )
        };
        // Fields that no model reads may have changed since the folds were written.
        let mut sorted = Vec::from_iter(records());
        sorted.sort_by_key(|record| fold_of[group.of(record)]);
        let prefix = format!("{count}-folds-by-{}-", group.name());
        let is_named = |root: &PathBuf| {
            root.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
        };
        let root = subfolders(&study.out).filter(is_named).find(|root| {
            write(&root.join("all"), &[]).is_ok() && holds(&root.join("all"), &sorted)
        });
        let digest = Fingerprint::default().add(lines.concat()).hex();
        let root = root.unwrap_or(study.out.join(format!("{prefix}{}", &digest[..8])));
        let folds = Self {
            pool: root.join("all"),
            folds: (0..count).map(|fold| root.join(format!("fold-{fold}"))).collect(),
        };
        write(&folds.pool, &[("val", lines.concat())])?;
        for (test, folder) in folds.folds.iter().enumerate() {
            let val = (test + 1) % count;
            let train =
                (0..count).filter(|fold| ![test, val].contains(fold)).map(|fold| &*lines[fold]);
            write(
                &folder.join("data"),
                &[
                    ("train", train.collect()),
                    ("val", lines[val].clone()),
                    ("test", lines[test].clone()),
                ],
            )?;
        }
        Ok(folds)
    }

    /// Computes each question's features once, and copies them to the folds' stores.
    pub fn prepare<B: Backend>(
        &self,
        plan: &Plan,
        features: &Path,
        device: &B::Device,
    ) -> Result<()> {
        let mut done: Vec<&Settings> = Vec::new();
        for settings in plan.configs.iter().map(|config| &config.settings) {
            let inputs = |own: &Settings| {
                (own.objects.clone(), own.text.clone(), own.train.use_explanations)
            };
            if !done.iter().any(|other| inputs(other) == inputs(settings)) {
                let read = |data: &Path, name| {
                    let split = CheckedSplit::read_labelled(
                        data,
                        name,
                        features,
                        Skip::None,
                        &DefaultBoxes::Folder,
                    )?;
                    Ok(split.with_made_rationales(settings.train.use_explanations))
                };
                let subsets = self
                    .folds
                    .iter()
                    .flat_map(|fold| SPLITS.map(|name| read(&fold.join("data"), name)));
                let (pool, subsets) =
                    (read(&self.pool, "val")?, subsets.collect::<Result<Vec<_>>>()?);
                prepare_subsets::<B>(&pool, &subsets, features, settings, device)?;
                done.push(settings);
            }
        }
        Ok(())
    }
}

/// Whether the dataset `pool` has just these questions.
fn holds(pool: &Path, records: &[&Record]) -> bool {
    let is_same = |(stored, own): (&Record, &&Record)| {
        let mut renamed = stored.clone();
        (renamed.line, renamed.annot_id) = (own.line, own.annot_id.clone());
        renamed.rationale_pool = own.rationale_pool;
        stored.annot_id.ends_with(&own.annot_id) && renamed == **own
    };
    Split::read(pool, "val").is_ok_and(|pool| {
        pool.records().len() == records.len() && pool.records().iter().zip(records).all(is_same)
    })
}

/// Each group's fold. The largest groups go first, each to the fold that is smallest so far.
fn deal<'a>(groups: impl Iterator<Item = &'a str>, folds: usize) -> HashMap<&'a str, usize> {
    let mut sizes = HashMap::<_, usize>::new();
    groups.for_each(|group| *sizes.entry(group).or_default() += 1);
    let mut groups = Vec::from_iter(sizes);
    groups.sort_by_cached_key(|&(group, size)| {
        (std::cmp::Reverse(size), Fingerprint::default().add(group).number())
    });
    let mut filled = vec![0; folds.clamp(1, groups.len())];
    let place = |(group, size)| {
        let fold = (0..filled.len()).min_by_key(|&fold| filled[fold]).expect("there is a fold");
        filled[fold] += size;
        (group, fold)
    };
    groups.into_iter().map(place).collect()
}
