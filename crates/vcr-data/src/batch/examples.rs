//! A split joined with its features: the source of batches.

use std::sync::Arc;

use burn::prelude::*;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::{Batch, Candidate, InputShape, Objects, TaskInput, TextEncoding};
use crate::store::FeatureStore;
use crate::{AnnotatedImage, Labels, Result, Split, Task};

/// The columns of a region store that hold the box, ahead of the features.
const CORNERS: usize = 4;

/// An image's entry in a region store: for each region its corners, as shares of the image's
/// size, and then its row of `features`.
pub fn region_entry(image: &AnnotatedImage, features: &[f32]) -> Vec<f16> {
    let (width, height) = (image.pixels.width() as f32, image.pixels.height() as f32);
    let rows = features.chunks(features.len() / image.regions.len());
    (image.regions.iter().zip(rows))
        .flat_map(|(&[x1, y1, x2, y2], row)| {
            [x1 / width, y1 / height, x2 / width, y2 / height]
                .into_iter()
                .chain(row.iter().copied())
        })
        .map(f16::from_f32)
        .collect()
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
#[derive(Debug)]
pub struct Examples {
    split: Split,
    text: Arc<TextEncoding>,
    regions: FeatureStore,
    words: Option<FeatureStore>,
    max_objects: usize,
}

impl Examples {
    /// The width of a region store for features of `width`.
    pub fn region_store_width(width: usize) -> usize {
        CORNERS + width
    }

    /// `regions` holds a [`region_entry`] for each of the split's images.
    pub fn new(split: Split, text: Arc<TextEncoding>, regions: FeatureStore) -> Self {
        Self { split, text, regions, words: None, max_objects: usize::MAX }
    }

    /// Adds frozen word features: entry `2q` has a row for each word of each Q→A candidate of
    /// question `q`, and entry `2q + 1` the same for QA→R under the correct answer.
    pub fn with_word_features(self, words: FeatureStore) -> Self {
        Self { words: Some(words), ..self }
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
        let word_width = self.words.as_ref().map(|words| words.manifest().width);
        self.text.input_shape(self.regions.manifest().width - CORNERS, word_width)
    }

    /// The size of every question, with its rationales under the correct answer or, without
    /// labels, under each answer.
    pub fn extents(&self) -> Vec<Extent> {
        let records = self.split.records().par_iter().enumerate();
        records
            .map(|(question, record)| {
                let answers = record
                    .labels
                    .map_or(0..record.answer_choices.len(), |l| l.answer..l.answer + 1);
                let tasks = answers.map(Task::Rationale).chain([Task::Answer]);
                let candidates: Vec<_> =
                    tasks.flat_map(|task| self.candidates(question, task)).collect();
                let longest = candidates.iter().map(|c| c.tokens().count()).max().unwrap_or(0);
                Extent {
                    length: longest + self.region_count(question),
                    text_is_cut: candidates.iter().any(|candidate| candidate.is_cut),
                    objects_are_cut: record.objects.len() > self.max_objects,
                }
            })
            .collect()
    }

    /// Both tasks of labelled questions.
    pub fn batch<B: Backend>(&self, questions: &[usize], device: &B::Device) -> Result<Batch<B>> {
        let labels =
            questions.iter().map(|&q| self.split.labels_of(q)).collect::<Result<Vec<_>>>()?;
        let objects = self.objects(questions, device)?;
        let input = |task: fn(&Labels) -> Task| -> Result<_> {
            let asked: Vec<_> = questions.iter().copied().zip(labels.iter().map(task)).collect();
            let mut input = self.task_input(&asked, objects.clone());
            input.word_features = self.stored_words(&asked, &input)?;
            Ok(input)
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
        let counts: Vec<_> =
            questions.iter().map(|&question| self.region_count(question)).collect();
        let (batch, most) = (questions.len(), counts.iter().copied().max().unwrap_or(0));
        let width = self.shape().object_width;
        let mut features = vec![0.0; batch * most * width];
        let mut boxes = vec![0.0; batch * most * CORNERS];
        let mut mask = vec![false; batch * most];
        for (index, &question) in questions.iter().enumerate() {
            let stored = self.split.records()[question].objects.len() + 1;
            let entry = self.regions.entry_of_rows(self.split.image_of(question), stored)?;
            for (slot, row) in
                (index * most..).zip(entry.chunks(CORNERS + width).take(counts[index]))
            {
                row[..CORNERS].convert_to_f32_slice(&mut boxes[slot * CORNERS..][..CORNERS]);
                row[CORNERS..].convert_to_f32_slice(&mut features[slot * width..][..width]);
                mask[slot] = true;
            }
        }
        Ok(Objects {
            features: Tensor::from_data(TensorData::new(features, [batch, most, width]), device),
            boxes: Tensor::from_data(TensorData::new(boxes, [batch, most, CORNERS]), device),
            mask: Tensor::from_data(TensorData::new(mask, [batch, most]), device),
            counts,
        })
    }

    /// One task of each question, without reading a label. The caller adds any word features.
    pub fn task_input<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        objects: Objects<B>,
    ) -> TaskInput<B> {
        let candidates =
            asked.iter().flat_map(|&(question, task)| self.candidates(question, task)).collect();
        TaskInput { objects, candidates, word_features: None }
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

    fn stored_words<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        input: &TaskInput<B>,
    ) -> Result<Option<Tensor<B, 2>>> {
        let Some(store) = &self.words else { return Ok(None) };
        let mut values = Vec::new();
        for (&(question, task), candidates) in
            asked.iter().zip(input.candidates.chunks(input.dims()[1]))
        {
            let rows = candidates.iter().map(|candidate| candidate.tokens().count()).sum();
            let entry =
                store.entry_of_rows(2 * question + usize::from(task != Task::Answer), rows)?;
            values.extend(entry.to_f32_vec());
        }
        let width = store.manifest().width;
        let shape = [values.len() / width, width];
        Ok(Some(Tensor::from_data(TensorData::new(values, shape), &input.device())))
    }
}
