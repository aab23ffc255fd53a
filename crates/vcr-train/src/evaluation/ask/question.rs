//! A question as its user gives it.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use burn::prelude::*;
use vcr_data::{AnnotatedImage, Object, Record};

use crate::ObjectDetector;
use crate::inputs::detection::objects;

const MOST_CHOICES: usize = 64;

/// A question about an image, in plain text. `[0]` points at the first box.
#[derive(Clone, Debug)]
pub struct Question {
    image: PathBuf,
    pub(super) boxes: Option<PathBuf>,
    pub(super) objects: Vec<Object>,
    /// Whether it has been given any, or a detector has looked for them.
    pub(crate) has_boxes: bool,
    pub(super) text: String,
    pub(super) answers: Vec<String>,
    pub(super) rationales: Vec<String>,
    pub(super) wants_reason: bool,
    pub(super) wants_effects: bool,
    /// The image with the names of its boxes, if it has been read.
    loaded: Option<(AnnotatedImage, Vec<String>)>,
}

impl Question {
    /// Takes two or more answers to choose from. Given none, a language model writes an answer and
    /// a reason.
    pub fn new(image: impl Into<PathBuf>, text: &str, answers: &[impl AsRef<str>]) -> Self {
        Self {
            image: image.into(),
            boxes: None,
            objects: Vec::new(),
            has_boxes: false,
            text: text.into(),
            answers: owned(answers),
            rationales: Vec::new(),
            wants_reason: answers.is_empty(),
            wants_effects: false,
            loaded: None,
        }
    }

    /// A VCR metadata file with the image's `boxes` and their `names`.
    pub fn with_boxes(self, metadata: impl Into<PathBuf>) -> Self {
        Self { boxes: Some(metadata.into()), has_boxes: true, loaded: None, ..self }
    }

    /// More objects, numbered after those that it has.
    pub fn with_objects(mut self, objects: impl IntoIterator<Item = Object>) -> Self {
        self.objects.extend(objects);
        self.has_boxes |= !self.objects.is_empty();
        self
    }

    /// Also measures the [`Effects`](crate::Effects) of hiding each object, at a pass for each.
    pub fn with_effects(self) -> Self {
        Self { wants_effects: true, ..self }
    }

    /// Adds the objects that `detector` finds.
    pub(crate) fn with_detections<B: Backend>(self, detector: &ObjectDetector<B>) -> Result<Self> {
        let question = self.loaded()?;
        let found = detector.detect(&[question.image()?.0.pixels])?.remove(0);
        Ok(Self { has_boxes: true, ..question.with_objects(objects(found)) })
    }

    /// Reads the image now, and only once.
    pub(crate) fn loaded(self) -> Result<Self> {
        Ok(Self { loaded: Some(self.image()?), ..self })
    }

    fn image(&self) -> Result<(AnnotatedImage, Vec<String>)> {
        match &self.loaded {
            Some(loaded) => Ok(loaded.clone()),
            None => Ok(AnnotatedImage::read(&self.image, self.boxes.as_deref())?),
        }
    }

    /// Two or more rationales, which are scored under the answer that the model picks.
    pub fn with_rationales(self, rationales: &[impl AsRef<str>]) -> Self {
        Self { rationales: owned(rationales), ..self }
    }

    /// If there are no rationales, a language model writes a reason for the answer that it picks.
    pub fn with_reason(self) -> Self {
        Self { wants_reason: true, ..self }
    }

    /// Refuses too few or too many choices.
    pub(crate) fn check_choices(&self) -> Result<()> {
        let Self { answers, rationales, .. } = self;
        for (kind, count) in [("answers", answers.len()), ("rationales", rationales.len())] {
            ensure!(
                (2..=MOST_CHOICES).contains(&count) || count == 0,
                "give 2 to {MOST_CHOICES} {kind} to choose from, not {count}"
            );
        }
        Ok(())
    }

    /// The image with all its boxes, and their names.
    pub(super) fn read(&self) -> Result<(AnnotatedImage, Vec<String>)> {
        self.check_choices()?;
        let (mut image, mut names) = self.image()?;
        image.add_boxes(&self.objects).map_err(|fault| anyhow!("the boxes: {fault}"))?;
        names.extend(self.objects.iter().map(|object| object.name.clone()));
        Ok((image, names))
    }

    pub(super) fn record(&self, names: Vec<String>) -> Result<Record> {
        Record::from_text(names, &self.text, &self.answers, &self.rationales)
            .map_err(|fault| anyhow!(fault))
    }
}

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().into()).collect()
}
