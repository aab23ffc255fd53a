//! One question of the user's own.

mod picture;

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use burn::prelude::*;
use vcr_data::batch::{Objects, Padding, TaskInput};
use vcr_data::{AnnotatedImage, Record, Task, read_outlines};
use vcr_models::Backbone;

use crate::features::word_rows;
use crate::{Trained, Verdict};

const MOST_CHOICES: usize = 64;

/// A question about an image, in plain text. `[0]` points at the first box.
#[derive(Clone, Debug)]
pub struct Question {
    image: PathBuf,
    boxes: Option<PathBuf>,
    text: String,
    answers: Vec<String>,
    rationales: Vec<String>,
}

impl Question {
    /// Takes two or more answers to choose from.
    pub fn new(image: impl Into<PathBuf>, text: &str, answers: &[impl AsRef<str>]) -> Self {
        Self {
            image: image.into(),
            boxes: None,
            text: text.into(),
            answers: owned(answers),
            rationales: Vec::new(),
        }
    }

    /// A VCR metadata file with the image's `boxes` and their `names`.
    pub fn with_boxes(self, metadata: impl Into<PathBuf>) -> Self {
        Self { boxes: Some(metadata.into()), ..self }
    }

    /// Two or more rationales, which are scored under the answer that the model picks.
    pub fn with_rationales(self, rationales: &[impl AsRef<str>]) -> Self {
        Self { rationales: owned(rationales), ..self }
    }

    fn read(&self) -> Result<(AnnotatedImage, Record)> {
        let Self { image, boxes, text, answers, rationales } = self;
        for (kind, count) in [("answers", answers.len()), ("rationales", rationales.len())] {
            ensure!(
                (2..=MOST_CHOICES).contains(&count) || (kind, count) == ("rationales", 0),
                "give 2 to {MOST_CHOICES} {kind} to choose from, not {count}"
            );
        }
        let (image, names) = AnnotatedImage::read(image, boxes.as_deref())?;
        let hint = if boxes.is_none() { "; tags need the image's boxes, from --boxes" } else { "" };
        let record = Record::from_text(names, text, answers, rationales)
            .map_err(|fault| anyhow!("{fault}{}", if fault.contains("tag") { hint } else { "" }))?;
        Ok((image, record))
    }
}

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().into()).collect()
}

/// What a model has made of a [`Question`].
#[derive(Clone, Debug)]
pub struct Reply {
    /// The answers' probabilities and maps.
    pub answers: Verdict,
    /// The same for the rationales, if there were any.
    pub rationales: Option<Verdict>,
    question: Question,
    image: AnnotatedImage,
}

impl Reply {
    /// The most probable answer.
    pub fn answer(&self) -> &str {
        &self.question.answers[self.answers.pick()]
    }

    /// The most probable rationale for that answer.
    pub fn rationale(&self) -> Option<&str> {
        Some(&self.question.rationales[self.rationales.as_ref()?.pick()])
    }
}

impl<B: Backend, M: Backbone<B>> Trained<B, M> {
    /// Answers a question, computing its features on the spot.
    pub fn ask(&self, question: &Question) -> Result<Reply> {
        crate::backend::faults::checked::<B, _>(&self.device, || self.reply(question))
    }

    fn reply(&self, question: &Question) -> Result<Reply> {
        let (mut image, record) = question.read()?;
        let most = self.settings.objects.max_objects;
        if record.objects.len() > most {
            eprintln!("warning: `objects.max_objects` leaves out all but the first {most} boxes");
            image.regions.truncate(1 + most);
        }
        let is_imported = self.settings.text.imported().is_some();
        let Some((_, encoder)) = self.encoders.regions.as_ref().filter(|_| !is_imported) else {
            bail!("this run reads imported features, which cannot be computed for a new question");
        };
        if let Some(boxes) = question.boxes.as_ref().filter(|_| encoder.needs_outlines()) {
            image.outlines = read_outlines(boxes, record.objects.len())?;
        }
        let entry = encoder.entry(&image, &encoder.encode(std::slice::from_ref(&image))[0]);
        let objects = Objects::new(&[&entry], encoder.width(), Padding::Exact, &self.device)
            .with_classes([&record.objects[..image.regions.len() - 1]]);

        let judge = |task| -> Result<Verdict> {
            let phrasings = record.phrasings(task);
            let candidates: Vec<_> = phrasings
                .iter()
                .map(|phrasing| self.text.encode(phrasing, image.regions.len()))
                .collect();
            if candidates.iter().any(|candidate| candidate.is_cut) {
                eprintln!("warning: `text.max_pieces` cuts the text");
            }
            let mut input = TaskInput::new(objects.clone(), candidates, Padding::Exact);
            if let Some((_, encoder)) = &self.encoders.words {
                input = input.with_word_features(&word_rows(encoder, &phrasings), encoder.width());
            }
            let prediction = self.networks.for_task(task).forward(&input);
            Ok(Verdict::read_all(prediction, &input, [&record], task)?.remove(0))
        };
        let answers = judge(Task::Answer)?;
        let rationales =
            (!question.rationales.is_empty()).then(|| judge(Task::Rationale(answers.pick())));
        Ok(Reply {
            rationales: rationales.transpose()?,
            answers,
            question: question.clone(),
            image,
        })
    }
}
