//! The verdicts on a split's questions, with their scores and their file.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use vcr_data::files::write_atomically;
use vcr_data::{Record, Sentence, Split, leaderboard};

use super::baselines::baselines;
use super::measures::Shown;
use crate::statistics::Clusters;
use crate::{ScoredQuestion, Scores, Verdict};

/// A run's scores on a labelled split, with what they were computed from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The scores.
    pub scores: Scores,
    /// Each question, in the split's order.
    pub questions: Vec<ScoredQuestion>,
    pub(super) shown: Vec<Shown>,
}

impl Evaluation {
    /// `verdicts` holds Q→A and QA→R for each of the split's questions.
    pub(crate) fn new(split: &Split, verdicts: Vec<[Verdict; 2]>) -> Result<Self> {
        Self::of_some(split, &Vec::from_iter(0..split.records().len()), verdicts)
    }

    /// The same for the questions at these `places`.
    pub(crate) fn of_some(
        split: &Split,
        places: &[usize],
        verdicts: Vec<[Verdict; 2]>,
    ) -> Result<Self> {
        let labels = split.labels()?;
        let scored = |(&place, verdicts): (&usize, _)| {
            ScoredQuestion::new(&split.records()[place], labels[place], verdicts)
        };
        let questions = Vec::from_iter(places.iter().zip(verdicts).map(scored));
        let files = Clusters::by_image(split);
        let shown =
            |question| Shown { file: files.of(question), objects: split.image_of(question) };
        let shown: Vec<_> = places.iter().copied().map(shown).collect();
        let asked =
            Vec::from_iter(places.iter().map(|&place| (&split.records()[place], labels[place])));
        let baselines = baselines(
            &asked,
            &Vec::from_iter(questions.iter().map(ScoredQuestion::has_rationales)),
        );
        Ok(Self {
            scores: Scores { baselines, ..Scores::new(questions.iter().zip(&shown)) },
            questions,
            shown,
        })
    }

    /// Gives each of the split's questions what was `written` for it, and scores that.
    pub(crate) fn with_explanations(mut self, split: &Split, written: Vec<Option<String>>) -> Self {
        self.questions
            .iter_mut()
            .zip(written)
            .for_each(|(question, text)| question.explanation = text);
        self.scores.explanations = super::explanations::score(split, &self.questions);
        self
    }

    pub(crate) fn has_rationales(&self) -> bool {
        self.questions.iter().any(ScoredQuestion::has_rationales)
    }

    /// Names choices that the model cannot tell apart.
    pub(crate) fn warn_of_ties(&self, split: &Split) {
        let records = HashMap::<_, _>::from_iter(
            split.records().iter().map(|record| (&record.annot_id, record)),
        );
        let mut tied = self.questions.iter().filter_map(|question| {
            let Record { annot_id, answer_choices, rationale_choices, .. } =
                records[&question.annot_id];
            Some((
                annot_id,
                question
                    .answers
                    .tied(answer_choices)
                    .or(question.rationales.tied(rationale_choices))?,
            ))
        });
        if let Some((id, choices)) = tied.next() {
            warning!("in {} questions, such as {id:?}, {}", 1 + tied.count(), tie(choices));
        }
    }

    /// Writes one JSON object per question.
    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(write_atomically(path, |file| {
            self.questions.iter().try_for_each(|question| {
                serde_json::to_writer(&mut *file, &compact_line(question))?;
                writeln!(file)
            })
        })?)
    }

    /// Reads back what [`write`](Self::write) made of `split`.
    pub(crate) fn read(path: &Path, split: &Split) -> Result<Self> {
        let read = || {
            let lines = std::fs::read_to_string(path)?;
            let questions = lines
                .lines()
                .map(serde_json::from_str)
                .collect::<Result<Vec<ScoredQuestion>, _>>()?;
            ensure!(questions.len() == split.records().len(), "questions are missing");
            let (verdicts, written): (Vec<_>, _) =
                questions.into_iter().map(|q| ([q.answers, q.rationales], q.explanation)).unzip();
            let counts = split.records().iter().flat_map(Record::choice_counts);
            ensure!(verdicts.iter().flatten().zip(counts).all(is_whole), "choices are missing");
            Ok(Self::new(split, verdicts)?.with_explanations(split, written))
        };
        read()
            .with_context(|| format!("{} is damaged; delete it to have it rebuilt", path.display()))
    }
}

/// Without the keys of what it lacks.
pub(super) fn compact_line(question: &ScoredQuestion) -> Value {
    let mut line = json!(question);
    if let Some(keys) = line.as_object_mut().filter(|_| !question.has_rationales()) {
        keys.retain(|key, _| !key.starts_with("rationale"));
    }
    if let [only] = question.evidence_objects[..] {
        line["evidence_object"] = only.into();
    }
    line
}

pub(super) fn tie([first, second]: [&Sentence; 2]) -> String {
    format!(
        "the model cannot tell {:?} from {:?}, so they tie",
        first.to_string(),
        second.to_string()
    )
}

pub(crate) fn judge_file(file: &Path, split: &Split) -> Result<Evaluation> {
    let labels = split.labels()?;
    if super::predictions::is_lines(file) {
        return super::predictions::judge(file, split);
    }
    let verdicts: Vec<_> = (leaderboard::read(file, split)?.iter().zip(labels))
        .map(|(row, labels)| {
            [0, 1 + labels.answer].map(|group| row.groups.get(group).cloned().unwrap_or_default())
        })
        .map(|tasks| tasks.map(|probabilities| Verdict { probabilities, maps: None }))
        .collect();
    Evaluation::new(split, verdicts)
}

fn is_whole((Verdict { probabilities, maps }, choices): (&Verdict, usize)) -> bool {
    (probabilities.len() == choices || probabilities.is_empty())
        && maps
            .iter()
            .all(|maps| maps.len() == probabilities.len() && maps.iter().all(|map| !map.is_empty()))
}
