//! The stores that a split needs: what each holds, how large it is and how it is filled.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use indicatif::DecimalBytes;
use rayon::prelude::*;
use vcr_data::batch::Examples;
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Part, Task};
use vcr_models::encoders::ImageEncoder;

use super::encoders::{image_entries, rounded, word_rows};
use super::{Artifact, CheckedSplit, Encoders};
use crate::process::Progress;

/// Decoded stills take 6 MB each.
pub const IMAGES_PER_PASS: usize = 16;
/// A shard is computed in memory, and an image can have millions of values.
const VALUES_PER_SHARD: usize = 1 << 28;
const WORD_ENTRIES_PER_PASS: usize = 64;
const SENTENCES_PER_PASS: usize = 256;

type Compute<'a> = dyn Fn(Range<usize>) -> Result<Vec<Vec<f16>>> + 'a;

/// A store that may not exist yet.
pub struct StoreBuilder<'a> {
    pub folder: PathBuf,
    manifest: Manifest,
    pub split: &'a str,
    unit: &'static str,
    per_pass: usize,
    rows: Box<dyn Fn(usize) -> usize + 'a>,
    /// What names an entry in any subset of the split that keeps each image's questions together.
    key: Box<dyn Fn(usize) -> (&'a str, usize) + 'a>,
    compute: Box<Compute<'a>>,
}

impl<'a> StoreBuilder<'a> {
    pub fn regions<B: Backend>(
        features: &Path,
        checked: &'a CheckedSplit,
        encoders: &'a Encoders<B>,
    ) -> Result<Option<Self>> {
        let (split, Some((id, encoder))) = (&checked.split, &encoders.regions) else {
            return Ok(None);
        };
        let is_masked = encoder.needs_outlines();
        let data = if is_masked {
            checked.images_with_outlines(features)?
        } else {
            checked.images.clone()
        };
        let width = Examples::region_store_width(encoder.width());
        let manifest = Manifest::new("regions", split.image_count(), width)
            .with_encoder(&id.name, &id.store_fingerprint())
            .with_data(&data);
        Ok(Some(Self {
            folder: features.join(manifest.folder_name()),
            manifest,
            split: split.name(),
            unit: "images",
            per_pass: IMAGES_PER_PASS,
            rows: Box::new(|image| split.first_record_of(image).objects.len() + 1),
            key: Box::new(|image| (&split.first_record_of(image).annot_id, 0)),
            compute: Box::new(move |range| {
                let load = |index| checked.load_image(index, is_masked);
                let images = range.into_par_iter().map(load).collect::<Result<Vec<_>>>()?;
                let features = encoder.encode(&images);
                let sizes = images.iter().map(|image| image.regions.len() * encoder.width());
                id.check_sizes(&features, sizes)?;
                Ok(images
                    .iter()
                    .zip(features)
                    .map(|(image, rows)| encoder.entry(image, &rows))
                    .collect())
            }),
        }))
    }

    /// An input of the backbone's own.
    pub fn images(
        features: &Path,
        checked: &'a CheckedSplit,
        id: &'a Artifact,
        encoder: &'a dyn ImageEncoder,
    ) -> Self {
        let (split, [rows, width]) = (&checked.split, encoder.dims());
        let content = if encoder.tiling().is_some() { Examples::GRIDS } else { "images" };
        let mut manifest = Manifest::new(content, split.image_count(), width)
            .with_encoder(&id.name, &id.store_fingerprint())
            .with_data(&checked.images);
        manifest.entries_per_shard =
            (VALUES_PER_SHARD / (rows * width).max(1)).clamp(1, manifest.entries_per_shard);
        Self {
            folder: features.join(manifest.folder_name()),
            manifest,
            split: split.name(),
            unit: "images",
            per_pass: IMAGES_PER_PASS,
            rows: Box::new(move |_| rows),
            key: Box::new(|image| (&split.first_record_of(image).annot_id, 0)),
            compute: Box::new(move |range| {
                let images = range.into_par_iter().map(|index| checked.load_image(index, false));
                image_entries(id, encoder, &images.collect::<Result<Vec<_>, _>>()?)
            }),
        }
    }

    /// Rationales are stored under the correct answer, so only a labelled split has this store.
    pub fn words<B: Backend>(
        features: &Path,
        checked: &'a CheckedSplit,
        encoders: &'a Encoders<B>,
    ) -> Option<Self> {
        let (split, (id, encoder)) = (&checked.split, encoders.words.as_ref()?);
        let manifest = Manifest::new("words", 2 * split.labels().ok()?.len(), encoder.width())
            .with_encoder(&id.name, &id.fingerprint)
            .with_data(&split.words_fingerprint());
        let phrasings = |entry: usize| {
            let record = &split.records()[entry / 2];
            let answer = record.labels.map_or(0, |labels| labels.answer);
            record.phrasings([Task::Answer, Task::Rationale(answer)][entry % 2])
        };
        Some(Self {
            folder: features.join(manifest.folder_name()),
            manifest,
            split: split.name(),
            unit: "tasks",
            per_pass: WORD_ENTRIES_PER_PASS,
            key: Box::new(|entry| (&split.records()[entry / 2].annot_id, entry % 2)),
            rows: Box::new(move |entry| {
                phrasings(entry)
                    .iter()
                    .map(|p| p.question.len() + p.given_answer.len() + p.response.len())
                    .sum()
            }),
            compute: Box::new(move |range| {
                let tasks: Vec<_> = range.map(phrasings).collect();
                let mut rows = word_rows(encoder, &tasks.concat()).into_iter();
                Ok(tasks
                    .iter()
                    .map(|task| rows.by_ref().take(task.len()).flatten().collect())
                    .collect())
            }),
        })
    }

    pub fn sentences<B: Backend>(
        features: &Path,
        checked: &'a CheckedSplit,
        encoders: &'a Encoders<B>,
    ) -> Option<Self> {
        let (split, (id, encoder)) = (&checked.split, encoders.sentences.as_ref()?);
        let texts = split.distinct_sentences();
        let fingerprint =
            id.corrected_if(texts.iter().any(|text| encoder.tokenizer().was_misread(text)));
        let manifest = Manifest::new("sentences", texts.len(), encoder.width())
            .with_encoder(&id.name, &fingerprint)
            .with_data(&split.sentences_fingerprint());
        Some(Self {
            folder: features.join(manifest.folder_name()),
            manifest,
            split: split.name(),
            unit: "sentences",
            per_pass: SENTENCES_PER_PASS,
            rows: Box::new(|_| 1),
            key: Box::new(|entry| (&texts[entry], 0)),
            compute: Box::new(move |range| {
                Ok(rounded(encoder.encode(&texts[range]))
                    .chunks(encoder.width())
                    .map(Vec::from)
                    .collect())
            }),
        })
    }

    pub fn open(&self) -> Result<FeatureStore> {
        Ok(FeatureStore::open(&self.folder, &self.manifest)?)
    }

    /// Computes the whole store without writing it. `known` keeps the entries for another call.
    pub fn in_memory(&self, known: &mut HashMap<PathBuf, Vec<Vec<f16>>>) -> Result<FeatureStore> {
        if !known.contains_key(&self.folder) {
            known.insert(self.folder.clone(), (self.compute)(0..self.manifest.entries)?);
        }
        Ok(FeatureStore::in_memory(self.manifest.clone(), &known[&self.folder])?)
    }

    pub fn verify(&self, part: Part) -> Result<()> {
        Ok(FeatureStore::verify(&self.folder, &self.manifest, part)?)
    }

    /// Fills the store from the complete one of a larger split.
    pub fn copy_from(&self, whole: &Self) -> Result<()> {
        if self.missing(Part::WHOLE)?.is_empty() {
            return Ok(());
        }
        let places: HashMap<_, _> =
            (0..whole.manifest.entries).map(|entry| ((whole.key)(entry), entry)).collect();
        let store = whole.open()?;
        FeatureStore::fill(&self.folder, &self.manifest, Part::WHOLE, |shard| {
            let copy = |entry| {
                let place = places
                    .get(&(self.key)(entry))
                    .context("a fold's file has been edited; delete it")?;
                Ok(store.entry(*place)?.to_vec())
            };
            shard.map(copy).collect()
        })
    }

    fn missing(&self, part: Part) -> Result<Vec<usize>> {
        Ok(FeatureStore::missing_entries(&self.folder, &self.manifest, part)?)
    }

    /// The disk that all parts still need.
    pub fn missing_bytes(&self) -> Result<u64> {
        let rows: usize = self.missing(Part::WHOLE)?.into_iter().map(&self.rows).sum();
        Ok((rows * self.manifest.width * size_of::<f16>()) as u64)
    }

    fn fill(&self, part: Part) -> Result<()> {
        let Self { folder, manifest, split, unit, per_pass, compute, .. } = self;
        let missing = self.missing(part)?.len();
        if missing == 0 {
            return Ok(());
        }
        let progress = Progress::new(format!("{} of {split}", manifest.content), missing, unit);
        FeatureStore::fill(folder, manifest, part, |shard| {
            let mut entries = Vec::new();
            for start in shard.clone().step_by(*per_pass) {
                let pass = start..shard.end.min(start + per_pass);
                entries.extend(compute(pass.clone())?);
                crate::backend::faults::check()?;
                progress.advance(pass.len());
            }
            anyhow::Ok(entries)
        })?;
        progress.finish();
        Ok(())
    }
}

/// Computes what a part of the stores lacks, after saying how much disk all parts need. Each of the
/// `optional` ones is left out if it would not fit.
pub fn fill<'a>(
    features: &Path,
    builders: &[StoreBuilder<'a>],
    optional: &[StoreBuilder<'a>],
    part: Part,
) -> Result<()> {
    let mut needed = builders.iter().map(StoreBuilder::missing_bytes).sum::<Result<u64>>()?;
    let (mut builders, free) = (Vec::from_iter(builders), free_space(features));
    for builder in optional {
        let own = builder.missing_bytes()?;
        if leaves_room(own, free.saturating_sub(needed)) {
            needed += own;
            builders.push(builder);
        }
    }
    if needed > 0 {
        note!("{}", disk_note(features, needed, free)?);
    }
    builders.iter().try_for_each(|builder| builder.fill(part))
}

/// A run needs some of the disk too, for its checkpoints.
pub fn leaves_room(needed: u64, free: u64) -> bool {
    needed <= free - free / 10
}

/// In bytes, on the disk of a folder that may not exist yet.
pub fn free_space(folder: &Path) -> u64 {
    let path = std::path::absolute(folder).unwrap_or_default();
    path.ancestors().find_map(|folder| fs4::available_space(folder).ok()).unwrap_or(u64::MAX)
}

fn disk_note(features: &Path, needed: u64, free: u64) -> Result<String> {
    let (folder, [need, have]) = (features.display(), [needed, free].map(DecimalBytes));
    let note =
        format!("the missing features need {need} of disk in {folder}, where {have} is free");
    ensure!(
        needed <= free,
        "{note}; name another folder with --features, or compute word features per batch with --set text.store_features=false"
    );
    Ok(note)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_optional_store_must_leave_room_unless_it_is_complete() {
        let fits = [(900, 1000), (901, 1000), (0, 0)]
            .map(|(needed, free)| super::leaves_room(needed, free));
        assert_eq!(fits, [true, false, true]);
    }

    #[test]
    fn features_that_do_not_fit_are_refused_with_the_way_out() {
        let error =
            super::disk_note("here".as_ref(), 65_000_000_000, 9_000).unwrap_err().to_string();
        assert!(error.contains("65.00 GB") && error.contains("text.store_features"), "{error}");
    }
}
