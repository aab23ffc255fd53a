//! Which questions a model is asked.

use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::Backend;
use vcr_data::BoxOrigin;

use crate::inputs::detection::boxes_like;
use crate::inputs::{CheckedSplit, Dataset, Skip};

/// Which questions to evaluate or predict. Start from [`Run::source`](crate::Run::source).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The dataset: a folder, a published file, or a name on the hub.
    pub data: PathBuf,
    /// Our keys, each with the column of a published file that holds it.
    pub columns: Vec<(String, String)>,
    /// The split in it.
    pub split: String,
    /// Where feature stores are found, or written if they are missing.
    pub features: PathBuf,
    /// Whether scores leave out the invalid questions.
    pub skip_invalid: bool,
}

impl Source {
    pub(crate) fn dataset(&self) -> Dataset {
        Dataset { name: self.data.clone(), columns: self.columns.clone() }
    }

    /// The dataset folder that holds the split.
    pub(crate) fn folder(&self) -> Result<PathBuf> {
        self.dataset().folder_with(Some(&self.split))
    }

    /// The split, with boxes of this `origin` for the records that list no objects.
    pub(crate) fn read<B: Backend>(
        &self,
        skip: Skip,
        origin: Option<&BoxOrigin>,
        needs_labels: bool,
        device: &B::Device,
    ) -> Result<CheckedSplit> {
        let (data, Self { split, features, .. }) = (&self.folder()?, self);
        let boxes = boxes_like::<B>(origin, data, &[split], features, device)?;
        let read = if needs_labels { CheckedSplit::read_labelled } else { CheckedSplit::read };
        read(data, split, features, skip, &boxes)
    }
}
