//! Stores of random features, and the examples that read them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use burn_flex::Flex;
use vcr_data::batch::{Examples, TextEncoding, Units, grid_entry, region_entry};
use vcr_data::store::{FeatureStore, Manifest, f16};
use vcr_data::{AnnotatedImage, Part, Split, Task, Vocabulary};
use vcr_models::vlm::{IMAGE_TOKENS, PIXELS};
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
    if settings.text.input == TextInput::Chat {
        return conversations(folder, split, settings);
    }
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

/// The boxes are the true ones, since a language model lays them on the image.
fn conversations(folder: &Path, split: Split, settings: &Settings) -> Result<Examples> {
    let boxes = Manifest::new("regions", split.image_count(), Examples::region_store_width(1));
    FeatureStore::fill(&folder.join("regions"), &boxes, Part::WHOLE, |entries| {
        let entry = |image: AnnotatedImage| region_entry(&image, &vec![0.0; image.regions.len()]);
        entries.map(|index| split.load_image(index).map(entry)).collect::<Result<_, _>>()
    })?;
    let boxes = FeatureStore::open(&folder.join("regions"), &boxes)?;
    let text = TextEncoding::new(Vocabulary::default(), Units::Spans, settings.text.max_pieces);
    let examples = Examples::new(split, Arc::new(text.with_text(true)), boxes);
    if settings.model.needs().trained_tower.is_none() {
        let tokens = image_tokens(folder, examples.split(), settings)?;
        return Ok(examples.with_image_input(IMAGE_TOKENS, tokens));
    }
    let cutter =
        settings.model.load_tower::<Flex>(settings.text.model.as_ref(), &Default::default())?;
    Ok(examples.with_image_encoder(PIXELS, cutter.dims(), true, move |split, images| {
        let entry = |&index| {
            let image = [split.load_image(index)?];
            let grid = cutter.tiling().map_or([1, 1], |tiling| tiling.grid(&image[0]));
            anyhow::Ok(grid_entry(grid, &cutter.encode(&image)[0], cutter.dims()[1]))
        };
        images.iter().map(entry).collect::<Result<_>>()
    }))
}

/// Those of one of SmolVLM's tiles, or of a film still at Qwen3-VL's default size.
fn image_tokens(folder: &Path, split: &Split, settings: &Settings) -> Result<FeatureStore> {
    let config =
        vcr_models::encoders::read_json(&Path::new(&settings.text.model).join("config.json"))?;
    let width: usize = serde_json::from_value(config["text_config"]["hidden_size"].clone())?;
    let Some(inner) = config["vision_config"]["deepstack_visual_indexes"].as_array() else {
        return store(folder, Manifest::new("images", split.image_count(), width), |_| 64);
    };
    let manifest = Manifest::new(Examples::GRIDS, split.image_count(), width * (1 + inner.len()));
    let (folder, mut values) = (folder.join(Examples::GRIDS), noise());
    FeatureStore::fill(&folder, &manifest, Part::WHOLE, |entries| {
        let mut entry = || Vec::from_iter(values.by_ref().take(12 * 21 * manifest.width));
        anyhow::Ok(entries.map(|_| grid_entry([12, 21], &entry(), manifest.width)).collect())
    })?;
    Ok(FeatureStore::open(&folder, &manifest)?)
}

fn store(folder: &Path, manifest: Manifest, rows: impl Fn(usize) -> usize) -> Result<FeatureStore> {
    let (folder, mut values) = (folder.join(&manifest.content), noise().map(f16::from_f32));
    FeatureStore::fill(&folder, &manifest, Part::WHOLE, |entries| {
        let entry = |entry| values.by_ref().take(rows(entry) * manifest.width).collect();
        anyhow::Ok(entries.map(entry).collect())
    })?;
    Ok(FeatureStore::open(&folder, &manifest)?)
}
