//! Which of an image's stored regions a model sees, and which of them its words point at.

use std::borrow::Cow;

use half::f16;

use crate::store::{FeatureStore, Layout, Origin};
use crate::{CHOICES, Phrasing, Result, Split, Task};

/// The columns of a store of new tags: sentence, word and detection.
const NEW_TAG: usize = 3;

pub(super) struct Regions {
    pub store: FeatureStore,
    pub max_objects: usize,
    pub max_detections: usize,
    pub new_tags: Option<FeatureStore>,
}

impl Regions {
    pub fn new(store: FeatureStore) -> Self {
        Self { store, max_objects: usize::MAX, max_detections: 0, new_tags: None }
    }

    fn layout(&self) -> Option<Layout> {
        self.store.manifest().imported.as_ref()?.layout
    }

    pub fn has_whole_image(&self) -> bool {
        self.layout().is_none_or(|layout| layout.whole_image != Origin::Absent)
    }

    /// The whole image and the annotated objects that are kept.
    pub fn annotated(&self, split: &Split, question: usize) -> usize {
        1 + split.records()[question].objects.len().min(self.max_objects)
    }

    pub fn detections(&self, split: &Split, question: usize) -> usize {
        self.stored_detections(split, question).min(self.max_detections)
    }

    fn stored_detections(&self, split: &Split, question: usize) -> usize {
        if !self.layout().is_some_and(|layout| layout.detections) {
            return 0;
        }
        let rows = self.store.rows(split.image_of(question));
        rows.saturating_sub(1 + split.records()[question].objects.len())
    }

    /// The rows of a question's object list.
    pub fn entry(&self, split: &Split, question: usize) -> Result<Cow<'_, [f16]>> {
        let (columns, stored) =
            (self.store.manifest().width, 1 + split.records()[question].objects.len());
        let rows = stored + self.stored_detections(split, question);
        let entry = self.store.entry_of_rows(split.image_of(question), rows)?;
        let kept = self.annotated(split, question) * columns;
        let detections = &entry[stored * columns..][..self.detections(split, question) * columns];
        Ok(if kept == stored * columns {
            entry[..kept + detections.len()].into()
        } else {
            [&entry[..kept], detections].concat().into()
        })
    }

    /// A task's candidates, with each word tied to its place in that object list.
    pub fn phrasings<'a>(
        &self,
        split: &'a Split,
        question: usize,
        task: Task,
    ) -> Result<Vec<Phrasing<'a>>> {
        let (annotated, detections) =
            (self.annotated(split, question), self.detections(split, question));
        let new_tags = self.new_tags.as_ref().map(|store| store.entry(question)).transpose()?;
        let (new_tags, _) = new_tags.unwrap_or_default().as_chunks::<NEW_TAG>();
        let (given, first_choice) = match task {
            Task::Answer => (usize::MAX, 1),
            Task::Rationale(answer) => (1 + answer, 1 + CHOICES),
        };
        let mut phrasings = split.records()[question].phrasings(task);
        for (choice, Phrasing { question, given_answer, response }) in
            (first_choice..).zip(&mut phrasings)
        {
            for (sentence, words) in [(0, question), (given, given_answer), (choice, response)] {
                words
                    .iter_mut()
                    .filter(|word| word.region >= annotated)
                    .for_each(|word| word.region = 0);
                for tag in new_tags {
                    let [owner, word, detection] = tag.map(|value| value.to_f32() as usize);
                    if let Some(word) =
                        words.get_mut(word).filter(|_| owner == sentence && detection < detections)
                    {
                        word.region = annotated + detection;
                    }
                }
            }
        }
        Ok(phrasings)
    }
}
