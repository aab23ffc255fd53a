//! The first run: generated scenes, trained without and with alignment.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;
use vcr_data::scenes::Scenes;

use super::arguments::Demo;
use super::output::{Output, score_table};
use crate::backend::Job;
use crate::settings::Align;
use crate::{Settings, Training};

impl Job for Demo {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let out = self.out.unwrap_or_else(unused_folder);
        let (data, features) = (out.join("scenes"), out.join("features"));
        eprintln!("{}", super::write_scenes(Scenes::default(), &data)?.text);

        let aligned = Settings::preset("scenes-vanilla")?;
        let mut unaligned = aligned.clone();
        unaligned.align.similarity = Align::None;
        let train_and_test = |name: &str, settings| {
            eprintln!("\ntraining {}", out.join(name).display());
            let run = Training::<B>::new(&data, out.join(name), settings, device)
                .with_features(&features)
                .run()?;
            run.load::<B::InnerBackend>(device)?.evaluate(&run.source("test"))
        };
        let (baseline, gist) =
            (train_and_test("baseline", unaligned)?, train_and_test("gist", aligned)?);

        let table = score_table(&[("baseline", &baseline), ("GIST", &gist)]);
        let (out, data) = (out.display().to_string(), data.display());
        let text = format!(
            "\nGenerated scenes, test split, one seed. These are not VCR results.\n\n{table}\n\n\
             Try next, with `cargo run -p vcr-train --release --` or the installed `vcr-train`:\n  \
             another seed      train --data {data} --seed 1 --out runs/seed-1\n  \
             the transformer   train --data {data} --preset scenes-uniter --out runs/uniter\n  \
             the real dataset  train --data VCR_FOLDER --preset vanilla --out runs/vanilla"
        );
        Ok(Output::new(text, json!({"out": out, "baseline": baseline, "gist": gist})))
    }
}

fn unused_folder() -> PathBuf {
    let numbered = (2..).map(|number| format!("runs/demo-{number}"));
    let mut folders = ["runs/demo".to_string()].into_iter().chain(numbered).map(PathBuf::from);
    folders.find(|folder| !folder.exists()).expect("the numbers never run out")
}
