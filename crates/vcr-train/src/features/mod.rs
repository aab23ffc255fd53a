//! From a dataset folder to examples: checking it, and computing the features that are missing.

mod checked;
mod encoders;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use burn::prelude::Backend;
use rayon::prelude::*;
use vcr_data::batch::{Examples, TextEncoding, region_entry};
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Split, Task};

use crate::Settings;
use crate::progress::Progress;
pub(crate) use checked::CheckedSplit;
pub(crate) use encoders::{BERT_FILES, EncoderId, Encoders, text_encoding, vocabulary};

/// Decoded stills take 6 MB each.
const IMAGES_PER_PASS: usize = 16;
const WORD_ENTRIES_PER_PASS: usize = 64;

/// Computes the frozen features of every split in `data`, under the folder `features`, and
/// returns the stores. Finished work is kept, so an interrupted call can be repeated.
pub fn prepare<B: Backend>(
    data: &Path,
    features: &Path,
    settings: &Settings,
    device: &B::Device,
) -> Result<Vec<PathBuf>> {
    settings.validate()?;
    let splits = Split::names_in(data)?
        .into_iter()
        .map(|name| Ok(Split::read(data, name)?))
        .collect::<Result<Vec<_>>>()?;
    let splits = splits
        .into_iter()
        .map(|split| CheckedSplit::new(split, features))
        .collect::<Result<Vec<_>>>()?;
    let encoders = Encoders::<B>::load(settings, device)?;
    let features = Features { folder: features, encoders: &encoders };
    let mut stores = Vec::new();
    for split in &splits {
        stores.push(features.regions(split)?);
        // Rationales are stored under the correct answer, so only labelled splits have any.
        if split.split.labels().is_ok() {
            stores.extend(features.words(&split.split)?);
        }
    }
    Ok(stores.iter().map(|store| features.folder.join(store.manifest().folder_name())).collect())
}

/// A folder of stores, and the encoders that fill them.
pub(crate) struct Features<'a, B: Backend> {
    pub folder: &'a Path,
    pub encoders: &'a Encoders<B>,
}

impl<B: Backend> Features<'_, B> {
    /// Examples of a labelled split, with any word features.
    pub fn labelled(
        &self,
        split: CheckedSplit,
        text: Arc<TextEncoding>,
        settings: &Settings,
    ) -> Result<Examples> {
        let examples = self.without_words(split, text, settings)?;
        Ok(match self.words(examples.split())? {
            Some(words) => examples.with_word_features(words),
            None => examples,
        })
    }

    /// Examples whose word features, if the model has any, the caller computes.
    pub fn without_words(
        &self,
        split: CheckedSplit,
        text: Arc<TextEncoding>,
        settings: &Settings,
    ) -> Result<Examples> {
        let regions = self.regions(&split)?;
        Ok(Examples::new(split.split, text, regions).with_max_objects(settings.objects.max_objects))
    }

    fn regions(&self, CheckedSplit { split, images }: &CheckedSplit) -> Result<FeatureStore> {
        let (id, encoder) = &self.encoders.regions;
        let manifest = Manifest::new(
            "regions",
            split.image_count(),
            Examples::region_store_width(encoder.width()),
        )
        .with_encoder(&id.name, &id.fingerprint)
        .with_data(images);
        self.open_filled(&manifest, split, "images", IMAGES_PER_PASS, |range| {
            let images = range
                .into_par_iter()
                .map(|image| split.load_image(image))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(images
                .iter()
                .zip(encoder.encode(&images))
                .map(|(image, rows)| region_entry(image, &rows))
                .collect())
        })
    }

    fn words(&self, split: &Split) -> Result<Option<FeatureStore>> {
        let Some((id, encoder)) = &self.encoders.words else { return Ok(None) };
        let labels = split.labels()?;
        let manifest = Manifest::new("words", 2 * labels.len(), encoder.width())
            .with_encoder(&id.name, &id.fingerprint)
            .with_data(&split.text_fingerprint());
        let task =
            |entry: usize| [Task::Answer, Task::Rationale(labels[entry / 2].answer)][entry % 2];
        let store = self.open_filled(&manifest, split, "tasks", WORD_ENTRIES_PER_PASS, |range| {
            let asked: Vec<_> = range.map(|entry| (entry / 2, task(entry))).collect();
            Ok(encoders::word_entries(encoder, split, &asked))
        });
        store.map(Some)
    }

    fn open_filled(
        &self,
        manifest: &Manifest,
        split: &Split,
        unit: &'static str,
        per_pass: usize,
        compute: impl Fn(Range<usize>) -> Result<Vec<Vec<f16>>>,
    ) -> Result<FeatureStore> {
        let folder = self.folder.join(manifest.folder_name());
        let missing = FeatureStore::missing_entries(&folder, manifest)?;
        if missing > 0 {
            let progress =
                Progress::new(format!("{} of {}", manifest.content, split.name()), missing, unit);
            FeatureStore::fill(&folder, manifest, |shard| {
                let mut entries = Vec::new();
                for start in shard.clone().step_by(per_pass) {
                    let pass = start..shard.end.min(start + per_pass);
                    entries.extend(compute(pass.clone())?);
                    progress.advance(pass.len());
                }
                anyhow::Ok(entries)
            })?;
            progress.finish();
        }
        Ok(FeatureStore::open(&folder, manifest)?)
    }
}
