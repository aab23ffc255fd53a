//! The commands that compare runs: `study` and `report`.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::json;
use vcr_data::Part;

use super::arguments::{Inputs, assignment};
use super::output::{Output, check_free, check_name};
use crate::backend::Job;
use crate::settings::preset_names;
use crate::{Report, Run, Study};

#[derive(Args)]
pub struct RunStudy {
    /// alignment, reattention, lambda, backbones, paper, or a TOML file
    #[arg(value_name = "NAME|FILE")]
    study: String,
    /// The dataset folder
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The folder for the runs and the results; runs that it has finished are skipped
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Where feature stores are kept
    #[arg(long, value_name = "DIR", default_value = "features")]
    features: PathBuf,
    /// The base preset [default: the file's; else scenes-vanilla for generated scenes, else vanilla]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(preset_names()))]
    preset: Option<String>,
    /// Seeds 0 to N - 1 [default: the file's, else 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: Option<u32>,
    /// Change one setting of every run; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// The split to report on [default: test if it has labels, else val]
    #[arg(long)]
    split: Option<String>,
    /// Do only every n-th run, for one of n processes; the last to end writes the results
    #[arg(long, value_name = "i/n")]
    shard: Option<Part>,
}

#[derive(Args)]
pub struct WriteReport {
    /// Run folders; those that differ only in their seed share a row
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
    /// A split with labels
    #[arg(long, default_value = "val")]
    split: String,
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
    /// Replace that file and its charts if they exist
    #[arg(long)]
    overwrite: bool,
}

impl Job for RunStudy {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let findings = Study::new(self.study, self.data, &self.out)
            .with_features(self.features)
            .with_preset(self.preset)
            .with_seeds(self.seeds)
            .with_settings(self.set)
            .with_split(self.split)
            .with_part(self.shard.unwrap_or(Part::WHOLE))
            .run::<B>(device)?;
        let page =
            findings.report.as_ref().map(|_| self.out.join("report.html").display().to_string());
        let text = match findings.report.as_ref().zip(page.as_ref()) {
            Some((report, page)) => format!("\n{}\nreport: {page}", report.text()),
            None if self.shard.is_none() => "no run has finished, so there are no new results".into(),
            None => "some runs are not finished; the last shard writes the results, and so does this command without --shard".into(),
        };
        let failed: Vec<_> =
            findings.failed.iter().map(|(run, why)| format!("{}: {why}", run.display())).collect();
        let json = json!({
            "report": page,
            "trained": findings.trained,
            "skipped": findings.skipped,
            "failed": failed,
            "rows": findings.report.as_ref().map(Report::rows),
        });
        let failure = (!failed.is_empty()).then(|| {
            format!(
                "these runs failed, and the same command tries them again:\n{}",
                failed.join("\n")
            )
        });
        Ok(Output { failure, ..Output::new(text, json) })
    }
}

impl Job for WriteReport {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        check_name(&self.out, &["html", "htm"])?;
        check_free(&self.out, self.overwrite)?;
        check_free(&crate::report::charts_folder(&self.out), self.overwrite)?;
        let runs = self.runs.iter().map(Run::open).collect::<Result<Vec<_>>>()?;
        let source = self.inputs.source(&runs[0], &self.split);
        let report = Report::of_runs::<B::InnerBackend>(&runs, &source, device)?;
        report.write_page(&self.out)?;
        let page = self.out.display().to_string();
        Ok(Output::new(
            format!("{}\nreport: {page}", report.text()),
            json!({"report": page, "rows": report.rows()}),
        ))
    }
}
