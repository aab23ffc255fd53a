//! From a dataset folder to examples: checking it, and computing the features that are missing.

mod checked;
mod encoders;
mod stores;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use burn::prelude::Backend;
use vcr_data::batch::{Examples, TextEncoding};
use vcr_data::{Part, Split};

use crate::Settings;
pub(crate) use checked::CheckedSplit;
pub(crate) use encoders::{BERT_FILES, EncoderId, Encoders, text_encoding, vocabulary, word_rows};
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
    let splits = Split::names_in(data)?
        .into_iter()
        .map(|name| Ok(Split::read(data, name)?))
        .collect::<Result<Vec<_>>>()?;
    let splits = splits
        .into_iter()
        .map(|split| CheckedSplit::new(split, features))
        .collect::<Result<Vec<_>>>()?;
    let encoders = Encoders::<B>::load(settings, device)?;
    let features = Features::new(features, &encoders, settings);
    let recipes: Vec<_> = splits.iter().flat_map(|split| features.recipes(split)).collect();
    stores::fill(features.folder, &recipes, part)?;
    Ok(recipes.into_iter().map(|recipe| recipe.folder).collect())
}

/// A folder of stores, and the encoders that fill them.
pub(crate) struct Features<'a, B: Backend> {
    folder: &'a Path,
    encoders: &'a Encoders<B>,
    max_objects: usize,
    stores_words: bool,
}

impl<'a, B: Backend> Features<'a, B> {
    pub fn new(folder: &'a Path, encoders: &'a Encoders<B>, settings: &Settings) -> Self {
        let (max_objects, stores_words) =
            (settings.objects.max_objects, settings.text.store_features);
        Self { folder, encoders, max_objects, stores_words }
    }

    /// Computes word features per batch, whatever the settings say.
    pub fn without_stored_words(self) -> Self {
        Self { stores_words: false, ..self }
    }

    /// Computes what the splits lack.
    pub fn fill(&self, splits: &[&CheckedSplit]) -> Result<()> {
        let recipes: Vec<_> = splits.iter().flat_map(|split| self.recipes(split)).collect();
        stores::fill(self.folder, &recipes, Part::WHOLE)
    }

    pub fn examples(&self, split: CheckedSplit, text: Arc<TextEncoding>) -> Result<Examples> {
        self.fill(&[&split])?;
        let regions = Recipe::regions(self.folder, &split, self.encoders).open()?;
        let words = self.words(&split).map(|recipe| recipe.open()).transpose()?;
        let examples = Examples::new(split.split, text, regions).with_max_objects(self.max_objects);
        Ok(match (words, self.encoders.words.clone()) {
            (Some(store), _) => examples.with_word_features(store),
            (None, Some((_, encoder))) => examples
                .with_word_encoder(encoder.width(), move |candidates| {
                    word_rows(&encoder, candidates)
                }),
            (None, None) => examples,
        })
    }

    fn recipes(&self, split: &'a CheckedSplit) -> impl Iterator<Item = Recipe<'a>> {
        [Recipe::regions(self.folder, split, self.encoders)].into_iter().chain(self.words(split))
    }

    fn words(&self, split: &'a CheckedSplit) -> Option<Recipe<'a>> {
        self.stores_words.then(|| Recipe::words(self.folder, split, self.encoders))?
    }
}
