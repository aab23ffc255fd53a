//! From a split to its examples, by way of the features that are stored or still missing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use indicatif::DecimalBytes;
use rayon::prelude::*;
use vcr_data::batch::{Examples, InputShape, TextEncoding};
use vcr_data::files::Fingerprint;
use vcr_data::store::{FeatureStore, f16};
use vcr_data::{DefaultBoxes, Part, Split};
use vcr_models::Needs;
use vcr_models::encoders::SharedEncoder;

use super::checked::reads_outlines;
use super::encoders::{image_entries, word_rows};
use super::imported::Imported;
use super::pictures::Pictures;
use super::stores::{self, StoreBuilder};
use super::{Artifact, Artifacts, CheckedSplit, Encoders, Skip};
use crate::Settings;
use crate::backend::faults;

/// Computes the frozen features of every split in `data`, under the folder `features`, and
/// returns the stores. Finished work is verified and kept, so an interrupted call can be repeated.
/// Several processes can share the folder, each with its `part`.
pub fn prepare<B: Backend>(
    data: &Path,
    features: &Path,
    settings: &Settings,
    part: Part,
    device: &B::Device,
) -> Result<Vec<PathBuf>> {
    settings.validate()?;
    note!("preset: {}", settings.preset);
    let needs = settings.model.needs();
    let skip = Skip::new(settings.train.skip_invalid, settings, &needs);
    let splits = (Split::names_in(data)?.into_iter())
        .map(|name| CheckedSplit::read(data, name, features, skip, &DefaultBoxes::Folder))
        .map(|split| Ok(split?.with_made_rationales(settings.train.use_explanations)))
        .collect::<Result<Vec<_>>>()?;
    let encoders = load_encoders::<B>(settings, device)?;
    let (features, splits) =
        (Features::new(features, &encoders, settings), Vec::from_iter(&splits));
    let mut folders = Vec::new();
    for builder in features.builders(&splits)? {
        builder.verify(part)?;
        folders.push(builder.folder);
    }
    let towers = Vec::from_iter(splits.iter().filter_map(|split| features.tower(split)));
    towers.iter().try_for_each(|builder| builder.verify(part))?;
    features.fill(&splits, part)?;
    for builder in towers {
        if builder.folder.exists() {
            folders.push(builder.folder);
        } else {
            note!("{}", unstored(&builder)?);
        }
    }
    for split in splits {
        folders.extend(features.imported(split)?.verify(part)?);
    }
    Ok(folders)
}

/// Computes the features of `whole`, and copies them to the stores of its subsets.
pub fn prepare_subsets<B: Backend>(
    whole: &CheckedSplit,
    subsets: &[CheckedSplit],
    features: &Path,
    settings: &Settings,
    device: &B::Device,
) -> Result<()> {
    let encoders = load_encoders::<B>(settings, device)?;
    let features = Features::new(features, &encoders, settings);
    features.fill(&[whole], Part::WHOLE)?;
    let computed = features.builders(&[whole])?;
    for subset in subsets {
        for (builder, whole) in features.builders(&[subset])?.iter().zip(&computed) {
            builder.copy_from(whole)?;
        }
        if let Some((builder, whole)) = features.tower(subset).zip(features.tower(whole))
            && whole.missing_bytes()? == 0
            && stores::leaves_room(builder.missing_bytes()?, stores::free_space(features.folder))
        {
            builder.copy_from(&whole)?;
        }
    }
    Ok(())
}

fn load_encoders<B: Backend>(settings: &Settings, device: &B::Device) -> Result<Encoders<B>> {
    let needs = settings.model.needs();
    let artifacts = Artifacts::default().find(settings, &needs)?;
    faults::checked::<B, _>(device, || Encoders::load(&artifacts, settings, &needs, device))
}

/// Digests of all that a model sees of a split.
#[derive(Clone)]
pub struct DataDigest {
    /// Of its words, labels, images and boxes, and of any files that its features were imported from.
    pub fingerprint: String,
    /// Of the rest. Runs of formats 1 and 2 have not recorded it.
    pub details: Option<String>,
}

pub fn data_digest(
    split: &CheckedSplit,
    features: &Path,
    settings: &Settings,
    needs: &Needs,
) -> Result<DataDigest> {
    let add = |digest: String, source| Fingerprint::default().add(digest).add(source).hex();
    Ok(DataDigest {
        fingerprint: Imported::open(features, split, settings)?
            .sources()
            .fold(split.fingerprint(), add),
        details: Some(split.details(features, reads_outlines(settings, needs))?),
    })
}

/// A folder of stores, and the encoders that fill them.
pub struct Features<'a, B: Backend> {
    folder: &'a Path,
    encoders: &'a Encoders<B>,
    settings: &'a Settings,
    under_every_answer: bool,
    /// Present if the stores are kept here, and not in the folder.
    memory: Option<RefCell<HashMap<PathBuf, Vec<Vec<f16>>>>>,
}

impl<'a, B: Backend> Features<'a, B> {
    pub fn new(folder: &'a Path, encoders: &'a Encoders<B>, settings: &'a Settings) -> Self {
        Self { folder, encoders, settings, under_every_answer: false, memory: None }
    }

    /// For a few questions, whose features are not worth keeping.
    pub fn in_memory(encoders: &'a Encoders<B>, settings: &'a Settings) -> Self {
        Self { memory: Some(RefCell::default()), ..Self::new(Path::new(""), encoders, settings) }
    }

    /// Gives the rationales word features under each answer, and not just the correct one.
    pub fn under_every_answer(self) -> Self {
        Self { under_every_answer: true, ..self }
    }

    /// Computes what the splits lack.
    pub fn fill(&self, splits: &[&CheckedSplit], part: Part) -> Result<()> {
        let builders = self.builders(splits)?;
        let towers = Vec::from_iter(splits.iter().filter_map(|split| self.tower(split)));
        faults::checked::<B, _>(&self.encoders.device, || {
            stores::fill(self.folder, &builders, &towers, part)
        })
    }

    fn builders(&self, splits: &[&'a CheckedSplit]) -> Result<Vec<StoreBuilder<'a>>> {
        let mut builders = Vec::new();
        for split in splits {
            builders.extend(StoreBuilder::regions(self.folder, split, self.encoders)?);
            builders.extend(self.words(split));
            builders.extend(StoreBuilder::sentences(self.folder, split, self.encoders));
            for (id, encoder) in &self.encoders.images {
                builders.push(StoreBuilder::images(self.folder, split, id, &**encoder));
            }
        }
        Ok(builders)
    }

    /// The sizes of a split's batches, without computing any feature.
    pub fn shape(&self, split: &CheckedSplit, text: &TextEncoding) -> Result<InputShape> {
        let (imported, Encoders { regions, words, .. }) = (self.imported(split)?, self.encoders);
        let stored = imported
            .regions
            .map(|store| store.manifest().width.saturating_sub(Examples::region_store_width(0)));
        let object_width = regions.as_ref().map(|regions| regions.1.width()).or(stored);
        let word_width = words.as_ref().map(|words| words.1.width());
        Ok(text.input_shape(
            object_width.filter(|&width| width > 0).context("the regions have no features")?,
            word_width.or(imported.words.map(|store| store.manifest().width)),
            self.encoders.sentence_width(),
        ))
    }

    pub fn examples(&self, split: CheckedSplit, text: Arc<TextEncoding>) -> Result<Examples> {
        let (imported, objects) = (self.imported(&split)?, &self.settings.objects);
        let has_every_answer = (imported.words.iter())
            .all(|store| store.manifest().entries > 2 * split.split.records().len());
        ensure!(
            has_every_answer || !self.under_every_answer,
            "the imported word features of {} have rationales under the correct answer only, and a leaderboard file needs them under each; use `eval` on this split",
            split.split.name()
        );
        self.warn_of_cut_sentences(&split.split);
        if self.memory.is_none() {
            self.fill(&[&split], Part::WHOLE)?;
        }
        let open =
            |builder: Option<StoreBuilder>| builder.map(|builder| self.open(builder)).transpose();
        let regions =
            open(StoreBuilder::regions(self.folder, &split, self.encoders)?)?.or(imported.regions);
        let words = open(self.words(&split))?.or(imported.words);
        let sentences = open(StoreBuilder::sentences(self.folder, &split, self.encoders))?;
        let (mut own, mut computed) = (Vec::new(), self.encoders.pixels.clone());
        for (id, encoder) in &self.encoders.images {
            own.push((
                &id.name,
                self.open(StoreBuilder::images(self.folder, &split, id, &**encoder))?,
            ));
        }
        if let Some(tower) = &self.encoders.tower {
            match self.tower(&split) {
                Some(builder) if self.memory.is_some() || builder.missing_bytes()? == 0 => {
                    own.push((&tower.0.name, self.open(builder)?));
                }
                left_out => {
                    if let Some(builder) = left_out {
                        note!("{}", unstored(&builder)?);
                    }
                    computed.push(tower.clone());
                }
            }
        }
        let mut examples =
            Examples::new(split.split, text, regions.expect("they are computed or imported"))
                .with_max_objects(objects.max_objects)
                .with_detections(objects.detections);
        if let Some(new_tags) = imported.new_tags {
            examples = examples.with_new_tags(new_tags);
        }
        if let Some(sentences) = sentences {
            examples = examples.with_sentences(sentences);
        }
        for (name, store) in own {
            examples = examples.with_image_input(name, store);
        }
        for encoder in computed {
            examples = with_computed_input(examples, encoder, split.pictures.clone());
        }
        Ok(match (words, self.encoders.words.clone()) {
            (Some(store), _) => examples.with_word_features(store),
            (None, Some((_, encoder))) => examples
                .with_word_encoder(encoder.width(), move |candidates| {
                    word_rows(&encoder, candidates)
                }),
            (None, None) => examples,
        })
    }

    fn open(&self, builder: StoreBuilder) -> Result<FeatureStore> {
        match &self.memory {
            Some(memory) => builder.in_memory(&mut memory.borrow_mut()),
            None => builder.open(),
        }
    }

    fn warn_of_cut_sentences(&self, split: &Split) {
        let Some((input, encoder)) = &self.encoders.sentences else { return };
        let (texts, tokenizer) = (split.distinct_sentences(), encoder.tokenizer());
        let cut: Vec<_> = texts.par_iter().filter(|text| tokenizer.cuts(text)).collect();
        if let Some(first) = cut.first() {
            warning!(
                "{} reads only {} tokens of a sentence, and cuts the end of {} of {} in {}, such as {:?}",
                input.name,
                tokenizer.length(),
                cut.len(),
                texts.len(),
                split.name(),
                first.chars().take(60).collect::<String>()
            );
        }
    }

    fn imported(&self, split: &CheckedSplit) -> Result<Imported> {
        Imported::open(self.folder, split, self.settings)
    }

    /// The store of a frozen tower's tokens, unless the settings want none.
    fn tower(&self, split: &'a CheckedSplit) -> Option<StoreBuilder<'a>> {
        let (id, encoder) = self.encoders.tower.as_ref()?;
        let is_wanted = self.settings.text.store_features || self.memory.is_some();
        is_wanted.then(|| StoreBuilder::images(self.folder, split, id, &**encoder))
    }

    fn words(&self, split: &'a CheckedSplit) -> Option<StoreBuilder<'a>> {
        let is_stored = self.settings.text.store_features && !self.under_every_answer;
        is_stored.then(|| StoreBuilder::words(self.folder, split, self.encoders))?
    }
}

fn unstored(tower: &StoreBuilder) -> Result<String> {
    Ok(format!(
        "the image tokens of {} would take up to {}, more than the disk can spare, so they are computed for each batch, which is slower",
        tower.split,
        DecimalBytes(tower.missing_bytes()?)
    ))
}

fn with_computed_input(
    examples: Examples,
    (id, encoder): (Artifact, SharedEncoder),
    pictures: Pictures,
) -> Examples {
    let (name, dims, has_grids) = (id.name.clone(), encoder.dims(), encoder.tiling().is_some());
    examples.with_image_encoder(&name, dims, has_grids, move |split, images| {
        let mut entries = Vec::new();
        for pass in images.chunks(stores::IMAGES_PER_PASS) {
            let images = pass.par_iter().map(|&index| pictures.load(split, index, false));
            entries.extend(image_entries(&id, &*encoder, &images.collect::<Result<Vec<_>, _>>()?)?);
        }
        anyhow::Ok(entries)
    })
}
