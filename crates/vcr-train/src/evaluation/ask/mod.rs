//! One question of the user's own.

mod effects;
mod picture;
mod question;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use vcr_data::scenes::Scenes;
use vcr_data::{
    AnnotatedImage, BoxOrigin, Object, Record, Sentence, Task, grid_cells, read_outlines,
};
use vcr_models::Backbone;

use super::MOST_TOKENS;
use super::results::tie;
use crate::inputs::{CheckedSplit, DataLoader, Features, reads_outlines};
use crate::settings::{ObjectSettings, TextInput};
use crate::{ObjectDetector, Trained, Verdict};
pub use effects::Effects;
pub use question::Question;

/// What a model has made of a [`Question`].
#[derive(Clone, Debug)]
pub struct Reply {
    /// The answers' probabilities and maps.
    pub answers: Verdict,
    /// The same for the rationales, if there were any.
    pub rationales: Option<Verdict>,
    /// The objects that the model saw, in the order of their tags.
    pub objects: Vec<Object>,
    /// What hiding each of them changes, if the question [asked for that](Question::with_effects).
    pub effects: Option<Effects>,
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
    /// Answers a question, computing its features on the spot. If it has no boxes, it gets such as
    /// the run was trained on: a detector's, or the grid.
    pub fn ask(&self, question: &Question) -> Result<Reply> {
        crate::backend::faults::checked::<B, _>(&self.device, || self.reply(question.clone()))
    }

    fn reply(&self, mut question: Question) -> Result<Reply> {
        ensure!(
            self.encoders.regions.is_some() && self.settings.text.imported().is_none(),
            "this run reads imported features, which cannot be computed for a new question"
        );
        let (mut record, mut image) = self.read(&question)?;
        self.warn_of_unknown_words(&record);
        let features = Features::in_memory(&self.encoders, &self.settings);
        let load = |record: &Record| {
            let split = CheckedSplit::of_question(record.clone(), image.clone());
            self.loader(features.examples(split, self.text.clone())?)
        };
        // What the model writes becomes the task's only choice, which gives it a map.
        let write = |record: &mut Record, task| {
            let input = self.on(&load(record)?).prompts(&[(0, task)])?;
            let written = self.networks.for_task(task).generate(&input, MOST_TOKENS);
            let remedy = if task == Task::Answer {
                "give two or more answers"
            } else {
                "leave out --explain, or give rationales to choose from"
            };
            let text = written
                .with_context(|| {
                    format!("only a language model such as `smolvlm` writes text; {remedy}")
                })?
                .remove(0);
            ensure!(!text.is_empty(), "the model has written nothing; give it two or more choices");
            let sentence = record.with_tags(&text);
            *choices_of(record, task) = vec![sentence.clone()];
            Ok(sentence.to_string())
        };
        let judge = |loader: &DataLoader, task| {
            let inference = self.on(loader);
            let verdict = inference.judge(&inference.input(&[0], task)?, &[0], task)?.remove(0);
            if let Some(choices) = verdict.tied(loader.examples.split().records()[0].choices(task))
            {
                warning!("{}", tie(choices));
            }
            anyhow::Ok(verdict)
        };

        if question.answers.is_empty() {
            question.answers.push(write(&mut record, Task::Answer)?);
        }
        let mut loader = load(&record)?;
        let answers = judge(&loader, Task::Answer)?;
        let task = Task::Rationale(answers.pick());
        if question.rationales.is_empty() && question.wants_reason {
            question.rationales.push(write(&mut record, task)?);
            loader = load(&record)?;
        }
        let rationales =
            (!question.rationales.is_empty()).then(|| judge(&loader, task)).transpose()?;

        image.regions.truncate(1 + self.settings.objects.max_objects);
        let objects = record.objects.iter().zip(&image.regions[1..]);
        let objects = Vec::from_iter(objects.map(|(name, &corners)| Object::new(name, corners)));
        let measure = || {
            let on = |task, verdict| self.on(&loader).effects(task, verdict, objects.len());
            anyhow::Ok(Effects {
                answer: on(Task::Answer, &answers)?,
                rationale: rationales.as_ref().map(|verdict| on(task, verdict)).transpose()?,
            })
        };
        let effects = question.wants_effects.then(measure).transpose()?;
        Ok(Reply { answers, rationales, objects, effects, question, image })
    }

    /// The question as a dataset's record, with its image and the boxes that the run is used to.
    fn read(&self, question: &Question) -> Result<(Record, AnnotatedImage)> {
        let (mut image, mut names) = question.read()?;
        let knows_only_scenes = self.run.as_ref().is_some_and(|run| run.inputs.is_generated)
            && self.settings.objects.encoder == ObjectSettings::PIXELS
            && self.needs.region_encoder.is_none();
        if knows_only_scenes {
            ensure!(
                Scenes::could_have_drawn(&image, &names),
                "this run sees only the colours and edges of generated scenes, so its answer about any other picture would mean nothing; leave the run out, or train the preset `siglip` on photographs"
            );
            ensure!(
                question.has_boxes,
                "this run answers from a scene's boxes; name its metadata file with --boxes"
            );
        }
        let detector = match self.box_origin().filter(|_| !question.has_boxes) {
            None => None,
            Some(BoxOrigin::Grid) => {
                image.regions.extend(grid_cells(image.pixels.dimensions()));
                return Ok((question.record(names)?.on_grid(), image));
            }
            Some(BoxOrigin::Annotated) => Some(None),
            Some(BoxOrigin::Detected(settings)) => Some(Some(settings)),
        };
        if let Some(settings) = detector {
            let detect = || {
                question
                    .clone()
                    .with_detections(&ObjectDetector::<B>::new(settings, &self.device)?)?
                    .read()
            };
            (image, names) = detect().context("this run answers from boxes, and detecting them failed; give them with --box or --boxes")?;
        }
        if let Some(boxes) =
            question.boxes.as_ref().filter(|_| reads_outlines(&self.settings, &self.needs))
        {
            image.outlines = read_outlines(boxes, names.len() - question.objects.len())?;
        }
        Ok((question.record(names)?, image))
    }

    fn warn_of_unknown_words(&self, record: &Record) {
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
}

fn choices_of(record: &mut Record, task: Task) -> &mut Vec<Sentence> {
    if task == Task::Answer { &mut record.answer_choices } else { &mut record.rationale_choices }
}
