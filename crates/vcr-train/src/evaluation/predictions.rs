//! Predictions that a person can read: a JSON line per question, with its text and its objects.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::prelude::Backend;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use vcr_data::files::write_atomically;
use vcr_data::{Labels, Record, Sentence, Split, Task};

use super::ensemble::mean_verdict;
use super::results::compact_line;
use crate::inputs::DataLoader;
use crate::{Evaluation, ScoredQuestion, Trained, Verdict};

/// Whether a file of predictions has such lines, and is no leaderboard file.
pub fn is_lines(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("jsonl"))
}

/// What one model, or the mean of several, makes of a split without its labels. The rationales are
/// scored under the picked answer, and the picks take the labels' place. With `explain`, the first
/// model also writes a reason of at most so many tokens.
pub fn predict<B: Backend>(
    members: &[(Trained<B>, DataLoader)],
    explain: Option<usize>,
) -> Result<Vec<ScoredQuestion>> {
    let (first, loader) = &members[0];
    let records = loader.examples.split().records();
    let judge = |doing, task_of: &dyn Fn(usize) -> Task| {
        let each =
            members.iter().map(|(trained, loader)| trained.on(loader).judge_all(doing, task_of));
        let each = each.collect::<Result<Vec<_>>>()?;
        ensure!(
            each.iter().all(|verdicts| verdicts.len() == records.len()),
            "these runs leave out different invalid questions; `check` lists the problems"
        );
        Ok(Vec::from_iter(
            (0..records.len()).map(|at| mean_verdict(each.iter().map(|all| &all[at]).collect())),
        ))
    };
    let answers = judge("answering", &|_| Task::Answer)?;
    let picks = Vec::from_iter(answers.iter().map(Verdict::pick));
    let rationales = judge("picking rationales for", &|question| Task::Rationale(picks[question]))?;
    let written =
        explain.map(|most_tokens| first.on(loader).write(&picks, most_tokens)).transpose()?;
    let mut written = written.unwrap_or_default().into_iter();
    let question = |(record, (answers, rationales)): (_, (Verdict, Verdict))| {
        let labels = Labels { answer: answers.pick(), rationale: rationales.pick() };
        ScoredQuestion {
            explanation: written.next(),
            ..ScoredQuestion::new(record, labels, [answers, rationales])
        }
    };
    Ok(records.iter().zip(answers.into_iter().zip(rationales)).map(question).collect())
}

/// Writes a line for each of the split's `questions`. A dump `with_labels` also has every choice's map.
pub fn write(
    path: &Path,
    split: &Split,
    questions: &[ScoredQuestion],
    with_labels: bool,
) -> Result<()> {
    let regions = (0..split.image_count()).into_par_iter().map(|image| split.regions_of(image));
    let regions = regions.collect::<Result<Vec<_>, _>>()?;
    Ok(write_atomically(path, |file| {
        for (place, (record, question)) in split.records().iter().zip(questions).enumerate() {
            let mut line = if with_labels { compact_line(question) } else { json!({}) };
            describe(&mut line, record, question, &regions[split.image_of(place)]);
            writeln!(file, "{line}")?;
        }
        Ok(())
    })?)
}

fn describe(line: &mut Value, record: &Record, question: &ScoredQuestion, regions: &[[f32; 4]]) {
    line["id"] = json!(record.annot_id);
    line["image"] = json!(record.img_fn);
    line["question"] = json!(record.question.to_string());
    if let Some(text) = &question.explanation {
        line["explanation"] = json!(text);
    }
    let tasks = [
        ("answer", &question.answers, &record.answer_choices),
        ("rationale", &question.rationales, &record.rationale_choices),
    ];
    for (name, verdict, choices) in
        tasks.into_iter().filter(|task| !task.1.probabilities.is_empty())
    {
        line[name] = json!(choices[verdict.pick()].to_string());
        let task = &mut line[format!("{name}s")];
        task["choices"] = choices.iter().map(Sentence::to_string).collect();
        task["probabilities"] = json!(verdict.probabilities);
        let Some(map) = verdict.picked_map() else { continue };
        let names = ["whole image"].into_iter().chain(record.objects.iter().map(String::as_str));
        let object = |(place, ((name, corners), weight)): (usize, ((_, &[f32; 4]), _))| {
            let corners = corners.map(|at| (100.0 * f64::from(at)).round() / 100.0);
            json!({"tag": place.checked_sub(1), "name": name, "box": corners, "weight": weight})
        };
        task["attention"] = names.zip(regions).zip(map).enumerate().map(object).collect();
    }
}

/// What scoring reads of a line, which any tool may have written.
#[derive(Deserialize)]
struct Line {
    id: Value,
    answer: String,
    explanation: Option<String>,
}

/// Scores the answers of such a file, and any explanations. Its rationales were picked under its own
/// answers, which QA→R is not about.
pub fn judge(path: &Path, split: &Split) -> Result<Evaluation> {
    let (name, records) = (path.display(), split.records());
    let places = HashMap::<_, _>::from_iter(
        records.iter().zip(0..).map(|(record, at)| (&*record.annot_id, at)),
    );
    let (mut verdicts, mut written) = (vec![None; records.len()], vec![None; records.len()]);
    for (number, text) in (1..).zip(BufReader::new(vcr_data::files::open(path)?).lines()) {
        let read = || {
            let text = text.context("is not UTF-8; save it as UTF-8")?;
            let text = text.trim_start_matches('\u{feff}').trim();
            if text.is_empty() {
                return Ok(());
            }
            let Line { id, answer, explanation } = serde_json::from_str(text).map_err(|error| {
                let cause = error.to_string().replace(" at line 1 column ", " at column ");
                anyhow!("{cause}; write one JSON object per line, with `id`, the `answer` as text, and any `explanation`")
            })?;
            let id = id.as_str().map_or(id.to_string(), String::from);
            let place: usize = *places.get(&*id).with_context(|| {
                format!("{id:?} is not in {}; is this the right split?", split.path().display())
            })?;
            let is_picked =
                |choice: &Sentence| f64::from(choice.to_string().trim() == answer.trim());
            let probabilities = Vec::from_iter(records[place].answer_choices.iter().map(is_picked));
            ensure!(probabilities.contains(&1.0), "the `answer` {answer:?} is none of the choices");
            let earlier = verdicts[place]
                .replace([Verdict { probabilities, maps: None }, Verdict::default()]);
            ensure!(earlier.is_none(), "{id:?} has a line already; keep one");
            written[place] = explanation;
            Ok(())
        };
        read().with_context(|| format!("{name}, line {number}"))?;
    }
    if let Some(first) = verdicts.iter().position(Option::is_none) {
        bail!("{name} has no line for the question {:?}", records[first].annot_id);
    }
    // Leaving a hard question's explanation out must not raise the scores.
    if written.iter().any(Option::is_some) {
        written.iter_mut().for_each(|text| _ = text.get_or_insert_default());
    }
    Ok(Evaluation::new(split, verdicts.into_iter().flatten().collect())?
        .with_explanations(split, written))
}
