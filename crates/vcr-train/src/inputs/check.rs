//! Validating a dataset folder.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::Result;
use vcr_data::{ImageCheck, MadeRationales, Overlap, Problem, Split};

use crate::process::Progress;

/// What [`check`] has found.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct CheckReport {
    /// The splits that are present.
    pub splits: BTreeMap<String, SplitReport>,
    /// Everything that would stop a run.
    pub problems: Vec<Problem>,
    /// What is legal but worth knowing.
    pub warnings: Vec<String>,
}

/// The valid part of one split.
#[derive(Clone, Debug, serde::Serialize)]
pub struct SplitReport {
    /// Questions whose record is valid.
    pub questions: usize,
    /// Those of them that have labels.
    pub labelled: usize,
    /// Their distinct images.
    pub images: usize,
    /// How many of their image files train has too; absent for train itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images_in_train: Option<usize>,
    /// Present if it has explanations, from which rationales are made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub made_rationales: Option<MadeRationales>,
}

/// Reads every split in `data` and, unless `records_only`, decodes every image.
pub fn check(data: &Path, records_only: bool) -> Result<CheckReport> {
    let (mut report, mut train) = (CheckReport::default(), None);
    for name in Split::names_in(data)? {
        let (split, mut problems) = match Split::read_leniently(data, name) {
            Err(vcr_data::Error::Invalid(problems)) => {
                report.problems.extend(problems);
                continue;
            }
            outcome => outcome?,
        };
        let split = split.with_made_rationales();
        report.warnings.extend(split.warnings());
        // VCR's test split has no labels, but no other is of much use without all of its own.
        if let Some(error) = split.labels().err().filter(|_| name != "test") {
            report.warnings.push(error.to_string());
        }
        if !records_only {
            let (images, warning) = check_images(&split);
            // A metadata file that cannot be read is listed once.
            let lines: HashSet<_> = images.problems.iter().map(|problem| problem.line).collect();
            let outlines = split.check_outlines().problems.into_iter();
            problems.extend(outlines.filter(|problem| !lines.contains(&problem.line)));
            problems.extend(images.problems);
            report.warnings.extend(warning);
        }
        if let Some(train) = &train {
            let overlap = split.overlap(train, !records_only);
            report.warnings.extend(repeats(&split, &overlap));
            problems.extend(overlap.problem);
        }
        problems.sort_by_key(|problem| (problem.file.clone(), problem.line));
        report.problems.extend(problems);
        let labelled = split.records().iter().filter(|record| record.labels.is_some()).count();
        report.splits.insert(
            name.into(),
            SplitReport {
                questions: split.records().len(),
                labelled,
                images: split.image_count(),
                made_rationales: split.made_rationales(),
                images_in_train: train
                    .as_ref()
                    .map(|train| split.shared_images(train, !records_only)),
            },
        );
        if name == "train" {
            train = Some(split);
        }
    }
    Ok(report)
}

/// Refuses to score `split` with a model that was trained on its questions.
pub fn refuse_overlap(split: &Split, train: &Split) -> Result<()> {
    let overlap = split.overlap(train, true);
    repeats(split, &overlap).iter().for_each(|warning| warning!("{warning}"));
    overlap.problem.map_or(Ok(()), |problem| Err(vcr_data::Error::from(problem).into()))
}

fn repeats(split: &Split, Overlap { lines, problem }: &Overlap) -> Option<String> {
    let (path, questions, all) = (split.path().display(), lines.len(), split.records().len());
    (questions > 0 && problem.is_none())
        .then(|| format!("{path}: {questions} of {all} questions are also in the training split, with a copy of their image"))
}

/// Decodes the split's images; the text is a warning.
pub(crate) fn check_images(split: &Split) -> (ImageCheck, Option<String>) {
    let progress =
        Progress::new(format!("checking {}", split.name()), split.image_count(), "images");
    let check = split.check_images(|| progress.advance(1));
    let warning = format!(
        "{}: {} boxes overhang their image and are clipped",
        split.path().display(),
        check.clipped_boxes
    );
    let warning = (check.clipped_boxes > 0).then_some(warning);
    (check, warning)
}
