//! Stores of random features, and the examples that read them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use vcr_data::batch::{Examples, TextEncoding, Units};
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{Part, Split, Task, Vocabulary};
use vcr_train::Settings;
use vcr_train::settings::TextInput;

use super::encoders::write_tokenizer;
use super::noise;

/// The widths of the features.
#[derive(Clone, Copy)]
pub struct Stores {
    pub regions: usize,
    pub words: usize,
}

impl Stores {
    /// ResNet-50's and BERT-base's.
    pub const FULL_WIDTH: Self = Self { regions: 2048, words: 768 };
}

/// The `train` split in `folder`. Its stores, such as `regions` and `words`, are written there once.
pub fn examples(folder: &Path, settings: &Settings, widths: Stores) -> Result<Examples> {
    let (split, tokenizer) = (Split::read(folder, "train")?, folder.join("tokenizer.json"));
    write_tokenizer(&tokenizer)?;
    let has_words = settings.text.input == TextInput::Features;
    let has_sentences = settings.text.input == TextInput::Sentences;
    let units = if has_words || has_sentences { Units::Words } else { Units::Pieces };
    let text = TextEncoding::new(Vocabulary::read(&tokenizer)?, units, settings.text.max_pieces)
        .with_text(settings.model.needs().reads_text);

    let width =
        Examples::region_store_width(if has_sentences { widths.words } else { widths.regions });
    let regions = store(folder, Manifest::new("regions", split.image_count(), width), |image| {
        split.first_record_of(image).objects.len() + 1
    })?;
    let labels = split.labels()?;
    let words = has_words.then(|| {
        store(folder, Manifest::new("words", 2 * labels.len(), widths.words), |entry| {
            let task = [Task::Answer, Task::Rationale(labels[entry / 2].answer)][entry % 2];
            (split.records()[entry / 2].phrasings(task).iter())
                .map(|p| p.question.len() + p.given_answer.len() + p.response.len())
                .sum()
        })
    });
    let sentences = has_sentences.then(|| {
        store(
            folder,
            Manifest::new("sentences", split.distinct_sentences().len(), widths.words),
            |_| 1,
        )
    });
    let examples = Examples::new(split, Arc::new(text), regions)
        .with_max_objects(settings.objects.max_objects);
    let examples = sentences.transpose()?.into_iter().fold(examples, Examples::with_sentences);
    Ok(words.transpose()?.into_iter().fold(examples, Examples::with_word_features))
}

fn store(folder: &Path, manifest: Manifest, rows: impl Fn(usize) -> usize) -> Result<FeatureStore> {
    let (folder, mut values) = (folder.join(&manifest.content), noise().map(f16::from_f32));
    FeatureStore::fill(&folder, &manifest, Part::WHOLE, |entries| {
        let entry = |entry| values.by_ref().take(rows(entry) * manifest.width).collect();
        anyhow::Ok(entries.map(entry).collect())
    })?;
    Ok(FeatureStore::open(&folder, &manifest)?)
}
