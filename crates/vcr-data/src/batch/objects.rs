//! The object lists of a batch, and the stored entries that they come from.

use burn::prelude::*;
use burn::tensor::DType;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::classes::class_of;
use super::{Padding, features, transfer};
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

/// The objects of each question: the whole image first, then every annotated object, then any
/// detections.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Objects<B: Backend> {
    /// `[batch, objects, width]`, 0 on padding.
    pub features: Tensor<B, 3>,
    /// `[batch, objects, 4]`: x1, y1, x2, y2 as shares of the image's width and height.
    pub boxes: Tensor<B, 3>,
    /// The real objects' [`boxes`](Self::boxes), on the host.
    pub corners: Vec<Vec<[f32; 4]>>,
    /// For each question, the box of any object that has been
    /// [taken out](super::TaskInput::without_objects). A model that sees the whole image should
    /// cover it.
    pub hidden: Vec<Option<[f32; 4]>>,
    /// `[batch, objects]`, true for a real object.
    pub mask: Tensor<B, 2, Bool>,
    /// The real objects of each question.
    pub counts: Vec<usize>,
    /// For each question, the classes of its first objects; `None` for one that COCO lacks.
    pub classes: Vec<Vec<Option<usize>>>,
    /// False for features that describe no whole image. Its place is kept and counted, but masked.
    pub has_whole_image: bool,
}

impl<B: Backend> Objects<B> {
    /// Pads one [`region_entry`] per question, each with features of `width`.
    pub fn new(
        entries: &[&[f16]],
        width: usize,
        padding: Padding,
        dtype: DType,
        device: &B::Device,
    ) -> Self {
        let counts: Vec<_> = entries.iter().map(|entry| entry.len() / (CORNERS + width)).collect();
        let (batch, most) =
            (entries.len(), padding.round(counts.iter().copied().fold(0, Ord::max)));
        let mut values = vec![f16::ZERO; batch * most * width];
        let mut boxes = vec![0.0; batch * most * CORNERS];
        for (index, entry) in entries.iter().enumerate() {
            for (slot, row) in (index * most..).zip(entry.chunks(CORNERS + width)) {
                row[..CORNERS].convert_to_f32_slice(&mut boxes[slot * CORNERS..][..CORNERS]);
                values[slot * width..][..width].copy_from_slice(&row[CORNERS..]);
            }
        }
        let corners = boxes.as_chunks().0.chunks(most).zip(&counts);
        Self {
            corners: corners.map(|(boxes, &count)| boxes[..count].to_vec()).collect(),
            hidden: vec![None; batch],
            features: features(values, [batch, most, width], dtype, device),
            boxes: Tensor::from_data(TensorData::new(boxes, [batch, most, CORNERS]), device),
            mask: mask(&counts, true, most, device),
            counts,
            classes: vec![Vec::new(); batch],
            has_whole_image: true,
        }
    }

    /// Names the class of each question's annotated objects.
    pub fn with_classes<'a>(self, names: impl IntoIterator<Item = &'a [String]>) -> Self {
        let classes = names.into_iter().map(|names| {
            [Some(0)].into_iter().chain(names.iter().map(|name| class_of(name))).collect()
        });
        Self { classes: classes.collect(), ..self }
    }

    /// Masks the first place of each list.
    pub(super) fn without_whole_image(self) -> Self {
        let mask = mask(&self.counts, false, self.mask.dims()[1], &self.mask.device());
        Self { mask, has_whole_image: false, ..self }
    }

    /// The class of a question's object; `None` for a detection too.
    pub fn class(&self, question: usize, object: usize) -> Option<usize> {
        *self.classes[question].get(object)?
    }

    /// Each list `times` in a row.
    pub fn repeated(&self, times: usize) -> Self {
        let ([batch, most], device) = (self.mask.dims(), self.mask.device());
        let questions = || (0..batch * times).map(|row| row / times);
        let repeat = |values: &Tensor<B, 3>| {
            let shape = [batch, times, most, values.dims()[2]];
            values.clone().unsqueeze_dim::<4>(1).expand(shape).flatten(0, 1)
        };
        let counts: Vec<_> = questions().map(|question| self.counts[question]).collect();
        Self {
            features: repeat(&self.features),
            boxes: repeat(&self.boxes),
            corners: questions().map(|question| self.corners[question].clone()).collect(),
            hidden: questions().map(|question| self.hidden[question]).collect(),
            mask: mask(&counts, self.has_whole_image, most, &device),
            counts,
            classes: questions().map(|question| self.classes[question].clone()).collect(),
            has_whole_image: self.has_whole_image,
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
        let rows = Tensor::<B, 1, Int>::from_ints(&rows.collect::<Vec<_>>()[..], &device);
        let mask = mask(&counts, self.has_whole_image, most, &device);
        let keep = |values: &Tensor<B, 3>| {
            // On a GPU, Burn's `select` reads past its indices if a row is longer than they are.
            let rows = rows.clone().unsqueeze_dim::<2>(1).expand([batch * most, values.dims()[2]]);
            let kept = values.clone().flatten::<2>(0, 1).gather(0, rows);
            kept.reshape(values.shape()) * mask.clone().float().reshape([batch, most, 1])
        };
        let (features, boxes) = (keep(&self.features), keep(&self.boxes));
        let classes = self.classes.iter().zip(hidden).map(|(classes, &gone)| {
            (0..classes.len()).filter(|&place| Some(place) != gone).map(|at| classes[at]).collect()
        });
        let (classes, has_whole_image) = (classes.collect(), self.has_whole_image);
        let mut corners = self.corners.clone();
        let hidden = corners.iter_mut().zip(hidden).map(|(all, &gone)| Some(all.remove(gone?)));
        let hidden = hidden.collect();
        Self { features, boxes, corners, hidden, mask, counts, classes, has_whole_image }
    }

    pub(super) fn into_backend<T: Backend>(self, device: &T::Device) -> Objects<T> {
        Objects {
            features: transfer(self.features, device),
            boxes: transfer(self.boxes, device),
            mask: mask(&self.counts, self.has_whole_image, self.mask.dims()[1], device),
            corners: self.corners,
            hidden: self.hidden,
            counts: self.counts,
            classes: self.classes,
            has_whole_image: self.has_whole_image,
        }
    }
}

fn mask<B: Backend>(
    counts: &[usize],
    has_whole_image: bool,
    most: usize,
    device: &B::Device,
) -> Tensor<B, 2, Bool> {
    // A list is never empty: without any other object, the blank place stands in.
    let is_real = counts.iter().flat_map(|&count| {
        let real = usize::from(!has_whole_image && count > 1)..count;
        (0..most).map(move |place| real.contains(&place))
    });
    Tensor::from_data(TensorData::new(is_real.collect(), [counts.len(), most]), device)
}
