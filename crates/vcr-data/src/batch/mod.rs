//! Batches that pair both tasks over one object list.

mod classes;
mod examples;
mod images;
mod objects;
mod padding;
mod regions;
mod text;

use std::collections::BTreeMap;

use burn::prelude::*;
use burn::tensor::{DType, Element, FloatDType};
use half::f16;
use half::slice::HalfFloatSliceExt;

pub use classes::CLASSES;
pub use examples::{Examples, Extent};
pub use objects::{Objects, region_entry};
pub use padding::Padding;
pub use text::{Candidate, CandidateText, Piece, TextEncoding, Units};

use crate::Task;
pub use crate::text::spans::Span;

/// The sizes that a model needs to know before it sees a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct InputShape {
    /// Features per object.
    pub object_width: usize,
    /// Frozen features per word, if there are any.
    pub word_width: Option<usize>,
    /// Frozen features per sentence, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sentence_width: Option<usize>,
    /// One more than the largest token id.
    pub token_ids: usize,
    /// The id of `[CLS]`.
    pub class_id: u32,
    /// The id of `[SEP]`.
    pub separator_id: u32,
}

/// Everything that a model may see of one task: no label, and nothing of the other task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskInput<B: Backend> {
    /// The objects, the same for both tasks.
    pub objects: Objects<B>,
    /// The tokens of `batch × choices` candidates, question by question. They stay on the host,
    /// so that each model can lay them out as it needs; see also [`padded`](Self::padded).
    pub candidates: Vec<Candidate>,
    /// `[tokens, width]`: frozen features of all candidates' [`tokens`](Candidate::tokens), in
    /// order, with any filler after the last.
    pub word_features: Option<Tensor<B, 2>>,
    /// `[candidates, 3, width]`: frozen vectors of the question, of the given answer (zeros for
    /// Q→A) and of the response.
    pub sentences: Option<Tensor<B, 3>>,
    /// `[batch, rows, width]` for each input of the backbone's own, by its name.
    pub image_inputs: BTreeMap<String, Tensor<B, 3>>,
    /// For each of those whose number of rows varies, every question's `[rows, columns]` of tiles.
    /// Its tensor is padded with zeros to the most rows.
    pub image_grids: BTreeMap<String, Vec<[usize; 2]>>,
    /// How a model should round the sizes that it derives.
    pub padding: Padding,
}

/// An image's entry in the store of an input whose number of rows varies: a row that begins with
/// its `grid`, and then its `features`, in rows of `width`.
pub fn grid_entry(grid: [usize; 2], features: &[f32], width: usize) -> Vec<f16> {
    let first = grid.map(|count| count as f32).into_iter().chain(std::iter::repeat(0.0));
    first.take(width).chain(features.iter().copied()).map(f16::from_f32).collect()
}

/// The candidates' tokens as padded tensors, each `[batch, choices, tokens]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PaddedText<B: Backend> {
    /// Token ids.
    pub ids: Tensor<B, 3, Int>,
    /// The object that each token is tied to; 0, the whole image, for an ordinary word.
    pub regions: Tensor<B, 3, Int>,
    /// Each token's row in [`TaskInput::word_features`].
    pub rows: Tensor<B, 3, Int>,
    /// True for a token of the response.
    pub in_response: Tensor<B, 3, Bool>,
    /// True for a real token.
    pub mask: Tensor<B, 3, Bool>,
}

impl<B: Backend> TaskInput<B> {
    /// `candidates` holds the same number for each question.
    pub fn new(objects: Objects<B>, candidates: Vec<Candidate>, padding: Padding) -> Self {
        Self {
            objects,
            candidates,
            word_features: None,
            sentences: None,
            image_inputs: BTreeMap::new(),
            image_grids: BTreeMap::new(),
            padding,
        }
    }

    /// Adds frozen word features: rows of `width`, in any number of parts.
    pub fn with_word_features(self, parts: &[impl AsRef<[f16]>], width: usize) -> Self {
        let numbers: usize = parts.iter().map(|part| part.as_ref().len()).sum();
        let rows = self.padding.round(numbers / width);
        let mut values = Vec::with_capacity(rows * width);
        parts.iter().for_each(|part| values.extend_from_slice(part.as_ref()));
        values.resize(rows * width, f16::ZERO);
        let features = self.features(values, [rows, width]);
        Self { word_features: Some(features), ..self }
    }

    /// Adds frozen vectors of `width` for the [sentences](crate::Record::written_out).
    pub fn with_sentences(self, vectors: &[Option<&[f16]>], width: usize) -> Self {
        let mut values = vec![f16::ZERO; vectors.len() * width];
        for (row, vector) in values.chunks_mut(width).zip(vectors) {
            vector.iter().for_each(|vector| row.copy_from_slice(vector));
        }
        Self { sentences: Some(self.features(values, [self.candidates.len(), 3, width])), ..self }
    }

    /// Adds an input of the backbone's own: for each question, the same number of rows of `width`.
    pub fn with_image_input(mut self, name: &str, entries: &[&[f16]], width: usize) -> Self {
        let shape = [entries.len(), entries[0].len() / width, width];
        self.image_inputs.insert(name.into(), self.features(entries.concat(), shape));
        self
    }

    /// The same for an input whose number of rows varies, from a [`grid_entry`] for each question.
    pub fn with_gridded_input(mut self, name: &str, entries: &[&[f16]], width: usize) -> Self {
        let grids = entries.iter().map(|entry| [0, 1].map(|at| entry[at].to_f32() as usize));
        self.image_grids.insert(name.into(), grids.collect());
        let longest = entries.iter().map(|entry| entry.len() - width).fold(0, usize::max);
        let mut values = vec![f16::ZERO; entries.len() * longest];
        for (own, entry) in values.chunks_mut(longest).zip(entries) {
            own[..entry.len() - width].copy_from_slice(&entry[width..]);
        }
        let shape = [entries.len(), longest / width, width];
        self.image_inputs.insert(name.into(), self.features(values, shape));
        self
    }

    /// Stored values, in the type of the objects' features.
    fn features<const D: usize>(&self, values: Vec<f16>, shape: [usize; D]) -> Tensor<B, D> {
        features(values, shape, self.objects.features.dtype(), &self.device())
    }

    /// The same questions, as if one annotated object of each, named by its place in the object
    /// list, had no box. A tag on it keeps its words and points at the whole image.
    pub fn without_objects(&self, hidden: &[Option<usize>]) -> Self {
        let mut input = Self { objects: self.objects.without(hidden), ..self.clone() };
        for (candidates, gone) in input.candidates.chunks_mut(self.dims()[1]).zip(hidden) {
            let Some(gone) = *gone else { continue };
            for Candidate { question, given_answer, response, .. } in candidates {
                for Piece { region, .. } in [question, given_answer, response].into_iter().flatten()
                {
                    *region =
                        if *region == gone { 0 } else { *region - usize::from(*region > gone) };
                }
            }
        }
        input
    }

    /// `[batch, choices]`
    pub fn dims(&self) -> [usize; 2] {
        let batch = self.objects.counts.len();
        [batch, self.candidates.len() / batch]
    }

    /// Where the tensors are.
    pub fn device(&self) -> B::Device {
        self.objects.features.device()
    }

    /// Pads the candidates to the longest.
    pub fn padded(&self) -> PaddedText<B> {
        let [batch, choices] = self.dims();
        let longest = self.candidates.iter().map(|c| c.tokens().count()).max().unwrap_or(0);
        let longest = self.padding.round(longest);
        let mut columns: [Vec<i32>; 5] =
            std::array::from_fn(|_| vec![0; self.candidates.len() * longest]);
        let mut row = 0;
        for (index, candidate) in self.candidates.iter().enumerate() {
            let query = candidate.query().count();
            for (place, token) in candidate.tokens().enumerate() {
                let values =
                    [token.id as i32, token.region as i32, row, i32::from(place >= query), 1];
                for (column, value) in columns.iter_mut().zip(values) {
                    column[index * longest + place] = value;
                }
                row += 1;
            }
        }
        let [ids, regions, rows, in_response, mask] = columns.map(|column| {
            Tensor::from_data(TensorData::new(column, [batch, choices, longest]), &self.device())
        });
        PaddedText {
            ids,
            regions,
            rows,
            in_response: in_response.equal_elem(1),
            mask: mask.equal_elem(1),
        }
    }
}

/// Labelled questions, with both tasks over one object list.
#[derive(Clone, Debug)]
pub struct Batch<B: Backend> {
    /// Q→A.
    pub answers: TaskInput<B>,
    /// QA→R, given the correct answer. It has no candidates if the dataset has no rationales.
    pub rationales: TaskInput<B>,
    /// `[batch]`
    pub answer_labels: Tensor<B, 1, Int>,
    /// `[batch]`
    pub rationale_labels: Tensor<B, 1, Int>,
    /// For each question, the places in its object list of the objects that the data names as evidence.
    pub evidence: Vec<Vec<usize>>,
}

impl<B: Backend> Batch<B> {
    /// Q→A and, if there are rationales, QA→R, each with its input and its labels. The task's
    /// answer is a placeholder, since each question has its own.
    pub fn tasks(&self) -> impl Iterator<Item = (Task, &TaskInput<B>, &Tensor<B, 1, Int>)> {
        let answers = (Task::Answer, &self.answers, &self.answer_labels);
        let rationales = (Task::Rationale(0), &self.rationales, &self.rationale_labels);
        [answers, rationales].into_iter().filter(|task| !task.1.candidates.is_empty())
    }

    /// Moves a batch that a worker thread has made on the host to the backend that computes.
    pub fn into_backend<T: Backend>(self, device: &T::Device) -> Batch<T> {
        let Self { answers, rationales, answer_labels, rationale_labels, evidence } = self;
        let TaskInput {
            objects,
            candidates,
            word_features,
            sentences,
            image_inputs,
            image_grids,
            padding,
        } = answers;
        // Without a second owner, the host's buffers move and are not copied.
        drop((rationales.objects, rationales.image_inputs));
        let answers = TaskInput {
            objects: objects.into_backend(device),
            candidates,
            word_features: word_features.map(|words| transfer(words, device)),
            sentences: sentences.map(|vectors| transfer(vectors, device)),
            image_inputs: (image_inputs.into_iter())
                .map(|(name, rows)| (name, transfer(rows, device)))
                .collect(),
            image_grids,
            padding,
        };
        let rationales = TaskInput {
            objects: answers.objects.clone(),
            candidates: rationales.candidates,
            word_features: rationales.word_features.map(|words| transfer(words, device)),
            sentences: rationales.sentences.map(|vectors| transfer(vectors, device)),
            image_inputs: answers.image_inputs.clone(),
            image_grids: answers.image_grids.clone(),
            padding,
        };
        Batch {
            answers,
            rationales,
            answer_labels: Tensor::from_data(answer_labels.into_data(), device),
            rationale_labels: Tensor::from_data(rationale_labels.into_data(), device),
            evidence,
        }
    }
}

fn features<B: Backend, const D: usize>(
    values: Vec<f16>,
    shape: [usize; D],
    dtype: DType,
    device: &B::Device,
) -> Tensor<B, D> {
    let values = match dtype {
        DType::F16 => TensorData::new(values, shape),
        _ => TensorData::new(values.to_f32_vec(), shape),
    };
    Tensor::from_data(values, (device, dtype))
}

/// Features in f16 are widened on the device, if it can.
fn transfer<B: Backend, T: Backend, const D: usize>(
    values: Tensor<B, D>,
    device: &T::Device,
) -> Tensor<T, D> {
    if values.dtype() == DType::F16 && T::supports_dtype(device, DType::F16) {
        let narrow = Tensor::<T, D>::from_data(values.into_data(), (device, DType::F16));
        return narrow.cast(FloatDType::from(T::FloatElem::dtype()));
    }
    Tensor::from_data(values.into_data(), device)
}
