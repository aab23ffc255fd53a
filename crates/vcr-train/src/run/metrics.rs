//! `metrics.jsonl`: a line for each validation.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vcr_data::files::write_atomically;

use crate::Scores;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    pub epoch: usize,
    pub step: usize,
    /// Whether `train.steps` ended training within this epoch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    /// Whether the earlier epochs no longer count for the best checkpoint, since alignment has begun.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_best: bool,
    pub seconds: f64,
    pub learning_rate: f64,
    pub lambda: f64,
    pub skipped_steps: usize,
    /// Means over the questions of an epoch; `None` for one that is not finite.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train: Option<Terms<Option<f64>>>,
    pub val: Scores,
}

/// What training measures at each step.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Terms<T> {
    pub loss: T,
    pub answer_loss: T,
    pub rationale_loss: T,
    /// Before λ; 0 without alignment.
    pub align_loss: T,
    pub q_a: T,
    pub qa_r: T,
}

/// As an array, they leave a GPU in one tensor.
impl<T> Terms<T> {
    pub fn from_array([loss, answer_loss, rationale_loss, align_loss, q_a, qa_r]: [T; 6]) -> Self {
        Self { loss, answer_loss, rationale_loss, align_loss, q_a, qa_r }
    }

    pub fn into_array(self) -> [T; 6] {
        [self.loss, self.answer_loss, self.rationale_loss, self.align_loss, self.q_a, self.qa_r]
    }
}

impl Metrics {
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        if !path.exists() {
            return Ok(Vec::new());
        }
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = (1..).zip(text.lines());
        let parse = |(number, line)| {
            serde_json::from_str(line).ok().with_context(|| {
                format!(
                    "{}, line {number}: is cut off or damaged; delete that line, which takes only its epoch out of the charts",
                    path.display()
                )
            })
        };
        lines.filter(|(_, line)| !line.trim().is_empty()).map(parse).collect()
    }

    /// Drops any line of the untrained weights, or of steps that were never saved.
    pub fn append_to(&self, path: &Path) -> Result<()> {
        let mut lines = Self::read(path)?;
        lines.retain(|line| (1..self.step).contains(&line.step));
        Ok(write_atomically(path, |file| {
            for line in lines.iter().chain([self]) {
                serde_json::to_writer(&mut *file, line)?;
                writeln!(file)?;
            }
            Ok(())
        })?)
    }
}
