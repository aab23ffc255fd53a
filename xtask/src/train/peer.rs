//! PyTorch's side of one row. It reads the same stores, and gets its tokens ready-made.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use burn_flex::Flex;
use serde_json::{Value, json};
use vcr_data::batch::{Batch, Candidate, Examples, Piece, Span};
use vcr_train::settings::TextInput;

use super::rows::{Request, WRITTEN_TOKENS, Work, Workload};
use super::worker::{Outcome, Updates};
use crate::generated::{self, Stores};
use crate::process::{PeerChoice, json_from, peer_script};

pub struct Peer {
    python: PathBuf,
    device: &'static str,
}

impl Peer {
    /// `None` if it is not to run.
    pub fn new(choice: &PeerChoice, backend: &str, workload: &Workload) -> Result<Option<Self>> {
        let modules = match workload.work {
            Work::Words | Work::Regions | Work::Siglip => "torch, torchvision, transformers",
            _ if workload.is_of_a_language_model() => "peft, torch, transformers",
            _ => "safetensors, torch",
        };
        let peer = Self { python: choice.python.clone(), device: choice.device(backend)? };
        Ok(choice.has(modules)?.then_some(peer))
    }

    pub fn run(&self, folder: &Path, request: &Request, ours: &Outcome) -> Result<Outcome> {
        if matches!(request.work, Work::Words | Work::Regions | Work::Siglip) {
            return self.script("torch_encoders.py", folder);
        }
        let examples = generated::examples(folder, &request.settings, Stores::FULL_WIDTH)?;
        let questions = (0..examples.split().records().len()).map(|q| question(&examples, q));
        let questions = questions.collect::<Result<Vec<_>>>()?;
        if request.work == Work::Write {
            let plan = json!({"shape": examples.shape(), "questions": questions, "tokens": WRITTEN_TOKENS});
            std::fs::write(folder.join("plan.json"), plan.to_string())?;
            let theirs = self.script("torch_generate.py", folder)?;
            return check_texts(ours, &theirs).map(|()| theirs);
        }
        let file =
            |image| folder.join("vcr1images").join(&examples.split().first_record_of(image).img_fn);
        let files = Vec::from_iter((0..examples.split().image_count()).map(file));
        let run = |warm_up: &Updates, timed: &Updates| {
            let plan = json!({"shape": examples.shape(), "questions": questions, "files": files, "warm_up": warm_up, "timed": timed, "shares_prefix": request.shares_prefix});
            std::fs::write(folder.join("plan.json"), plan.to_string())?;
            let is_chat = request.settings.text.input == TextInput::Chat;
            self.script(if is_chat { "torch_lora.py" } else { "torch_train.py" }, folder)
        };
        if request.work == Work::Proof {
            return run(&ours.warm_up, &ours.timed);
        }
        let lengths: Vec<_> = examples.extents().iter().map(|extent| extent.length).collect();
        let regrouped = |updates: &Updates, tokens| -> Updates {
            updates.iter().map(|passes| regroup(passes.concat(), &lengths, tokens)).collect()
        };
        let first = request.settings.train.micro_tokens;
        fastest(
            if first == 0 { 1 << 16 } else { first },
            |tokens| regrouped(&ours.timed, tokens),
            |tokens, timed| {
                let outcome = run(&regrouped(&ours.warm_up, tokens), timed)?;
                eprintln!(
                    "PyTorch with micro-batches of {tokens} tokens: {:.3} per second",
                    outcome.per_second
                );
                Ok(outcome)
            },
        )
    }

    fn script(&self, script: &str, folder: &Path) -> Result<Outcome> {
        let mut command = Command::new(&self.python);
        command.arg(peer_script(script)).arg(folder);
        json_from(script, command.args([self.device, &rayon::current_num_threads().to_string()]))
    }
}

/// Doubles the tokens of a pass while that is faster, and else halves them. A size that fails, as
/// for lack of memory, ends the search in its direction.
fn fastest(
    first: usize,
    plan: impl Fn(usize) -> Updates,
    run: impl Fn(usize, &Updates) -> Result<Outcome>,
) -> Result<Outcome> {
    let (mut tokens, mut best) = (first, run(first, &plan(first))?);
    for next in [|tokens: usize| tokens * 2, |tokens: usize| tokens / 2] {
        while plan(next(tokens)) != plan(tokens) {
            match run(next(tokens), &plan(next(tokens))) {
                Ok(outcome) if outcome.per_second > best.per_second => {
                    (tokens, best) = (next(tokens), outcome)
                }
                _ => break,
            }
        }
        if tokens != first {
            break;
        }
    }
    Ok(best)
}

/// Passes of questions of similar length, each of at most so many `tokens` once it is padded.
fn regroup(mut questions: Vec<usize>, lengths: &[usize], tokens: usize) -> Vec<Vec<usize>> {
    questions.sort_by_key(|&question| std::cmp::Reverse(lengths[question]));
    let mut passes = Vec::new();
    while let Some(&longest) = questions.first() {
        let size = (tokens / (2 * vcr_data::CHOICES * lengths[longest])).clamp(1, questions.len());
        passes.push(questions.drain(..size).collect());
    }
    passes
}

fn question(examples: &Examples, index: usize) -> Result<Value> {
    let Batch { answers, rationales, .. } =
        examples.batch::<Flex>(&[index], &Default::default())?;
    let pairs = |pieces: &Vec<Piece>| pieces.iter().map(|p| (p.id, p.region)).collect::<Vec<_>>();
    let parts = |c: &Candidate| [&c.question, &c.given_answer, &c.response].map(pairs);
    let spans = |c: &Candidate| {
        let mut spans = c.text.iter().flat_map(|text| text.spans.clone());
        [&c.question, &c.given_answer, &c.response].map(|pieces| {
            let row = |(piece, Span { text, is_spaced, is_person, .. }): (&Piece, _)| {
                (text, is_spaced, is_person, piece.region)
            };
            pieces.iter().zip(&mut spans).map(row).collect::<Vec<_>>()
        })
    };
    let labels = examples.split().records()[index].labels;
    Ok(json!({
        "image": examples.split().image_of(index),
        "objects": answers.objects.counts[0],
        "labels": labels.map(|labels| [labels.answer, labels.rationale]),
        "spans": ([&answers, &rationales].map(|task| task.candidates.iter().map(spans).collect::<Vec<_>>())),
        "tasks": ([answers, rationales].map(|task| task.candidates.iter().map(parts).collect::<Vec<_>>())),
    }))
}

/// Random weights have many near ties, which rounding decides, so a few texts may differ.
fn check_texts(ours: &Outcome, theirs: &Outcome) -> Result<()> {
    let (all, same) =
        (ours.texts.len(), ours.texts.iter().zip(&theirs.texts).filter(|(a, b)| a == b).count());
    ensure!(
        4 * same >= 3 * all,
        "PyTorch computes another model: only {same} of {all} texts are ours"
    );
    eprintln!("from the same weights, {same} of {all} texts are the same");
    Ok(())
}

/// The first loss shows that the models agree, and the second that their updates do.
pub fn loss_gap(ours: &Outcome, theirs: &Outcome, tolerance: f64) -> Result<f64> {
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
    fn the_peer_gets_its_fastest_micro_batch_that_fits() {
        for (peak, most, expected) in [(400, 6400, 400), (25, 6400, 25), (3200, 800, 800)] {
            let run = |tokens: usize, _: &Updates| {
                ensure!(tokens <= most, "out of memory");
                let per_second = -(tokens as f64 / f64::from(peak)).ln().abs();
                Ok(Outcome { per_second, peak_mb: Some(tokens as f64), ..Outcome::default() })
            };
            let best = fastest(100, |tokens| vec![vec![vec![tokens]]], run).unwrap();
            assert_eq!(best.peak_mb, Some(f64::from(expected)));
        }
    }

    #[test]
    fn a_peer_with_other_losses_is_refused() {
        let with = |losses: &[f64]| Outcome { losses: losses.to_vec(), ..Outcome::default() };
        let gap = |theirs: &[f64]| loss_gap(&with(&[2.0, 1.0]), &with(theirs), 1e-3);
        assert_eq!(gap(&[2.0, 1.0]).unwrap(), 0.0);
        for theirs in [&[2.0, 1.01][..], &[2.0], &[f64::NAN, 1.0]] {
            assert!(gap(theirs).is_err(), "{theirs:?}");
        }
    }
}
