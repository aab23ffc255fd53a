//! The command `heads`, for a language model.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;

use super::arguments::DataOptions;
use super::output::{Output, table};
use crate::Run;
use crate::backend::Job;
use crate::evaluation::HeadScore;
use crate::settings::arguments::question_count;

const HEADS_SHOWN: usize = 10;
const HEADS_SUGGESTED: usize = 4;

#[derive(clap::Args)]
pub struct Heads {
    /// The folder of a language model's run, which may have had no epochs
    run: PathBuf,
    #[command(flatten)]
    inputs: DataOptions,
    /// A split with labels; choose heads on another than the one that you report
    #[arg(long, default_value = "train")]
    split: String,
    /// The most questions to measure on
    #[arg(long, value_name = "N", value_parser = question_count, default_value_t = 1000)]
    questions: usize,
}

impl Job for Heads {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let run = Run::find(&self.run)?;
        let source = self.inputs.source(Some(&run), &self.split)?;
        let found = run.load::<B::InnerBackend>(device)?.localise(&source, self.questions)?;

        let name = |&HeadScore { layer, head, .. }: &HeadScore| format!("[{layer},{head}]");
        let others = [
            ("this run's maps", found.maps),
            ("the largest box", found.largest_box),
            ("chance", found.chance),
        ];
        let heads = found
            .heads
            .iter()
            .take(HEADS_SHOWN)
            .map(|own| (format!("head {}", name(own)), own.share));
        let rows = (others.map(|(name, share)| (name.into(), share)).into_iter().chain(heads))
            .map(|(name, share)| vec![name, format!("{:.1} %", 100.0 * share)]);
        let mut text = table(vec!["", "finds a tagged object"], rows);
        text += &format!(
            "\n\n{} choices of {} questions, whose tasks were solved {:.1} % of the time.",
            found.choices,
            found.questions,
            100.0 * found.accuracy
        );
        if let Some([low, high]) = found.interval.map(|ends| ends.map(|end| 100.0 * end)) {
            text += &format!(
                "\nThe run's maps less the largest box: {low:.1} to {high:.1} points, at 95 %."
            );
        }
        let best = Vec::from_iter(found.heads.iter().take(HEADS_SUGGESTED).map(name));
        text +=
            &format!("\nTo train with the best heads, add --set 'model.maps=[{}]'", best.join(","));
        Ok(Output::new(text, json!(found)))
    }
}
