//! Our side of one row.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use burn::tensor::backend::{AutodiffBackend, Backend};
use serde::{Deserialize, Serialize};
use vcr_data::Split;
use vcr_train::Settings;
use vcr_train::backend::Job;
use vcr_train::stepper::Stepper;

use super::rows::{REQUEST, Request, WARM_UP, WRITTEN_TOKENS, Work};
use crate::generated::{self, Stores};
use crate::process::{memory, reserved_on_gpu};

/// The passes of each update, as lists of questions.
pub type Updates = Vec<Vec<Vec<usize>>>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub per_second: f64,
    /// On the CPU, resident beyond what the program holds at its start. On a GPU, reserved.
    pub peak_mb: Option<f64>,
    /// On a GPU, mostly compiling and tuning.
    pub warm_up_seconds: Option<f64>,
    pub alignment_share: Option<f64>,
    /// Of a proof's steps.
    pub losses: Vec<f64>,
    /// What was written for each question.
    pub texts: Vec<String>,
    /// The passes that were run, untimed and then timed.
    pub warm_up: Updates,
    pub timed: Updates,
}

pub struct Worker {
    folder: PathBuf,
    request: Request,
}

impl Worker {
    pub fn read(folder: &Path) -> Result<Self> {
        let request = serde_json::from_slice(&std::fs::read(folder.join(REQUEST))?)?;
        Ok(Self { folder: folder.into(), request })
    }

    fn run_model<B: AutodiffBackend>(&self, device: &B::Device) -> Result<Outcome> {
        let Request { work, settings, .. } = &self.request;
        let examples = generated::examples(&self.folder, settings, Stores::FULL_WIDTH)?;
        let questions: Vec<_> = (0..examples.split().records().len()).collect();
        let mut stepper = Stepper::<B>::new(examples, settings, device)?;
        let mut outcome = Outcome::default();
        if *work == Work::Proof {
            stepper.write_weights(&self.folder.join("weights.safetensors"))?;
            outcome.timed = vec![vec![vec![0, 1], vec![2]]; 2];
            for update in outcome.timed.chunks(1) {
                outcome.losses.push(stepper.train(update)?);
            }
            return Ok(outcome);
        }

        if *work == Work::Write {
            // The warm-up also turns the weights into the form that the kernels read.
            let warm_up = if reserved_on_gpu(device).is_some() { WRITTEN_TOKENS } else { 1 };
            outcome.warm_up_seconds = Some(seconds(|| stepper.write(warm_up).map(drop))?);
            let taken =
                seconds(|| stepper.write(WRITTEN_TOKENS).map(|texts| outcome.texts = texts))?;
            return Ok(Outcome { per_second: questions.len() as f64 / taken, ..outcome });
        }

        outcome.timed = match work {
            Work::Eval => vec![stepper.inference_batches()],
            _ => questions.chunks(settings.train.batch).map(|q| stepper.micro_batches(q)).collect(),
        };
        // A GPU compiles and tunes kernels, and the CPU only has memory to fetch. The GPU's warm-up
        // groups the questions in another way, so that the timed passes meet new shapes, as a run does.
        let mut mixed = questions.clone();
        mixed.sort_by_key(|question| question % 3);
        let others = mixed.chunks(settings.train.batch).map(|q| stepper.micro_batches(q));
        outcome.warm_up = match (reserved_on_gpu(device), work) {
            (Some(_), Work::Eval) => vec![others.flatten().collect()],
            (Some(_), _) => others.collect(),
            (None, _) if self.request.is_heavy => Vec::new(),
            (None, _) => vec![vec![outcome.timed[0][0].clone()]],
        };
        let mut time = |updates: &Updates| {
            seconds(|| match work {
                Work::Eval => stepper.evaluate(&updates[0]),
                _ => stepper.train(updates).map(drop),
            })
        };
        if !outcome.warm_up.is_empty() {
            outcome.warm_up_seconds = Some(time(&outcome.warm_up)?);
        }
        let taken = time(&outcome.timed)?;
        outcome.per_second = questions.len() as f64 / taken;
        if *work == Work::Train {
            let aligning = stepper.alignment_seconds(&outcome.timed.concat(), settings)?;
            outcome.alignment_share = Some(aligning / taken);
        }
        Ok(outcome)
    }

    /// All of `prepare`, checking and writing included, less what one question costs.
    fn run_prepare<B: Backend>(&self, settings: &Settings, device: &B::Device) -> Result<Outcome> {
        let prepare = |data: &Path| {
            let features = tempfile::tempdir_in(&self.folder)?;
            seconds(|| {
                vcr_train::prepare::<B>(
                    data,
                    features.path(),
                    settings,
                    vcr_data::Part::WHOLE,
                    device,
                )
                .map(drop)
            })
        };
        let one = self.folder.join(WARM_UP);
        let fixed = prepare(&one)?.min(prepare(&one)?);
        let split = Split::read(&self.folder, "train")?;
        let count = match self.request.work {
            Work::Regions => split.image_count(),
            _ => split.records().len(),
        };
        let per_second = (count - 1) as f64 / (prepare(&self.folder)? - fixed);
        Ok(Outcome { per_second, ..Outcome::default() })
    }
}

impl Job for Worker {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let at_start = memory("self", "VmRSS");
        let outcome = match self.request.work {
            Work::Words | Work::Regions | Work::Siglip => {
                self.run_prepare::<B::InnerBackend>(&self.request.settings, device)?
            }
            _ => self.run_model::<B>(device)?,
        };
        let peak = reserved_on_gpu(device).or_else(|| Some(memory("self", "VmHWM")? - at_start?));
        let peak_mb = peak.map(|bytes| bytes as f64 / 1e6);
        println!("{}", serde_json::to_string(&Outcome { peak_mb, ..outcome })?);
        Ok(())
    }
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed().as_secs_f64())
}
