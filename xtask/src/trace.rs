//! `gpu-trace`: what a training update asks of a CUDA card. These are counts, and say nothing of
//! values or of time.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use burn::tensor::backend::AutodiffBackend;
use serde::Serialize;
use serde_json::json;
use vcr_train::Settings;
use vcr_train::backend::{BackendChoice, Job};
use vcr_train::stepper::Stepper;

use crate::generated::{self, Dataset, Stores};
use crate::process::json_from;
use crate::standin::{self, Counts, LOG, StandIn};

/// They follow a first update, which is not counted.
const UPDATES: usize = 2;
const KERNELS_SHOWN: usize = 15;

#[derive(clap::Args)]
pub struct GpuTrace {
    /// The presets to count; `all` for every one
    #[arg(default_values = ["vanilla", "uniter"])]
    presets: Vec<String>,
    /// Change a setting, such as train.precision=bf16; can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The card's compute capability
    #[arg(long, value_name = "N", default_value_t = 90)]
    sm: u32,
    /// The card's memory
    #[arg(long, value_name = "N", default_value_t = 80)]
    gib: u64,
    /// Also list the kernels that are launched most
    #[arg(long)]
    kernels: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Train the first preset on the dataset in this folder, and print the counts
    #[arg(long, hide = true)]
    worker: Option<PathBuf>,
}

/// The first four are per update.
#[derive(Serialize)]
struct Row {
    preset: String,
    questions: usize,
    launches: usize,
    serial_launches: usize,
    uploads: usize,
    waits: usize,
    peak_gib: f64,
    compiled_first: usize,
    compiled_again: usize,
}

impl GpuTrace {
    pub fn run(mut self) -> Result<()> {
        if self.worker.is_some() {
            return BackendChoice::Cuda.run(self);
        }
        if self.presets == ["all"] {
            self.presets =
                vcr_train::settings::preset_names().into_iter().map(Into::into).collect();
        }
        let rows =
            self.presets.iter().map(|preset| self.trace(preset)).collect::<Result<Vec<_>>>()?;
        println!("{}", if self.json { json!({"rows": rows}).to_string() } else { table(&rows) });
        Ok(())
    }

    fn settings(&self, preset: &str) -> Result<Settings> {
        crate::changed(Settings::preset(preset)?, &self.set)
    }

    fn trace(&self, preset: &str) -> Result<Row> {
        let (scratch, questions) = (tempfile::tempdir()?, self.settings(preset)?.train.batch);
        let stand_in = StandIn::new(scratch.path(), &standin::library()?, &["cuda", "nvrtc"])?;
        Dataset::of((1 + UPDATES) * questions).write(scratch.path(), "train")?;
        let start = || {
            stand_in.clear_log();
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["gpu-trace", preset, "--worker"]).arg(scratch.path());
            command.args(self.set.iter().flat_map(|change| ["--set", change]));
            command.env("STANDIN_MIB", (self.gib << 10).to_string());
            command.env("STANDIN_SM", self.sm.to_string());
            let updates: Counts = json_from(preset, stand_in.attach(&mut command))?;
            anyhow::Ok((updates, Counts::read(&stand_in.log(), 0)?))
        };
        let ((_, first), (updates, again)) = (start()?, start()?);
        if self.kernels {
            let mut kernels: Vec<_> = updates.kernels.iter().collect();
            kernels.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            for (name, count) in kernels.into_iter().take(KERNELS_SHOWN) {
                eprintln!("{:8} {name}", count.div_ceil(UPDATES));
            }
        }
        let per_update = |event| updates.of(event).div_ceil(UPDATES);
        Ok(Row {
            preset: preset.into(),
            questions,
            launches: per_update("launch"),
            serial_launches: per_update("serial"),
            uploads: per_update("upload"),
            waits: per_update("wait"),
            peak_gib: again.peak_bytes as f64 / f64::from(1 << 30),
            compiled_first: first.of("compile"),
            compiled_again: again.of("compile"),
        })
    }
}

impl Job for GpuTrace {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let (folder, log) =
            self.worker.as_ref().zip(std::env::var_os(LOG)).context("no stand-in")?;
        let settings = generated::with_vlm(self.settings(&self.presets[0])?, folder)?;
        let examples = generated::examples(folder, &settings, Stores::FULL_WIDTH)?;
        let questions: Vec<_> = (0..examples.split().records().len()).collect();
        let mut stepper = Stepper::<B>::new(examples, &settings, device)?;
        let updates: Vec<_> =
            questions.chunks(settings.train.batch).map(|q| stepper.micro_batches(q)).collect();
        stepper.train(&updates[..1])?;
        let start = std::fs::metadata(&log)?.len() as usize;
        stepper.train(&updates[1..])?;
        println!("{}", serde_json::to_string(&Counts::read(log.as_ref(), start)?)?);
        Ok(())
    }
}

fn table(rows: &[Row]) -> String {
    let header =
        ["", "questions", "launches", "serial", "uploads", "waits", "GiB", "compiled", "again"];
    let line = |row: &Row| {
        let &Row {
            launches, serial_launches, uploads, waits, compiled_first, compiled_again, ..
        } = row;
        let [before, after] =
            [&[launches, serial_launches, uploads, waits][..], &[compiled_first, compiled_again]]
                .map(|counts| counts.iter().map(|&count| count as f64).collect::<Vec<_>>());
        let numbers = [before, vec![row.peak_gib], after].concat();
        ([row.preset.clone(), row.questions.to_string()], numbers.into_iter().map(Some).collect())
    };
    crate::table::render(header, rows.iter().map(line))
}
