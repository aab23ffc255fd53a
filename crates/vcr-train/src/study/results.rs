//! From a study's finished runs to its report.

use std::rc::Rc;

use anyhow::Result;
use vcr_data::Split;

use super::Study;
use super::folds::Folds;
use super::job::Job;
use super::plan::Plan;
use super::rounds::{Choice, Round};
use crate::report::{Comparison, Report, Trial, Trials, dataset_name, scope_of};
use crate::statistics::Clusters;
use crate::{Evaluation, Run};

pub fn report(
    study: &Study,
    title: String,
    plan: &Plan,
    mut rounds: Vec<Round>,
    choices: &[Choice],
    folds: Option<&Folds>,
) -> Result<Report> {
    let pool = folds.map(|folds| Split::read(&folds.pool, "val")).transpose()?;
    let pool =
        pool.map(|pool| if plan.uses_explanations() { pool.with_made_rationales() } else { pool });
    let trials = (0..plan.variants.len()).map(|variant| {
        let chosen: Option<Vec<_>> = choices.iter().map(|choice| choice.configs[variant]).collect();
        let Some(chosen) = chosen else {
            return Ok(Rc::new(Trials::new([plan.configs[plan.variants[variant][0]]
                .settings
                .clone()])));
        };
        trials_of(plan, &rounds, &chosen, pool.as_ref()).map(Rc::new)
    });
    let trials = trials.collect::<Result<Vec<_>>>()?;

    let split = pool.unwrap_or_else(|| rounds.swap_remove(0).reporting.swap_remove(0).split);
    let questions = split.records().len();
    let (scope, clusters) = if let Some(count) = study.folds {
        let (name, group) = (dataset_name(study.data()), study.group.name());
        let clusters = Clusters::new(split.records().iter().map(|record| study.group.of(record)));
        (
            format!("{questions} questions of {name}, cross-validated in {count} folds by {group}"),
            Some(clusters),
        )
    } else if let Some(scenes) = study.scenes() {
        let scope = format!(
            "{questions} {} questions of {} scenes, drawn anew for each seed",
            split.name(),
            scenes.level
        );
        (scope, (plan.seeds.len() == 1).then(|| Clusters::by_image(&split)))
    } else {
        (scope_of(&split, study.data()), Some(Clusters::by_image(&split)))
    };
    let tables = plan.tables.iter().map(|table| {
        let rows =
            table.rows.iter().map(|(name, variant)| (name.clone(), trials[*variant].clone()));
        Comparison::new(
            table.title.clone(),
            rows.collect(),
            table.baselines.clone(),
            clusters.as_ref(),
        )
    });
    let mut report = Report::new(title, split, scope, tables.collect());
    report.is_on_val &= folds.is_none();
    Ok(report)
}

/// `chosen` holds a variant's config in each round. A seed counts if it has finished in all.
fn trials_of(
    plan: &Plan,
    rounds: &[Round],
    chosen: &[usize],
    pool: Option<&Split>,
) -> Result<Trials> {
    let mut trials =
        Trials::new(chosen.iter().map(|&config| plan.configs[config].settings.clone()));
    for (index, dataset) in rounds[0].reporting.iter().enumerate() {
        for &seed in &dataset.place.seeds {
            let job = |(round, &config): (usize, &usize)| {
                Job::new(&rounds[round].reporting[index], plan, config, seed)
            };
            let jobs: Vec<_> = chosen.iter().enumerate().map(job).collect();
            if !jobs.iter().all(Job::is_finished) {
                continue;
            }
            let (mut runs, mut verdicts, mut reasoning) = (Vec::new(), Vec::new(), Vec::new());
            let mut written = Vec::new();
            for job in &jobs {
                let questions = job.evaluation()?.questions;
                reasoning.extend(job.reasoning()?);
                written.extend(questions.iter().map(|judged| judged.explanation.clone()));
                verdicts.extend(
                    questions.into_iter().map(|judged| [judged.answers, judged.rationales]),
                );
                runs.push(Run::open(&job.folder)?);
            }
            let split = pool.unwrap_or(&dataset.split);
            let evaluation = Evaluation::new(split, verdicts)?.with_explanations(split, written);
            let trial = Trial { reasoning, ..Trial::new(&runs, split, &evaluation)? };
            // The gallery has the first dataset's pictures.
            trials.add(Some(trial), if index == 0 { evaluation.questions } else { Vec::new() });
        }
    }
    Ok(trials)
}
