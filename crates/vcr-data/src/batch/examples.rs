//! A split joined with its features: the source of batches.

use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::{DType, Element};
use half::f16;
use rayon::prelude::*;

use super::images::ImageInput;
use super::objects::CORNERS;
use super::regions::Regions;
use super::{Batch, Candidate, InputShape, Objects, Padding, TaskInput, TextEncoding};
use crate::store::FeatureStore;
use crate::{Labels, Phrasing, Problem, Result, Sentence, Split, Task};

type WordEncoder = dyn Fn(&[Phrasing]) -> Vec<Vec<f16>> + Send + Sync;

/// Where frozen word features come from.
enum Words {
    Stored(FeatureStore),
    Computed { width: usize, encode: Box<WordEncoder> },
}

/// How large a question is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The tokens of its longest candidate, plus its objects and the rows of any other input.
    pub length: usize,
    /// Its answers and its rationales. Only questions with the same numbers can share a batch.
    pub choices: [usize; 2],
    /// Whether a length limit cut its text.
    pub text_is_cut: bool,
    /// Whether the object limit cut its objects.
    pub objects_are_cut: bool,
}

/// Makes batches from questions of a split, named by their indices.
pub struct Examples {
    split: Split,
    text: Arc<TextEncoding>,
    regions: Regions,
    words: Option<Words>,
    sentences: Option<FeatureStore>,
    image_inputs: Vec<(String, ImageInput)>,
    padding: Padding,
    is_staged: bool,
    answers_only: bool,
}

impl Examples {
    /// The content of a store whose images differ in their number of rows.
    pub const GRIDS: &str = "grids";

    /// The width of a region store for features of `width`.
    pub fn region_store_width(width: usize) -> usize {
        CORNERS + width
    }

    /// `regions` holds a [`region_entry`] for each of the split's images.
    pub fn new(split: Split, text: Arc<TextEncoding>, regions: FeatureStore) -> Self {
        let regions = Regions::new(regions);
        Self {
            split,
            text,
            regions,
            words: None,
            sentences: None,
            image_inputs: Vec::new(),
            padding: Padding::Exact,
            is_staged: false,
            answers_only: false,
        }
    }

    /// Adds frozen word features: entry `2q` has a row for each word of each Q→A candidate of
    /// question `q`, and entry `2q + 1` the same for QA→R under the correct answer. A store with
    /// five entries per question has QA→R under each answer.
    pub fn with_word_features(self, words: FeatureStore) -> Self {
        Self { words: Some(Words::Stored(words)), ..self }
    }

    /// Computes frozen word features for each batch, under any answer. `encode` gives each
    /// candidate a row of `width` per word.
    pub fn with_word_encoder(
        self,
        width: usize,
        encode: impl Fn(&[Phrasing]) -> Vec<Vec<f16>> + Send + Sync + 'static,
    ) -> Self {
        Self { words: Some(Words::Computed { width, encode: Box::new(encode) }), ..self }
    }

    /// Adds frozen vectors: one entry of one row for each of [`Split::distinct_sentences`].
    pub fn with_sentences(self, sentences: FeatureStore) -> Self {
        Self { sentences: Some(sentences), ..self }
    }

    /// Adds an input of a backbone's own. `store` has the same number of rows for each image or,
    /// if it holds [`GRIDS`](Self::GRIDS), a [`grid_entry`](super::grid_entry).
    pub fn with_image_input(mut self, name: &str, store: FeatureStore) -> Self {
        self.image_inputs.push((name.into(), ImageInput::Stored(store)));
        self
    }

    /// Adds such an input that is computed for each batch. `encode` gives the entries of some of
    /// the split's images: `dims` of rows and width or, if it `has_grids`, up to so many rows as a
    /// [`grid_entry`](super::grid_entry).
    pub fn with_image_encoder<E: std::fmt::Display>(
        mut self,
        name: &str,
        dims: [usize; 2],
        has_grids: bool,
        encode: impl Fn(&Split, &[usize]) -> Result<Vec<Vec<f16>>, E> + Send + Sync + 'static,
    ) -> Self {
        let encode = move |split: &Split, images: &[usize]| {
            Ok(encode(split, images)
                .map_err(|error| Problem::new(split.path(), format!("{error:#}")))?)
        };
        let input = ImageInput::Computed { dims, has_grids, encode: Box::new(encode) };
        self.image_inputs.push((name.into(), input));
        self
    }

    /// Leaves a batch's features in f16, as they are stored, which halves what
    /// [`into_backend`](Batch::into_backend) copies to a GPU. Call that before a model reads it.
    pub fn staged(self, is_staged: bool) -> Self {
        Self { is_staged, ..self }
    }

    /// Leaves the rationales out of each [`batch`](Self::batch).
    pub fn with_answers_only(self, answers_only: bool) -> Self {
        Self { answers_only, ..self }
    }

    /// Rounds the batches' sizes.
    pub fn with_padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// How the batches' sizes are rounded.
    pub fn padding(&self) -> Padding {
        self.padding
    }

    /// Keeps only the first annotated objects of an image.
    pub fn with_max_objects(mut self, max_objects: usize) -> Self {
        self.regions.max_objects = max_objects;
        self
    }

    /// Puts up to this many of an imported store's detections after the annotated objects.
    pub fn with_detections(mut self, most: usize) -> Self {
        self.regions.max_detections = most;
        self
    }

    /// Ties words to detections. Entry `q` has a row for each such word of question `q`: its
    /// sentence (the question, the answers, the rationales), its place there, and its detection.
    pub fn with_new_tags(mut self, new_tags: FeatureStore) -> Self {
        self.regions.new_tags = Some(new_tags);
        self
    }

    /// The questions.
    pub fn split(&self) -> &Split {
        &self.split
    }

    /// The sizes of what the batches hold.
    pub fn shape(&self) -> InputShape {
        let word_width = self.words.as_ref().map(|words| match words {
            Words::Stored(store) => store.manifest().width,
            Words::Computed { width, .. } => *width,
        });
        let sentence_width = self.sentences.as_ref().map(|store| store.manifest().width);
        self.text.input_shape(
            self.regions.store.manifest().width - CORNERS,
            word_width,
            sentence_width,
        )
    }

    /// The size of every question, with its rationales under the correct answer or, without
    /// labels, under each answer.
    pub fn extents(&self) -> Vec<Extent> {
        let records = self.split.records().par_iter().enumerate();
        records
            .map_init(Default::default, |counts, (question, record)| {
                let (tokens, text_is_cut) = self.text.longest_candidate(record, counts);
                Extent {
                    length: tokens + self.region_count(question) + self.image_rows(question),
                    choices: record.choice_counts(),
                    text_is_cut,
                    objects_are_cut: record.objects.len() > self.regions.max_objects,
                }
            })
            .collect()
    }

    /// Both tasks of labelled questions.
    pub fn batch<B: Backend>(&self, questions: &[usize], device: &B::Device) -> Result<Batch<B>> {
        let dtype = if self.is_staged { DType::F16 } else { B::FloatElem::dtype() };
        let labels =
            questions.iter().map(|&q| self.split.labels_of(q)).collect::<Result<Vec<_>>>()?;
        if let Some(Words::Stored(store)) = &self.words {
            store.will_read(questions.iter().zip(&labels).flat_map(|(&question, labels)| {
                [Task::Answer, Task::Rationale(labels.answer)]
                    .map(|task| self.word_entry(store, question, task))
            }));
        }
        let objects = self.objects(questions, dtype, device)?;
        let asked = |task: fn(&Labels) -> Task| {
            Vec::from_iter(questions.iter().copied().zip(labels.iter().map(task)))
        };
        let answers = self.task_input(&asked(|_| Task::Answer), objects)?;
        let rationales = if self.answers_only {
            Vec::new()
        } else {
            asked(|labels| Task::Rationale(labels.answer))
        };
        let rationales = self.task_input_like(&rationales, &answers)?;
        let tensor = |label: fn(&Labels) -> usize| {
            let values: Vec<_> = labels.iter().map(|labels| label(labels) as i32).collect();
            Tensor::from_ints(&values[..], device)
        };
        let evidence = questions.iter().map(|&question| {
            let places = self.split.records()[question].evidence.iter().map(|object| 1 + object);
            places.filter(|&place| place < self.regions.annotated(&self.split, question)).collect()
        });
        Ok(Batch {
            evidence: evidence.collect(),
            answers,
            rationales,
            answer_labels: tensor(|labels| labels.answer),
            rationale_labels: tensor(|labels| labels.rationale),
        })
    }

    /// The padded object lists of questions.
    pub fn objects<B: Backend>(
        &self,
        questions: &[usize],
        dtype: DType,
        device: &B::Device,
    ) -> Result<Objects<B>> {
        let Self { regions, split, padding, .. } = self;
        regions.store.will_read(questions.iter().map(|&question| split.image_of(question)));
        let entries = questions.iter().map(|&question| regions.entry(split, question));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let entries: Vec<_> = entries.iter().map(AsRef::as_ref).collect();
        let names = (questions.iter())
            .map(|&q| &split.records()[q].objects[..regions.annotated(split, q) - 1]);
        let objects = Objects::new(&entries, self.shape().object_width, *padding, dtype, device)
            .with_classes(names);
        Ok(if regions.has_whole_image() { objects } else { objects.without_whole_image() })
    }

    /// One task of each question. Where stored word features know only the correct answer,
    /// rationales under any other are an error; see [`with_word_encoder`](Self::with_word_encoder).
    pub fn task_input<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        objects: Objects<B>,
    ) -> Result<TaskInput<B>> {
        self.with_image_inputs(self.text_input(asked, objects)?, asked)
    }

    /// The same with the objects and the images of `other`, which is of the same questions.
    pub fn task_input_like<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        other: &TaskInput<B>,
    ) -> Result<TaskInput<B>> {
        Ok(TaskInput {
            image_inputs: other.image_inputs.clone(),
            image_grids: other.image_grids.clone(),
            ..self.text_input(asked, other.objects.clone())?
        })
    }

    /// For a model that writes its own response: each question has one candidate, whose response is
    /// a placeholder. The question need have no choices for the task.
    pub fn prompts<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        objects: Objects<B>,
    ) -> Result<TaskInput<B>> {
        let placeholder = Sentence::from_text("?");
        let candidate = |&(question, task): &(usize, Task)| {
            let phrasing = self.split.records()[question].phrasing(task, &placeholder);
            self.text.encode(&phrasing, self.regions.annotated(&self.split, question))
        };
        let input = TaskInput::new(objects, asked.iter().map(candidate).collect(), self.padding);
        self.with_image_inputs(input, asked)
    }

    fn with_image_inputs<B: Backend>(
        &self,
        mut input: TaskInput<B>,
        asked: &[(usize, Task)],
    ) -> Result<TaskInput<B>> {
        let images =
            Vec::from_iter(asked.iter().map(|&(question, _)| self.split.image_of(question)));
        for (name, own) in &self.image_inputs {
            input = own.add_to(input, name, &self.split, &images)?;
        }
        Ok(input)
    }

    fn image_rows(&self, question: usize) -> usize {
        self.image_inputs.iter().map(|(_, own)| own.rows(self.split.image_of(question))).sum()
    }

    fn text_input<B: Backend>(
        &self,
        asked: &[(usize, Task)],
        objects: Objects<B>,
    ) -> Result<TaskInput<B>> {
        let mut candidates = Vec::new();
        for (earlier, &(question, task)) in asked.iter().enumerate() {
            let own = self.candidates(question, task)?;
            if candidates.len() != earlier * own.len() {
                let message = "has another number of choices than the others in its batch; group the questions by `Extent::choices`";
                return Err(Problem::new(self.split.path(), message)
                    .on_line(self.split.records()[question].line)
                    .into());
            }
            candidates.extend(own);
        }
        let mut input = TaskInput::new(objects, candidates, self.padding);
        if input.candidates.is_empty() {
            return Ok(input);
        }
        if let Some(store) = &self.sentences {
            let places = || {
                asked
                    .iter()
                    .flat_map(|&(question, task)| self.split.sentence_places(question, task))
            };
            store.will_read(places().flatten());
            let vectors =
                places().map(|place| place.map(|place| store.entry_of_rows(place, 1)).transpose());
            input =
                input.with_sentences(&vectors.collect::<Result<Vec<_>>>()?, store.manifest().width);
        }
        Ok(match &self.words {
            None => input,
            Some(Words::Stored(store)) => {
                let entries = (asked.iter().zip(input.candidates.chunks(input.dims()[1])))
                    .map(|(&(question, task), candidates)| {
                        self.check_is_stored(store, question, task)?;
                        let rows = candidates.iter().map(|c| c.tokens().count()).sum();
                        store.entry_of_rows(self.word_entry(store, question, task), rows)
                    })
                    .collect::<Result<Vec<_>>>()?;
                input.with_word_features(&entries, store.manifest().width)
            }
            Some(Words::Computed { width, encode }) => {
                let phrasings: Vec<_> = (asked.iter())
                    .flat_map(|&(question, task)| self.split.records()[question].phrasings(task))
                    .collect();
                input.with_word_features(&encode(&phrasings), *width)
            }
        })
    }

    /// Features under the correct answer would give the label away under any other.
    fn check_is_stored(&self, store: &FeatureStore, question: usize, task: Task) -> Result<()> {
        if let Task::Rationale(answer) = task
            && store.manifest().entries == 2 * self.split.records().len()
            && self.split.labels_of(question)?.answer != answer
        {
            let message = "its stored word features have rationales under the correct answer only; compute the others with `Examples::with_word_encoder`";
            return Err(Problem::new(self.split.path(), message).into());
        }
        Ok(())
    }

    fn word_entry(&self, store: &FeatureStore, question: usize, task: Task) -> usize {
        match (store.manifest().entries / self.split.records().len(), task) {
            (entries, Task::Answer) => entries * question,
            (2, Task::Rationale(_)) => 2 * question + 1,
            (entries, Task::Rationale(answer)) => entries * question + 1 + answer,
        }
    }

    fn region_count(&self, question: usize) -> usize {
        self.regions.annotated(&self.split, question)
            + self.regions.detections(&self.split, question)
    }

    fn candidates(&self, question: usize, task: Task) -> Result<Vec<Candidate>> {
        let phrasings = self.regions.phrasings(&self.split, question, task)?;
        let regions = self.region_count(question);
        Ok(phrasings.iter().map(|phrasing| self.text.encode(phrasing, regions)).collect())
    }
}
