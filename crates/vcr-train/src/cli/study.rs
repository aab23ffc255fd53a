//! `study` and `report`.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use clap::Args;
use serde_json::json;

use super::arguments::DataOptions;
use super::output::{Output, check_free, check_name};
use crate::backend::Job;
use crate::report::Extras;
use crate::study::Study;
use crate::{Report, Run};

#[derive(Args)]
pub struct WriteReport {
    /// Run folders; those that differ only in their seed share a row
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    inputs: DataOptions,
    /// The split; one without labels gets no scores
    #[arg(long, default_value = "val")]
    split: String,
    /// A question whose picture the page must hold; can be repeated
    #[arg(long, value_name = "ID")]
    picture: Vec<String>,
    #[command(flatten)]
    extras: Extras,
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
    /// Replace that file and its charts if they exist
    #[arg(long)]
    overwrite: bool,
}

impl Job for Study {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let study = self.unpacked()?;
        let findings = study.finish::<B>(device)?;
        let page =
            findings.report.as_ref().map(|_| study.out.join("report.html").display().to_string());
        let text = match findings.report.as_ref().zip(page.as_ref()) {
            Some((report, page)) => format!("\n{}\nreport: {page}", report.text()),
            None if study.shard.is_none() => "no run has finished, so there are no new results".into(),
            None => "some runs are not finished; the last shard writes the results, and so does this command without --shard. If the study tunes, start every shard again once all have ended".into(),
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
        let runs = self.runs.iter().map(Run::find).collect::<Result<Vec<_>>>()?;
        let source = self.inputs.source(Some(&runs[0]), &self.split)?;
        let report = Report::of_runs::<B::InnerBackend>(&runs, &source, self.extras, device)?
            .with_pictures(&self.picture)?;
        report.write_page(&self.out)?;
        let page = self.out.display().to_string();
        Ok(Output::new(
            format!("{}\nreport: {page}", report.text()),
            json!({"report": page, "rows": report.rows()}),
        ))
    }
}
