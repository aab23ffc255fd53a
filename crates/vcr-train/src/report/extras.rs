//! What a report finds out about one run.

use anyhow::Result;
use burn::prelude::Backend;
use vcr_data::Split;

use super::Trial;
use crate::evaluation::{MOST_TOKENS, Subject, predictions};
use crate::{Run, ScoredQuestion, Source};

/// What a report can show beside the scores.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Extras {
    /// Have every language model write a reason for its answers [default: those that have learnt to]
    #[arg(long)]
    explain: bool,
    /// Also measure each run's reasoning, as eval --faithfulness does
    #[arg(long)]
    faithfulness: bool,
}

impl Extras {
    /// The run's scores, if `split` has labels, and its questions.
    pub(super) fn judge<B: Backend>(
        self,
        run: &Run,
        source: &Source,
        split: &Split,
        device: &B::Device,
    ) -> Result<(Option<Trial>, Vec<ScoredQuestion>)> {
        let trained = run.load::<B>(device)?;
        let explain = (self.explain && trained.needs.can_write)
            .then_some(MOST_TOKENS)
            .or(trained.learnt_writing());
        let is_labelled = split.records().iter().any(|record| record.labels.is_some());
        let loader =
            if is_labelled { trained.labelled(source)? } else { trained.unlabelled(source)? };
        Subject::from(run.clone()).check_count(loader.planner.questions.len(), split)?;
        if !is_labelled {
            return Ok((None, predictions::predict(&[(trained, loader)], explain)?));
        }
        let evaluation = trained.evaluate_and_explain(&loader, explain)?;
        let mut trial = Trial::new(std::slice::from_ref(run), split, &evaluation)?;
        if self.faithfulness {
            trial.reasoning = trained.reasoning(source, &loader, &evaluation)?;
        }
        Ok((Some(trial), evaluation.questions))
    }
}
