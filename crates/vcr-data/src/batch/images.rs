//! Inputs of a backbone's own, which describe a whole image.

use std::collections::BTreeSet;

use burn::prelude::*;
use half::f16;

use super::{Examples, TaskInput};
use crate::store::FeatureStore;
use crate::{Result, Split};

pub type Encode = dyn Fn(&Split, &[usize]) -> Result<Vec<Vec<f16>>> + Send + Sync;

pub enum ImageInput {
    Stored(FeatureStore),
    Computed { dims: [usize; 2], has_grids: bool, encode: Box<Encode> },
}

impl ImageInput {
    /// Those of an image or, if it has not been seen, the most.
    pub fn rows(&self, image: usize) -> usize {
        match self {
            Self::Stored(store) => store.rows(image),
            Self::Computed { dims: [rows, _], has_grids, .. } => rows + usize::from(*has_grids),
        }
    }

    /// Adds itself to `input`, whose questions are about these `images`.
    pub fn add_to<B: Backend>(
        &self,
        input: TaskInput<B>,
        name: &str,
        split: &Split,
        images: &[usize],
    ) -> Result<TaskInput<B>> {
        let add = |entries: &[&[f16]], width, has_grids| match has_grids {
            true => input.with_gridded_input(name, entries, width),
            false => input.with_image_input(name, entries, width),
        };
        match self {
            Self::Stored(store) => {
                store.will_read(images.iter().copied());
                let has_grids = store.manifest().content == Examples::GRIDS;
                let entry = |&image| match has_grids {
                    true => store.entry(image),
                    false => store.entry_of_rows(image, store.rows(0)),
                };
                let entries = images.iter().map(entry).collect::<Result<Vec<_>>>()?;
                Ok(add(&entries, store.manifest().width, has_grids))
            }
            Self::Computed { dims: [_, width], has_grids, encode } => {
                let distinct = Vec::from_iter(BTreeSet::from_iter(images.iter().copied()));
                let entries = encode(split, &distinct)?;
                let entry = |image| &entries[distinct.partition_point(|other| other < image)][..];
                Ok(add(&Vec::from_iter(images.iter().map(entry)), *width, *has_grids))
            }
        }
    }
}
