//! The command `score`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vcr_data::Split;

use super::arguments::Data;
use super::output::Output;
use crate::evaluation::{groups, judge_file};

#[derive(clap::Args)]
pub struct Score {
    /// A leaderboard file, or FILE.jsonl with each question's id, answer and any explanation
    #[arg(value_name = "FILE.csv")]
    file: PathBuf,
    #[command(flatten)]
    data: Data,
    /// A split with labels [default: the one whose questions the file answers]
    #[arg(long)]
    split: Option<String>,
    /// Leave out the invalid questions, which the file must then lack too
    #[arg(long)]
    skip_invalid: bool,
    /// Also score by question type, or by a field of the records
    #[arg(long, value_name = "type|FIELD")]
    by: Option<String>,
}

/// A split that a file is to be scored on.
pub fn read_split(data: &Path, name: &str, skip_invalid: bool) -> Result<Split> {
    if !skip_invalid {
        return Ok(Split::read(data, name)?.with_made_rationales());
    }
    let split = Split::read_leniently(data, name)?.0;
    let invalid = split.check_images(|| ()).invalid_questions;
    Ok(split.without(&invalid).with_made_rationales())
}

/// The one split whose ids a `file` has. If it has none's, val will say what is wrong.
pub fn split_answered_by(file: &Path, data: &Path, skip_invalid: bool) -> Result<String> {
    let is_answered = |split: Split| {
        if crate::evaluation::predictions::is_lines(file) {
            judge_file(file, &split).is_ok()
        } else {
            vcr_data::leaderboard::read(file, &split).is_ok()
        }
    };
    let mut names = Split::names_in(data)?;
    // A pipe can be read only once.
    names.retain(|name| {
        file.is_file() && read_split(data, name, skip_invalid).is_ok_and(is_answered)
    });
    ensure!(
        names.len() < 2,
        "the ids in {} are those of {}; say with --split which of them it answers",
        file.display(),
        names.join(" and of ")
    );
    Ok(names.pop().unwrap_or("val").into())
}

impl Score {
    pub fn run(self) -> Result<Output> {
        let data = self.data.dataset().folder_with(self.split.as_deref())?;
        let name = self
            .split
            .map_or_else(|| split_answered_by(&self.file, &data, self.skip_invalid), Ok)?;
        let split = read_split(&data, &name, self.skip_invalid)?;
        split.warnings().iter().for_each(|warning| warning!("{warning}"));
        if split.left_out() > 0 {
            warning!("left out {} invalid questions; `check` lists the problems", split.left_out());
        }
        let evaluation = judge_file(&self.file, &split)?;
        let output = Output::scores(&name, &evaluation.scores);
        let Some(field) = self.by else { return Ok(output) };
        let groups = groups(&split, &field)?;
        Ok(output
            .with_groups(&field, &evaluation.by(|question| groups[&question.annot_id].clone())))
    }
}
