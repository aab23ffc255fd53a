//! `bench-data`: reading a large parquet file, and making rationales for many questions.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rand::rngs::ChaCha8Rng;
use rand::{Rng, RngExt, SeedableRng};
use serde_json::json;

use crate::process::memory;
use crate::scale::AS_VCR_TRAIN;

const SCHEMA: &str = "message row { required binary image; required binary question (STRING); \
    required binary A (STRING); required binary B (STRING); required binary answer (STRING); }";
/// As a film still has.
const IMAGE_BYTES: usize = 250_000;
/// As `datasets` writes images.
const ROWS_PER_GROUP: usize = 100;

#[derive(clap::Args)]
pub struct BenchData {
    /// Where to write twice the parquet file's size, on the disk that is to be measured
    #[arg(long, value_name = "DIR", default_value = "target")]
    scratch: PathBuf,
    /// Rows of the parquet file, of 250 kB each
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(10..))]
    rows: u32,
    /// Questions with three explanations each
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(10..))]
    questions: u32,
}

impl BenchData {
    pub fn run(self) -> Result<()> {
        println!("{:44}{:>10}{:>10}", "", "seconds", "peak MB");
        for rows in [self.rows as usize / 10, self.rows as usize] {
            let name =
                format!("a parquet file of {rows} rows, {} MB", rows * IMAGE_BYTES / 1_000_000);
            self.measure(&name, "val.parquet", |path| write_parquet(path, rows))?;
        }
        let name = format!("rationales for {} questions", self.questions);
        self.measure(&name, "val.jsonl", |path| write_explanations(path, self.questions))
    }

    /// Times `check --records-only` on a folder with the `file` that `write` makes.
    fn measure(&self, name: &str, file: &str, write: impl Fn(&Path) -> Result<()>) -> Result<()> {
        let scratch = tempfile::tempdir_in(&self.scratch)
            .with_context(|| format!("cannot write in {}", self.scratch.display()))?;
        let data = scratch.path().join("data");
        std::fs::create_dir(&data)?;
        write(&data.join(file))?;
        File::open(data.join(file))?.sync_all()?;

        let mut command = Command::new(std::env::current_exe()?);
        command.env(AS_VCR_TRAIN, "1").env("HF_ASSETS_CACHE", scratch.path().join("assets"));
        command.args(["check", "--records-only", "--data"]).arg(data);
        let (started, mut peak) = (Instant::now(), 0);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        while child.try_wait()?.is_none() {
            peak = memory(&child.id().to_string(), "VmHWM").unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(10));
        }
        ensure!(child.wait()?.success(), "`check` has failed on {name}");
        println!("{name:44}{:>10.1}{:>10}", started.elapsed().as_secs_f64(), peak / 1_000_000);
        Ok(())
    }
}

/// The images are random bytes, which compress as little as a JPEG does.
fn write_parquet(path: &Path, rows: usize) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let schema = Arc::new(parse_message_type(SCHEMA)?);
    let mut file = SerializedFileWriter::new(File::create(path)?, schema, properties.into())?;
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    for first in (0..rows).step_by(ROWS_PER_GROUP) {
        let mut group = file.next_row_group()?;
        for text in [None, Some("What is this?"), Some("A cup."), Some("A dog."), Some("A")] {
            let cell = |_| {
                let mut bytes = text.map_or(vec![0; IMAGE_BYTES], Vec::from);
                if text.is_none() {
                    random.fill_bytes(&mut bytes);
                }
                ByteArray::from(bytes)
            };
            let cells = Vec::from_iter((first..rows.min(first + ROWS_PER_GROUP)).map(cell));
            let mut column = group.next_column()?.context("the schema has five columns")?;
            column.typed::<ByteArrayType>().write_batch(&cells, None, None)?;
            column.close()?;
        }
        group.close()?;
    }
    Ok(file.close().map(drop)?)
}

/// Words follow Zipf's law, and each explanation repeats half of its question.
fn write_explanations(path: &Path, questions: u32) -> Result<()> {
    let (mut file, random) =
        (BufWriter::new(File::create(path)?), &mut ChaCha8Rng::seed_from_u64(0));
    let mut words = |count| {
        let word = |_| format!("w{}", 20_000_f64.powf(random.random()) as u32);
        Vec::from_iter((0..count).map(word)).join(" ")
    };
    for id in 0..questions {
        let [shared, rest] = [5, 5].map(&mut words);
        let line = json!({
            "id": id, "image": format!("{}.jpg", id / 5), "question": format!("Is the {shared} in a {rest}?"),
            "answers": ["Yes.", "No."], "answer": id % 2,
            "explanations": ([6, 8, 10].map(|count| format!("The {shared} is {}.", words(count)))),
        });
        writeln!(file, "{line}")?;
    }
    Ok(file.flush()?)
}
