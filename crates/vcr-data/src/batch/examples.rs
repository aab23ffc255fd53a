//! A split joined with its features: the source of batches.

use std::sync::Arc;

use burn::prelude::*;
use half::f16;
use rayon::prelude::*;

use super::objects::CORNERS;
use super::{Batch, Candidate, InputShape, Objects, Padding, TaskInput, TextEncoding};
use crate::store::FeatureStore;
use crate::{Labels, Phrasing, Result, Split, Task};

type WordEncoder = dyn Fn(&[Phrasing]) -> Vec<Vec<f16>> + Send + Sync;

/// Where frozen word features come from.
enum Words {
    Stored(FeatureStore),
    Computed { width: usize, encode: Box<WordEncoder> },
}

/// How large a question is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The tokens of its longest candidate, plus its objects.
    pub length: usize,
    /// Whether a length limit cut its text.
    pub text_is_cut: bool,
    /// Whether the object limit cut its objects.
    pub objects_are_cut: bool,
}

/// Makes batches from questions of a split, named by their indices.
pub struct Examples {
    split: Split,
    text: Arc<TextEncoding>,
    regions: FeatureStore,
    words: Option<Words>,
    max_objects: usize,
    padding: Padding,
}

impl Examples {
    /// The width of a region store for features of `width`.
    pub fn region_store_width(width: usize) -> usize {
        CORNERS + width
    }

    /// `regions` holds a [`region_entry`] for each of the split's images.
    pub fn new(split: Split, text: Arc<TextEncoding>, regions: FeatureStore) -> Self {
        Self { split, text, regions, words: None, max_objects: usize::MAX, padding: Padding::Exact }
    }

    /// Adds frozen word features: entry `2q` has a row for each word of each Q→A candidate of
    /// question `q`, and entry `2q + 1` the same for QA→R under the correct answer.
    pub fn with_word_features(self, words: FeatureStore) -> Self {
        Self { words: Some(Words::Stored(words)), ..self }
    }

    /// Computes frozen word features for each batch, under any answer. `encode` gives each
    /// candidate a row of `width` per word.
    pub fn with_word_encoder(
        self,
        width: usize,
        encode: impl Fn(&[Phrasing]) -> Vec<Vec<f16>> + Send + Sync + 'static,
    ) -> Self {
        Self { words: Some(Words::Computed { width, encode: Box::new(encode) }), ..self }
    }

    /// Rounds the batches' sizes.
    pub fn with_padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// How the batches' sizes are rounded.
    pub fn padding(&self) -> Padding {
        self.padding
    }

    /// Keeps only the first annotated objects of an image.
    pub fn with_max_objects(self, max_objects: usize) -> Self {
        Self { max_objects, ..self }
    }

    /// The questions.
    pub fn split(&self) -> &Split {
        &self.split
    }

    /// The sizes of what the batches hold.
    pub fn shape(&self) -> InputShape {
        let word_width = self.words.as_ref().map(|words| match words {
            Words::Stored(store) => store.manifest().width,
            Words::Computed { width, .. } => *width,
        });
        self.text.input_shape(self.regions.manifest().width - CORNERS, word_width)
    }

    /// The size of every question, with its rationales under the correct answer or, without
    /// labels, under each answer.
    pub fn extents(&self) -> Vec<Extent> {
        let records = self.split.records().par_iter().enumerate();
        records
            .map_init(Default::default, |counts, (question, record)| {
                let (tokens, text_is_cut) = self.text.longest_candidate(record, counts);
                Extent {
                    length: tokens + self.region_count(question),
                    text_is_cut,
                    objects_are_cut: record.objects.len() > self.max_objects,
                }
            })
            .collect()
    }

    /// Both tasks of labelled questions.
    pub fn batch<B: Backend>(&self, questions: &[usize], device: &B::Device) -> Result<Batch<B>> {
        let labels =
            questions.iter().map(|&q| self.split.labels_of(q)).collect::<Result<Vec<_>>>()?;
        if let Some(Words::Stored(store)) = &self.words {
            store.will_read(questions.iter().flat_map(|question| [2 * question, 2 * question + 1]));
        }
        let objects = self.objects(questions, device)?;
        let input = |task: fn(&Labels) -> Task| -> Result<_> {
            let asked: Vec<_> = questions.iter().copied().zip(labels.iter().map(task)).collect();
            self.task_input(&asked, objects.clone())
        };
        let tensor = |label: fn(&Labels) -> usize| {
            let values: Vec<_> = labels.iter().map(|labels| label(labels) as i32).collect();
            Tensor::from_ints(&values[..], device)
        };
        Ok(Batch {
            answers: input(|_| Task::Answer)?,
            rationales: input(|labels| Task::Rationale(labels.answer))?,
            answer_labels: tensor(|labels| labels.answer),
            rationale_labels: tensor(|labels| labels.rationale),
        })
    }

    /// The padded object lists of questions.
    pub fn objects<B: Backend>(
        &self,
        questions: &[usize],
        device: &B::Device,
    ) -> Result<Objects<B>> {
        self.regions.will_read(questions.iter().map(|&question| self.split.image_of(question)));
        let columns = self.regions.manifest().width;
        let entry = |&question: &usize| {
            let stored = self.split.records()[question].objects.len() + 1;
            let entry = self.regions.entry_of_rows(self.split.image_of(question), stored)?;
            Ok(&entry[..self.region_count(question) * columns])
        };
        let entries = questions.iter().map(entry).collect::<Result<Vec<_>>>()?;
        Ok(Objects::new(&entries, columns - CORNERS, self.padding, device))
    }

    /// One task of each question. Stored word features know only the correct answer, so
    /// rationales under any other need [`with_word_encoder`](Self::with_word_encoder).
    pub fn task_input<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        objects: Objects<B>,
    ) -> Result<TaskInput<B>> {
        let candidates =
            asked.iter().flat_map(|&(question, task)| self.candidates(question, task)).collect();
        let input = TaskInput::new(objects, candidates, self.padding);
        Ok(match &self.words {
            None => input,
            Some(Words::Stored(store)) => {
                let entries = (asked.iter().zip(input.candidates.chunks(input.dims()[1])))
                    .map(|(&(question, task), candidates)| {
                        let rows = candidates.iter().map(|c| c.tokens().count()).sum();
                        store.entry_of_rows(2 * question + usize::from(task != Task::Answer), rows)
                    })
                    .collect::<Result<Vec<_>>>()?;
                input.with_word_features(&entries, store.manifest().width)
            }
            Some(Words::Computed { width, encode }) => {
                let phrasings: Vec<_> = (asked.iter())
                    .flat_map(|&(question, task)| self.split.records()[question].phrasings(task))
                    .collect();
                input.with_word_features(&encode(&phrasings), *width)
            }
        })
    }

    fn region_count(&self, question: usize) -> usize {
        self.split.records()[question].objects.len().min(self.max_objects) + 1
    }

    fn candidates(&self, question: usize, task: Task) -> Vec<Candidate> {
        let phrasings = self.split.records()[question].phrasings(task);
        phrasings
            .iter()
            .map(|phrasing| self.text.encode(phrasing, self.region_count(question)))
            .collect()
    }
}
