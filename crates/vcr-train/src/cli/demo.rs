//! The first run: generated scenes, trained without and with alignment.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use fused_ops::Target;
use serde_json::json;
use vcr_data::scenes::Scenes;

use super::arguments::Demo;
use super::output::{Output, score_table, unused_path};
use crate::backend::Job;
use crate::{Report, Run, Settings, Training};

const PRESET: &str = "scenes-uniter";
/// The first seed of the study in `docs/results.md`, fixed before its result was known.
const SEED: u64 = 100;
const TYPICAL: &str = "\
How typical is this? It is one seed, and on these easy scenes a run either solves them or stalls, with
or without GIST. docs/results.md gives how often each does over many seeds, and on harder scenes.";

impl Job for Demo {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let out = self.out.unwrap_or_else(|| unused_path("runs/demo", ""));
        let data = out.join("scenes");
        let mut scenes = Scenes::default();
        scenes.seed = SEED;
        note!("{}", super::write_scenes(scenes, &data)?.text);

        let runs = train_both::<B>(&out, device)?;
        let report = Report::of_runs::<B::InnerBackend>(
            &runs,
            &runs[0].source("test"),
            Default::default(),
            device,
        )?;
        let page = out.join("report.html");
        report.write_page(&page)?;

        let [baseline, gist] = [0, 1].map(|row| report.first_scores(row));
        let table = score_table(&[("baseline", baseline), ("GIST", gist)]);
        let (verdict, first, second) =
            (report.opening(), runs[0].state()?.best_epoch, runs[1].state()?.best_epoch);
        let [out, data, page] = [out, data, page].map(|path| path.display().to_string());
        let text = format!(
            "\n{table}\n\nEach is scored at its best epoch on val: {first} and {second}.\n\
             {verdict}\n\n{TYPICAL}\n\n\
             Try next, with `cargo run -p vcr-train --release --` or the installed `vcr-train`:\n  \
             three seeds       study alignment --data {data} --preset {PRESET} --out runs/alignment\n  \
             harder scenes     study controls --scenes hard --out runs/controls\n  \
             the real dataset  train --data VCR_FOLDER --preset siglip --out runs/siglip\n\n\
             report: {page}"
        );
        Ok(Output::new(
            text,
            json!({"out": out, "report": page, "baseline": baseline, "gist": gist}),
        ))
    }
}

/// The baseline and GIST. So small a model gains little from a second core, so on the CPU they
/// train side by side. That takes two processes, since Burn's seed belongs to the whole process.
fn train_both<B: AutodiffBackend>(out: &Path, device: &B::Device) -> Result<[Run; 2]> {
    let mut aligned = Settings::preset(PRESET)?;
    aligned.train.seed = SEED;
    let train = |name: &str, settings| {
        note!("\ntraining {}", out.join(name).display());
        Training::<B>::new(out.join("scenes"), out.join(name), settings, device)
            .with_features(out.join("features"))
            .run()
    };
    let threads = rayon::current_num_threads() / 2;
    if threads == 0 || fused_ops::target::<B>() != Some(Target::Cpu) {
        let unaligned = aligned.clone().with("align.similarity", "none")?;
        return Ok([train("baseline", unaligned)?, train("gist", aligned)?]);
    }

    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    let mut baseline = start_baseline(out, threads).context("cannot start the baseline")?;
    let gist = pool.install(|| train("gist", aligned)).inspect_err(|_| _ = baseline.kill());
    let (ended, gist) = (baseline.wait_with_output()?, gist?);
    ensure!(
        ended.status.success(),
        "the baseline has failed ({}):\n{}",
        ended.status,
        String::from_utf8_lossy(&ended.stderr)
    );
    Ok([Run::open(out.join("baseline"))?, gist])
}

fn start_baseline(out: &Path, threads: usize) -> std::io::Result<Child> {
    note!("\ntraining {} in the background", out.join("baseline").display());
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["train", "--backend", "cpu", "--preset", PRESET, "--align", "none"]);
    command.arg(format!("--seed={SEED}")).env("RAYON_NUM_THREADS", threads.to_string());
    for (option, name) in [("--data", "scenes"), ("--features", "features"), ("--out", "baseline")]
    {
        command.arg(option).arg(std::path::absolute(out.join(name))?);
    }
    command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
}
