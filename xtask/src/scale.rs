//! `bench-scale`: starting, memory and an epoch at VCR's size, and reading features from disk.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn_flex::Flex;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde_json::Value;
use vcr_train::Settings;

use crate::generated::{self, Dataset, Stores};
use crate::process::memory;

/// With this variable set, the program is `vcr-train`, so that nothing else need be built.
pub const AS_VCR_TRAIN: &str = "XTASK_AS_VCR_TRAIN";
const NARROW: [&str; 4] = [
    "objects.encoder=pixels",
    "model.width=16",
    "model.head_width=16",
    "train.share_networks=true",
];
/// About 2 GB of features.
const MOST_FULL_WIDTH_QUESTIONS: usize = 6000;

#[derive(clap::Args)]
pub struct BenchScale {
    /// Where to write about 4 GB, on the disk that is to be measured
    #[arg(long, value_name = "DIR", default_value = "target")]
    scratch: PathBuf,
    /// Training questions
    #[arg(long, value_name = "N", default_value_t = 212_923, value_parser = clap::value_parser!(u32).range(100..))]
    questions: u32,
}

impl BenchScale {
    pub fn run(self) -> Result<()> {
        let scratch = tempfile::tempdir_in(&self.scratch)
            .with_context(|| format!("cannot write in {}", self.scratch.display()))?;
        let (folder, questions) = (scratch.path(), self.questions as usize);
        generated::write_bert(&folder.join("bert"), 8, 2)?;
        // A tenth takes only seconds, so it is timed on both sides of the whole, against drift.
        let before = epoch(&folder.join("before"), questions / 10)?;
        let whole = epoch(&folder.join("whole"), questions)?;
        let after = epoch(&folder.join("after"), questions / 10)?;
        let [loader, disk] =
            reading(&folder.join("wide"), questions.min(MOST_FULL_WIDTH_QUESTIONS))?;

        let row =
            |name: &str, unit: &str, value: f64| ([name.into(), unit.into()], vec![Some(value)]);
        let rows = [
            row("to the first step", "s", whole.first_step),
            row("peak memory, apart from mapped files", "MB", whole.peak_mb),
            row("an epoch", "s", whole.seconds),
            row("an epoch of a tenth, before it", "s", before.seconds),
            row("an epoch of a tenth, after it", "s", after.seconds),
            row(
                "the ratio to their mean",
                "",
                2.0 * whole.seconds / (before.seconds + after.seconds),
            ),
            row("full-width batches, shuffled, cold cache", "questions/s", loader),
            row("the same files in sequence, cold cache", "questions/s", disk),
        ];
        println!("{}", crate::table::render([&format!("{questions} questions"), "", ""], rows));
        Ok(())
    }
}

struct Epoch {
    first_step: f64,
    peak_mb: f64,
    seconds: f64,
}

/// Prepares narrow features, and then watches `vcr-train train --epochs 1`.
fn epoch(data: &Path, questions: usize) -> Result<Epoch> {
    Dataset::of(questions).write(data, "train")?;
    // VCR's val is an eighth of its train.
    Dataset::of(questions / 8).write(data, "val")?;
    let vcr_train = |verb: &str| {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(AS_VCR_TRAIN, "1").current_dir(data).stdout(Stdio::null());
        command.args([verb, "--backend", "cpu", "--data", ".", "--preset", "vanilla"]);
        command.args(NARROW.iter().flat_map(|change| ["--set", change]));
        command.args(["--set", "text.model=../bert"]);
        anyhow::Ok(command)
    };
    ensure!(vcr_train("prepare")?.status()?.success(), "`prepare` failed, for the reason above");

    let mut command = vcr_train("train")?;
    let started = Instant::now();
    let mut child =
        command.args(["--epochs", "1", "--out", "run"]).stderr(Stdio::piped()).spawn()?;
    let lines = BufReader::new(child.stderr.take().context("no standard error")?).lines();
    let reader = std::thread::spawn(move || {
        let lines = lines.map_while(Result::ok).inspect(|line| eprintln!("{line}"));
        // A run's first pass is on its largest micro-batch, and it says so.
        lines.filter(|line| line.starts_with("trying the")).map(|_| started.elapsed()).min()
    });
    let mut peak = 0;
    while child.try_wait()?.is_none() {
        peak = peak.max(memory(&child.id().to_string(), "RssAnon").unwrap_or(0));
        std::thread::sleep(Duration::from_millis(10));
    }
    ensure!(child.wait()?.success(), "`train` failed, for the reason above");
    let metrics: Value = serde_json::from_slice(&fs::read(data.join("run/metrics.jsonl"))?)?;
    Ok(Epoch {
        first_step: reader.join().ok().flatten().context("no epoch began")?.as_secs_f64(),
        peak_mb: peak as f64 / 1e6,
        seconds: metrics["seconds"].as_f64().context("the epoch has no time")?,
    })
}

/// Questions per second: from one loader thread, and from the disk at its best.
fn reading(folder: &Path, questions: usize) -> Result<[f64; 2]> {
    let settings = Settings::preset("vanilla")?;
    let open = || generated::examples(folder, &settings, Stores::FULL_WIDTH);
    Dataset::of(questions).write(folder, "train")?;
    drop(open()?);
    let stores = fs::read_dir(folder.join("words"))?.chain(fs::read_dir(folder.join("regions"))?);
    let files = stores.map(|entry| File::open(entry?.path())).collect::<Result<Vec<_>, _>>()?;

    files.iter().try_for_each(forget)?;
    let started = Instant::now();
    for file in &files {
        std::io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut std::io::sink())?;
    }
    let disk = started.elapsed();

    files.iter().try_for_each(forget)?;
    let (examples, mut order) = (open()?, Vec::from_iter(0..questions));
    order.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    // Opening has read ahead.
    files.iter().try_for_each(forget)?;
    vcr_train::keep_freed_memory();
    let started = Instant::now();
    for batch in order.chunks(settings.train.batch) {
        examples.batch::<Flex>(batch, &Default::default())?;
    }
    Ok([started.elapsed(), disk].map(|taken| questions as f64 / taken.as_secs_f64()))
}

/// Drops a file from the page cache.
fn forget(file: &File) -> Result<()> {
    file.sync_all()?;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    let status = unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    ensure!(status == 0, "cannot empty the page cache (error {status})");
    Ok(())
}
