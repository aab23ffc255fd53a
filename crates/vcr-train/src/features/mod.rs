//! From a dataset folder to examples: checking it, and computing the features that are missing.

mod checked;
mod encoders;
mod imported;
mod stores;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use vcr_data::batch::{Examples, InputShape, TextEncoding};
use vcr_data::files::Fingerprint;
use vcr_data::{Part, Split};

use crate::Settings;
use crate::backend::faults;
pub(crate) use checked::CheckedSplit;
pub(crate) use encoders::{BERT_FILES, EncoderId, Encoders, text_encoding, vocabulary, word_rows};
use imported::Imported;
use stores::Recipe;

/// Computes the frozen features of every split in `data`, under the folder `features`, and
/// returns the stores. Finished work is kept, so an interrupted call can be repeated.
pub fn prepare<B: Backend>(
    data: &Path,
    features: &Path,
    settings: &Settings,
    device: &B::Device,
) -> Result<Vec<PathBuf>> {
    prepare_part::<B>(data, features, settings, Part::WHOLE, device)
}

/// Like [`prepare`], for one of several processes that share the folder `features`.
pub fn prepare_part<B: Backend>(
    data: &Path,
    features: &Path,
    settings: &Settings,
    part: Part,
    device: &B::Device,
) -> Result<Vec<PathBuf>> {
    settings.validate()?;
    let splits = (Split::names_in(data)?.into_iter())
        .map(|name| CheckedSplit::read(data, name, features, settings.train.skip_invalid))
        .collect::<Result<Vec<_>>>()?;
    let encoders = faults::checked::<B, _>(device, || Encoders::<B>::load(settings, device))?;
    let features = Features::new(features, &encoders, settings);
    let mut folders = features.fill(&splits.iter().collect::<Vec<_>>(), part)?;
    for split in &splits {
        folders.extend(features.imported(split)?.folders);
    }
    Ok(folders)
}

/// A folder of stores, and the encoders that fill them.
pub(crate) struct Features<'a, B: Backend> {
    folder: &'a Path,
    encoders: &'a Encoders<B>,
    settings: &'a Settings,
    under_every_answer: bool,
}

impl<'a, B: Backend> Features<'a, B> {
    pub fn new(folder: &'a Path, encoders: &'a Encoders<B>, settings: &'a Settings) -> Self {
        Self { folder, encoders, settings, under_every_answer: false }
    }

    /// Gives the rationales word features under each answer, and not just the correct one.
    pub fn under_every_answer(self) -> Self {
        Self { under_every_answer: true, ..self }
    }

    /// Computes what the splits lack, and returns their computed stores.
    pub fn fill(&self, splits: &[&CheckedSplit], part: Part) -> Result<Vec<PathBuf>> {
        let mut recipes = Vec::new();
        for split in splits {
            recipes.extend(
                Recipe::regions(self.folder, split, self.encoders)?
                    .into_iter()
                    .chain(self.words(split)),
            );
        }
        faults::checked::<B, _>(&self.encoders.device, || {
            stores::fill(self.folder, &recipes, part)
        })?;
        Ok(recipes.into_iter().map(|recipe| recipe.folder).collect())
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
        ))
    }

    /// A digest of the split and of any files that its features were imported from.
    pub fn fingerprint(&self, split: &CheckedSplit) -> Result<String> {
        let add = |digest: String, source| Fingerprint::default().add(digest).add(source).hex();
        Ok(self.imported(split)?.sources().fold(split.fingerprint(), add))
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
        self.fill(&[&split], Part::WHOLE)?;
        let open = |recipe: Option<Recipe>| recipe.map(|recipe| recipe.open()).transpose();
        let regions =
            open(Recipe::regions(self.folder, &split, self.encoders)?)?.or(imported.regions);
        let words = open(self.words(&split))?.or(imported.words);
        let examples =
            Examples::new(split.split, text, regions.expect("they are computed or imported"))
                .with_max_objects(objects.max_objects)
                .with_detections(objects.detections);
        let examples = imported.new_tags.into_iter().fold(examples, Examples::with_new_tags);
        Ok(match (words, self.encoders.words.clone()) {
            (Some(store), _) => examples.with_word_features(store),
            (None, Some((_, encoder))) => examples
                .with_word_encoder(encoder.width(), move |candidates| {
                    word_rows(&encoder, candidates)
                }),
            (None, None) => examples,
        })
    }

    fn imported(&self, split: &CheckedSplit) -> Result<Imported> {
        Imported::open(self.folder, split, self.settings)
    }

    fn words(&self, split: &'a CheckedSplit) -> Option<Recipe<'a>> {
        let is_stored = self.settings.text.store_features && !self.under_every_answer;
        is_stored.then(|| Recipe::words(self.folder, split, self.encoders))?
    }
}
