//! One question of the user's own.

mod picture;
mod question;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use vcr_data::batch::{Objects, Padding, TaskInput};
use vcr_data::scenes::Scenes;
use vcr_data::{AnnotatedImage, Object, Record, Sentence, Task, read_outlines};
use vcr_models::Backbone;

use crate::inputs::{rounded, word_rows};
use crate::settings::{ObjectSettings, TextInput};
use crate::{Trained, Verdict};
pub use question::Question;

/// Of an answer or a reason that a model writes.
const MOST_TOKENS: usize = 64;

/// What a model has made of a [`Question`].
#[derive(Clone, Debug)]
pub struct Reply {
    /// The answers' probabilities and maps.
    pub answers: Verdict,
    /// The same for the rationales, if there were any.
    pub rationales: Option<Verdict>,
    /// The objects that the model saw, in the order of their tags.
    pub objects: Vec<Object>,
    question: Question,
    image: AnnotatedImage,
}

impl Reply {
    /// The most probable answer, or the one that the model has written.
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

    /// Warns where a question is unlike any that the run has learnt from.
    fn warn_if_unfamiliar(&self, image: &AnnotatedImage, record: &Record) {
        let encoder = self.encoders.regions.as_ref().map(|(input, _)| input.name.as_str());
        if encoder == Some(ObjectSettings::PIXELS)
            && !Scenes::could_have_drawn(image, &record.objects)
        {
            warning!(
                "this run sees only the colours and edges of generated scenes, so its answer about any other picture means nothing; train a preset such as `vanilla` on photographs"
            );
        }
        self.warn_if_new_task(!record.rationale_choices.is_empty());
        if record.objects.is_empty() && !self.needs.is_zero_shot {
            warning!(
                "there are no boxes, and this run has learnt to answer from boxes, so it may ignore the picture; give them with --boxes, or add --detect"
            );
        }
        if self.needs.reads_text {
            return;
        }
        let vocabulary = self.text.vocabulary();
        let tasks = [Task::Answer, Task::Rationale(0)].into_iter();
        let tasks = tasks.filter(|_| !record.answer_choices.is_empty());
        let unknown: BTreeSet<_> = (Vec::from_iter(tasks.flat_map(|task| record.phrasings(task)))
            .iter())
        .flat_map(|phrasing| phrasing.question.iter().chain(&phrasing.response))
        .filter(|word| {
            !word.is_person && vocabulary.pieces(word.text).contains(&vocabulary.unknown())
        })
        .map(|word| word.text)
        .collect();
        if !unknown.is_empty() {
            let cause = if self.settings.text.input == TextInput::Learnt {
                "were not in its training split"
            } else {
                "are not in its tokeniser"
            };
            warning!(
                "these words are all the same to this run, since they {cause}: {}",
                Vec::from_iter(unknown).join(", ")
            );
        }
    }

    fn reply(&self, question: &Question) -> Result<Reply> {
        let ((mut image, names), mut question) = (question.read()?, question.clone());
        let mut record = question.record(names)?;
        self.warn_if_unfamiliar(&image, &record);
        let most = self.settings.objects.max_objects;
        if record.objects.len() > most {
            warning!("`objects.max_objects` leaves out all but the first {most} boxes");
            image.regions.truncate(1 + most);
        }
        let is_imported = self.settings.text.imported().is_some();
        let Some((id, encoder)) = self.encoders.regions.as_ref().filter(|_| !is_imported) else {
            bail!("this run reads imported features, which cannot be computed for a new question");
        };
        if let Some(boxes) = question.boxes.as_ref().filter(|_| encoder.needs_outlines()) {
            image.outlines = read_outlines(boxes, record.objects.len() - question.objects.len())?;
        }
        let images = std::slice::from_ref(&image);
        let features = encoder.encode(images);
        id.check_sizes(&features, [image.regions.len() * encoder.width()].into_iter())?;
        let entry = encoder.entry(&image, &features[0]);
        let mut own_inputs = Vec::new();
        for (id, encoder) in &self.encoders.images {
            let (mut features, [rows, width]) = (encoder.encode(images), encoder.dims());
            id.check_sizes(&features, [rows * width].into_iter())?;
            own_inputs.push((&id.name, rounded(features.remove(0)), width));
        }
        let objects = Objects::new(
            &[&entry],
            encoder.width(),
            Padding::Exact,
            burn::tensor::DType::F32,
            &self.device,
        )
        .with_classes([&record.objects[..image.regions.len() - 1]]);

        let input_of = |record: &Record, task| {
            let phrasings = record.phrasings(task);
            let candidates: Vec<_> = phrasings
                .iter()
                .map(|phrasing| self.text.encode(phrasing, image.regions.len()))
                .collect();
            if candidates.iter().any(|candidate| candidate.is_cut) {
                warning!("`text.max_pieces` cuts the text");
            }
            let mut input = TaskInput::new(objects.clone(), candidates, Padding::Exact);
            if let Some((_, encoder)) = &self.encoders.words {
                input = input.with_word_features(&word_rows(encoder, &phrasings), encoder.width());
            }
            if let Some((_, encoder)) = &self.encoders.sentences {
                let texts = record.written_out(task);
                let distinct = Vec::from_iter(BTreeSet::from_iter(texts.iter().flatten().cloned()));
                let vectors = rounded(encoder.encode(&distinct));
                let vector = |text: &Option<String>| {
                    vectors
                        .chunks(encoder.width())
                        .nth(distinct.binary_search(text.as_ref()?).ok()?)
                };
                input = input
                    .with_sentences(&Vec::from_iter(texts.iter().map(vector)), encoder.width());
            }
            for (name, entry, width) in &own_inputs {
                input = input.with_image_input(name, &[entry], *width);
            }
            input
        };
        let judge = |record: &Record, task| {
            let input = input_of(record, task);
            let prediction = self.networks.for_task(task).forward(&input);
            anyhow::Ok(Verdict::read_all(prediction, &input, [record], task)?.remove(0))
        };
        // What the model writes becomes the task's only choice, which gives it a map.
        let write = |record: &mut Record, task| {
            set_only_choice(record, task, "?");
            let written =
                self.networks.for_task(task).generate(&input_of(record, task), MOST_TOKENS);
            let text = written
                .context(
                    "only a language model such as `smolvlm` writes text; give two or more choices",
                )?
                .remove(0);
            ensure!(!text.is_empty(), "the model has written nothing; give it two or more choices");
            set_only_choice(record, task, &text);
            Ok(text)
        };
        if question.answers.is_empty() {
            question.answers.push(write(&mut record, Task::Answer)?);
        }
        let answers = judge(&record, Task::Answer)?;
        let task = Task::Rationale(answers.pick());
        if question.rationales.is_empty() && question.wants_reason {
            question.rationales.push(write(&mut record, task)?);
        }
        Ok(Reply {
            rationales: (!question.rationales.is_empty())
                .then(|| judge(&record, task))
                .transpose()?,
            answers,
            objects: record
                .objects
                .iter()
                .zip(&image.regions[1..])
                .map(|(name, &corners)| Object::new(name, corners))
                .collect(),
            question,
            image,
        })
    }
}

/// Brackets in `text` are no tags.
fn set_only_choice(record: &mut Record, task: Task, text: &str) {
    let choices = if task == Task::Answer {
        &mut record.answer_choices
    } else {
        &mut record.rationale_choices
    };
    *choices = vec![Sentence::from_text(&text.replace('[', "(").replace(']', ")"))];
}
