//! PyTorch's side of one row. It reads the same stores, and gets its tokens ready-made.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use burn_flex::Flex;
use serde_json::{Value, json};
use vcr_data::batch::{Batch, Candidate, Examples, Piece};
use vcr_models::Precision;

use super::rows::{Request, Work};
use super::worker::Outcome;
use crate::generated::{self, Stores};
use crate::process::{json_from, peer_device, peer_script};

pub struct Peer {
    python: PathBuf,
    device: &'static str,
}

impl Peer {
    pub fn new(backend: &str, python: &Path) -> Result<Self> {
        let device = peer_device(backend, python, "torch, torchvision, transformers")?;
        Ok(Self { python: python.into(), device })
    }

    pub fn run(&self, folder: &Path, request: &Request, ours: &Outcome) -> Result<Outcome> {
        let mut script = "torch_encoders.py";
        if !matches!(request.work, Work::Words | Work::Regions) {
            script = "torch_train.py";
            let examples = generated::examples(folder, &request.settings, Stores::FULL_WIDTH)?;
            let questions = (0..examples.split().records().len()).map(|q| question(&examples, q));
            let plan = json!({
                "shape": examples.shape(),
                "questions": questions.collect::<Result<Vec<_>>>()?,
                "warm_up": ours.warm_up,
                "timed": ours.timed,
            });
            std::fs::write(folder.join("plan.json"), plan.to_string())?;
        }
        let mut command = Command::new(&self.python);
        command.arg(peer_script(script)).arg(folder);
        json_from(script, command.args([self.device, &rayon::current_num_threads().to_string()]))
    }
}

fn question(examples: &Examples, index: usize) -> Result<Value> {
    let Batch { answers, rationales, .. } =
        examples.batch::<Flex>(&[index], &Default::default())?;
    let pairs = |pieces: &Vec<Piece>| pieces.iter().map(|p| (p.id, p.region)).collect::<Vec<_>>();
    let parts = |c: &Candidate| [&c.question, &c.given_answer, &c.response].map(pairs);
    let labels = examples.split().records()[index].labels;
    Ok(json!({
        "image": examples.split().image_of(index),
        "objects": answers.objects.counts[0],
        "labels": labels.map(|labels| [labels.answer, labels.rationale]),
        "tasks": ([answers, rationales].map(|task| task.candidates.iter().map(parts).collect::<Vec<_>>())),
    }))
}

/// The first loss shows that the models agree, and the second that their updates do.
pub fn loss_gap(ours: &Outcome, theirs: &Outcome, precision: Precision) -> Result<f64> {
    let tolerance = if precision == Precision::F32 { 1e-3 } else { 5e-2 };
    let (ours, theirs) = (&ours.losses, &theirs.losses);
    let gaps: Vec<_> = ours.iter().zip(theirs).map(|(a, b)| (a / b - 1.0).abs()).collect();
    ensure!(
        gaps.len() == 2 && gaps.iter().all(|&gap| gap < tolerance),
        "PyTorch computes another model: from the same weights its losses are {theirs:?}, and ours {ours:?}"
    );
    eprintln!("from the same weights, our losses are {ours:.6?} and PyTorch's {theirs:.6?}");
    Ok(gaps[0].max(gaps[1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_with_other_losses_is_refused() {
        let with = |losses: &[f64]| Outcome { losses: losses.to_vec(), ..Outcome::default() };
        let gap = |theirs: &[f64]| loss_gap(&with(&[2.0, 1.0]), &with(theirs), Precision::F32);
        assert_eq!(gap(&[2.0, 1.0]).unwrap(), 0.0);
        for theirs in [&[2.0, 1.01][..], &[2.0], &[f64::NAN, 1.0]] {
            assert!(gap(theirs).is_err(), "{theirs:?}");
        }
    }
}
