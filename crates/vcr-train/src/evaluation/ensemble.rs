//! Several runs as one: the mean of their probabilities.

use anyhow::{Context, Result, ensure};
use vcr_data::leaderboard::Probabilities;

use crate::{Evaluation, Scores, Verdict};

impl Evaluation {
    /// Averages the probabilities of several evaluations of one split, and the maps where all have
    /// them over the same objects.
    pub fn ensemble(members: &[Self]) -> Result<Self> {
        let first = members.first().context("an ensemble needs a run")?;
        let ids =
            |member: &Self| Vec::from_iter(member.questions.iter().map(|q| q.annot_id.clone()));
        ensure!(
            members.iter().all(|member| ids(member) == ids(first)),
            "these runs leave out different invalid questions; `check` lists the problems"
        );
        if members.len() == 1 {
            return Ok(first.clone());
        }
        let mut questions = first.questions.clone();
        for (index, question) in questions.iter_mut().enumerate() {
            let all = || members.iter().map(|member| &member.questions[index]);
            question.answers = mean_verdict(all().map(|question| &question.answers).collect());
            question.rationales =
                mean_verdict(all().map(|question| &question.rationales).collect());
        }
        let (shown, baselines) = (first.shown.clone(), first.scores.baselines.clone());
        Ok(Self {
            scores: Scores { baselines, ..Scores::new(questions.iter().zip(&shown)) },
            questions,
            shown,
        })
    }
}

/// `members` holds each run's rows for one split.
pub fn mean_predictions(members: &[Vec<Probabilities>]) -> Vec<Probabilities> {
    let row = |(index, row): (usize, &Probabilities)| {
        let mut all = Vec::from_iter(members.iter().map(|member| &member[index].groups));
        // Only the tasks that every run has.
        all.sort_by_key(|groups| groups.len());
        let groups = mean_matrix(all);
        Probabilities::new(&row.id, groups)
    };
    members[0].iter().enumerate().map(row).collect()
}

pub(super) fn mean_verdict(verdicts: Vec<&Verdict>) -> Verdict {
    // A run that has ignored the explanations has no rationales to judge.
    if verdicts.iter().any(|verdict| verdict.probabilities.is_empty()) {
        return Verdict::default();
    }
    let maps: Option<Vec<_>> = verdicts.iter().map(|verdict| verdict.maps.as_ref()).collect();
    let maps = maps.filter(|maps| maps.iter().all(|own| own[0].len() == maps[0][0].len()));
    Verdict {
        probabilities: mean_row(verdicts.iter().map(|verdict| &verdict.probabilities).collect()),
        maps: maps.map(mean_matrix),
    }
}

fn mean_matrix(all: Vec<&Vec<Vec<f64>>>) -> Vec<Vec<f64>> {
    (0..all[0].len()).map(|row| mean_row(all.iter().map(|rows| &rows[row]).collect())).collect()
}

fn mean_row(all: Vec<&Vec<f64>>) -> Vec<f64> {
    (0..all[0].len())
        .map(|at| all.iter().map(|row| row[at]).sum::<f64>() / all.len() as f64)
        .collect()
}
