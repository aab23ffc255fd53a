//! Batches that pair both tasks over one object list.

mod examples;
mod text;

use burn::prelude::*;

pub use examples::{Examples, Extent, region_entry};
pub use text::{Candidate, Piece, TextEncoding, Units};

/// The sizes that a model needs to know before it sees a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct InputShape {
    /// Features per object.
    pub object_width: usize,
    /// Frozen features per word, if there are any.
    pub word_width: Option<usize>,
    /// One more than the largest token id.
    pub token_ids: usize,
    /// The id of `[CLS]`.
    pub class_id: u32,
    /// The id of `[SEP]`.
    pub separator_id: u32,
}

/// The objects of each question: the whole image first, then every annotated object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Objects<B: Backend> {
    /// `[batch, objects, width]`, 0 on padding.
    pub features: Tensor<B, 3>,
    /// `[batch, objects, 4]`: x1, y1, x2, y2 as shares of the image's width and height.
    pub boxes: Tensor<B, 3>,
    /// `[batch, objects]`, true for a real object.
    pub mask: Tensor<B, 2, Bool>,
    /// The real objects of each question.
    pub counts: Vec<usize>,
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
    /// order and without padding.
    pub word_features: Option<Tensor<B, 2>>,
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
#[non_exhaustive]
pub struct Batch<B: Backend> {
    /// Q→A.
    pub answers: TaskInput<B>,
    /// QA→R, given the correct answer.
    pub rationales: TaskInput<B>,
    /// `[batch]`
    pub answer_labels: Tensor<B, 1, Int>,
    /// `[batch]`
    pub rationale_labels: Tensor<B, 1, Int>,
}
