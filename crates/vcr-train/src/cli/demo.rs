//! The first run: generated scenes, trained without and with alignment.

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;
use vcr_data::scenes::Scenes;

use super::arguments::Demo;
use super::output::{Output, score_table, unused_path};
use crate::backend::Job;
use crate::settings::Align;
use crate::{Report, Settings, Training};

impl Job for Demo {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let out = self.out.unwrap_or_else(|| unused_path("runs/demo", ""));
        let (data, features) = (out.join("scenes"), out.join("features"));
        note!("{}", super::write_scenes(Scenes::default(), &data)?.text);

        let aligned = Settings::preset("scenes-vanilla")?;
        let mut unaligned = aligned.clone();
        unaligned.align.similarity = Align::None;
        let train = |name: &str, settings| {
            note!("\ntraining {}", out.join(name).display());
            Training::<B>::new(&data, out.join(name), settings, device)
                .with_features(&features)
                .run()
        };
        let runs = [train("baseline", unaligned)?, train("gist", aligned)?];
        let report = Report::of_runs::<B::InnerBackend>(&runs, &runs[0].source("test"), device)?;
        let page = out.join("report.html");
        report.write_page(&page)?;

        let [baseline, gist] = [0, 1].map(|row| report.first_scores(row));
        let table = score_table(&[("baseline", baseline), ("GIST", gist)]);
        let [out, data, page] = [out, data, page].map(|path| path.display().to_string());
        let text = format!(
            "\nGenerated scenes, test split, one seed. These are not VCR results.\n\n{table}\n\n\
             Try next, with `cargo run -p vcr-train --release --` or the installed `vcr-train`:\n  \
             three seeds       study alignment --data {data} --out runs/alignment\n  \
             the transformer   train --data {data} --preset scenes-uniter --out runs/uniter\n  \
             the real dataset  train --data VCR_FOLDER --preset vanilla --out runs/vanilla\n\n\
             report: {page}"
        );
        Ok(Output::new(
            text,
            json!({"out": out, "report": page, "baseline": baseline, "gist": gist}),
        ))
    }
}
