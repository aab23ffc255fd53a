//! The splits that a run learns from and is validated on.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::prelude::Backend;
use vcr_data::BoxOrigin;
use vcr_models::Needs;

use crate::inputs::detection::boxes_like;
use crate::inputs::{CheckedSplit, Skip, refuse_overlap};
use crate::settings::Align;
use crate::{Run, Settings};

pub struct TrainingData {
    /// The training split or, for weights that are only scored, val.
    pub first: CheckedSplit,
    /// Absent where `first` is what it is validated on, in whole or in part.
    pub val: Option<CheckedSplit>,
    pub boxes: BoxOrigin,
    pub answers_only: bool,
}

impl TrainingData {
    /// A run that goes on from an `earlier` one gets boxes and tasks like that one's.
    pub fn read<B: Backend>(
        data: &Path,
        features: &Path,
        settings: &Settings,
        needs: &Needs,
        earlier: Option<&Run>,
        device: &B::Device,
    ) -> Result<Self> {
        let (names, skip) =
            (settings.splits(), Skip::new(settings.train.skip_invalid, settings, needs));
        let origin = earlier.and_then(|run| run.inputs.boxes.as_ref());
        let boxes = boxes_like::<B>(origin, data, &names, features, device)?;
        let read = |name| CheckedSplit::read_labelled(data, name, features, skip, &boxes);
        let first = read(names[0])?;
        let val = (names[1] != names[0]).then(|| read(names[1])).transpose()?;
        ensure!(
            val.as_ref()
                .is_none_or(|val| val.split.has_rationales() == first.split.has_rationales()),
            "only one of train and val has rationales; give them to both or to neither"
        );
        let first = first.with_made_rationales(settings.train.use_explanations);
        let val = val.map(|val| val.with_made_rationales(first.split.has_made_rationales()));

        let (train, mut boxes) = (&first.split, first.split.box_origin());
        if let Some(val) = val.as_ref().map(|val| &val.split) {
            let of_val = val.box_origin();
            if boxes == BoxOrigin::Annotated && of_val != BoxOrigin::Grid {
                boxes = of_val.clone();
            }
            if earlier.is_none() {
                ensure!(
                    of_val == boxes || of_val == BoxOrigin::Annotated,
                    "the boxes of val come from elsewhere than those of train, such as from the grid; run `detect --data` to give each image its objects"
                );
                refuse_overlap(val, train)?;
                if let shared @ 1.. = val.shared_images(train, true) {
                    note!("images of val that are also in train: {shared}");
                }
            }
        }
        let has_one_task = !train.has_rationales() || train.has_copied_rationales();
        let answers_only = earlier.map_or(has_one_task, |run| run.inputs.answers_only);
        if settings.train.epochs > 0 {
            if train.has_made_rationales() {
                note!(
                    "each question's explanation is its right rationale, and those of other images are its wrong ones"
                );
            }
            if answers_only {
                note!(
                    "there are no rationales other than the answers, so only Q→A is trained, and nothing is aligned"
                );
            }
            ensure!(
                settings.align.similarity != Align::Evidence || train.names_evidence(),
                "no training question has an `evidence_object` or `evidence_objects`, which --align evidence teaches; choose another"
            );
        }
        Ok(Self { first, val, boxes, answers_only })
    }
}
