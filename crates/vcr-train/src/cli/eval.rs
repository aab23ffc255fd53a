//! The command `eval`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::{DefaultBoxes, Split};

use super::arguments::{DataOptions, Explain};
use super::output::{Output, check_free, check_name};
use crate::backend::Job;
use crate::evaluation::reasoning::Reasoning;
use crate::evaluation::{Subject, groups, predictions};
use crate::statistics::Clusters;
use crate::{Evaluation, Images};

#[derive(clap::Args)]
pub struct Eval {
    /// A run folder, the Hugging Face name of an exported run, or a zero-shot preset such as siglip; several are scored as an ensemble
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: DataOptions,
    /// A split with labels
    #[arg(long, default_value = "val")]
    split: String,
    /// Also score by question type, or by a field of the records
    #[arg(long, value_name = "type|FIELD")]
    by: Option<String>,
    /// Also hide each object in turn, and measure faithfulness, consistency, and whether the rationale follows the answer
    #[arg(long)]
    faithfulness: bool,
    /// Also score on other pictures, and report the drops in accuracy with their intervals
    #[arg(long, value_enum)]
    images: Option<Images>,
    #[command(flatten)]
    explain: Explain,
    /// Write each question's text, probabilities, attention and any explanation
    #[arg(long, value_name = "FILE.jsonl")]
    dump: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "dump")]
    overwrite: bool,
}

impl Job for Eval {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        if let Some(dump) = &self.dump {
            check_name(dump, &["jsonl", "json"]).and(check_free(dump, self.overwrite))?;
        }
        let subjects =
            self.runs.iter().map(|name| Subject::find(name)).collect::<Result<Vec<_>>>()?;
        let explain = self.explain.tokens(&subjects)?;
        ensure!(
            subjects.len() == 1
                || (!self.faithfulness && self.images.is_none() && explain.is_none()),
            "--faithfulness, --images and --explain test one run; name a single one"
        );
        let first = self.inputs.source(subjects[0].run(), &self.split)?;
        let group = |field| {
            groups(
                &Split::read_leniently_with(&first.folder()?, &self.split, &DefaultBoxes::Grid)?.0,
                field,
            )
        };
        let groups = self.by.as_deref().map(group).transpose()?;

        let (mut members, mut examples, mut reasoning, mut reliance) =
            (Vec::new(), None, None, None);
        for subject in &subjects {
            let (trained, source) = (
                subject.load::<B::InnerBackend>(device)?,
                self.inputs.source_like(&first, subject),
            );
            let loader = trained.labelled(&source)?;
            let evaluation = trained.evaluate_and_explain(&loader, explain)?;
            if self.faithfulness {
                let questions = trained.reasoning(&source, &loader, &evaluation)?;
                reasoning =
                    Some(Reasoning::new(&questions, &Clusters::by_image(loader.examples.split())));
            }
            if let Some(images) = self.images {
                reliance = Some(trained.judge_reliance(&source, images, &evaluation, explain)?);
            }
            examples.get_or_insert(loader.examples);
            members.push(evaluation);
        }
        let evaluation = Evaluation::ensemble(&members)?;
        if let Some((dump, examples)) = self.dump.as_ref().zip(examples) {
            predictions::write(dump, examples.split(), &evaluation.questions, true)?;
        }
        if explain.is_some() && evaluation.scores.explanations.is_none() {
            warning!(
                "no rightly answered question has a rationale or an explanation to compare the written one with"
            );
        }

        let mut heading = self.split;
        if subjects.len() > 1 {
            heading += &format!(", ensemble of {}", subjects.len());
        }
        let is_unfinished =
            !subjects.iter().filter_map(Subject::run).all(|run| run.is_finished().unwrap_or(true));
        if is_unfinished {
            heading += " (unfinished)";
        }
        let mut output = Output::scores(&heading, &evaluation.scores);
        if is_unfinished {
            output.json["unfinished"] = true.into();
        }
        if let Some((field, groups)) = self.by.zip(groups) {
            output = output
                .with_groups(&field, &evaluation.by(|question| groups[&question.annot_id].clone()));
        }
        if let Some(reasoning) = &reasoning {
            output = output.with_reasoning(reasoning);
        }
        if let Some(reliance) = &reliance {
            output = output.with_reliance(reliance);
        }
        Ok(output)
    }
}
