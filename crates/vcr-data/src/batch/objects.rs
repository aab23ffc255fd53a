//! The object lists of a batch, and the stored entries that they come from.

use burn::prelude::*;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Padding, transfer};
use crate::AnnotatedImage;

/// The columns of a region store that hold the box, ahead of the features.
pub(super) const CORNERS: usize = 4;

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

impl<B: Backend> Objects<B> {
    /// Pads one [`region_entry`] per question, each with features of `width`.
    pub fn new(entries: &[&[f16]], width: usize, padding: Padding, device: &B::Device) -> Self {
        let counts: Vec<_> = entries.iter().map(|entry| entry.len() / (CORNERS + width)).collect();
        let (batch, most) =
            (entries.len(), padding.round(counts.iter().copied().fold(0, Ord::max)));
        let mut features = vec![0.0; batch * most * width];
        let mut boxes = vec![0.0; batch * most * CORNERS];
        for (index, entry) in entries.iter().enumerate() {
            for (slot, row) in (index * most..).zip(entry.chunks(CORNERS + width)) {
                row[..CORNERS].convert_to_f32_slice(&mut boxes[slot * CORNERS..][..CORNERS]);
                row[CORNERS..].convert_to_f32_slice(&mut features[slot * width..][..width]);
            }
        }
        Self {
            features: Tensor::from_data(TensorData::new(features, [batch, most, width]), device),
            boxes: Tensor::from_data(TensorData::new(boxes, [batch, most, CORNERS]), device),
            mask: mask(&counts, most, device),
            counts,
        }
    }

    /// Takes one object out of each list that names one. Those after it move up.
    pub(super) fn without(&self, hidden: &[Option<usize>]) -> Self {
        let ([batch, most], device) = (self.mask.dims(), self.mask.device());
        let counts: Vec<_> =
            self.counts.iter().zip(hidden).map(|(count, gone)| count - gone.iter().len()).collect();
        let rows = hidden.iter().enumerate().flat_map(|(question, &gone)| {
            let source = move |place| place + usize::from(gone.is_some_and(|gone| place >= gone));
            (0..most).map(move |place| (question * most + source(place).min(most - 1)) as i32)
        });
        let rows = Tensor::from_ints(&rows.collect::<Vec<_>>()[..], &device);
        let mask = mask(&counts, most, &device);
        let keep = |values: &Tensor<B, 3>| {
            let kept = values.clone().flatten::<2>(0, 1).select(0, rows.clone());
            kept.reshape(values.shape()) * mask.clone().float().reshape([batch, most, 1])
        };
        Self { features: keep(&self.features), boxes: keep(&self.boxes), mask, counts }
    }

    pub(super) fn into_backend<T: Backend>(self, device: &T::Device) -> Objects<T> {
        Objects {
            features: transfer(self.features, device),
            boxes: transfer(self.boxes, device),
            mask: mask(&self.counts, self.mask.dims()[1], device),
            counts: self.counts,
        }
    }
}

fn mask<B: Backend>(counts: &[usize], most: usize, device: &B::Device) -> Tensor<B, 2, Bool> {
    let is_real = counts.iter().flat_map(|&count| (0..most).map(move |place| place < count));
    Tensor::from_data(TensorData::new(is_real.collect(), [counts.len(), most]), device)
}
