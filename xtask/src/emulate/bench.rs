//! Runs one case on the CPU and on an emulated card, and judges the card.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cases::{Data, Kind, Mode, Purpose, Training};
use super::results::{Gap, Results, leaves, numbers, widest};
use crate::scale::AS_VCR_TRAIN;
use crate::standin::{Counts, StandIn};
use crate::tensors::{self, Tensors};

/// A seed gives each backend other weights, so all start from a short run of the CPU's.
const START: &str =
    "train.batch=1 train.epochs=1 optimizer.learning_rate=2e-4 schedule.kind=constant";
/// With so large an ε, a step follows the gradient's size.
const COMPARED: &str = "train.batch=4 train.epochs=1 optimizer.epsilon=1 optimizer.learning_rate=0.02 \
    schedule.kind=constant schedule.warmup_epochs=0";
/// Single tensors are noisier, a weight's change can be a few of its last bits, and features are f16.
const LEAST_LIMITS: [(&str, f64); 3] =
    [("worst tensor", 2e-3), ("weights", 1e-2), ("features", 2e-3)];

/// The limits follow the CPU's own gap in bf16, so a case says nothing if that is larger.
const MOST_IN_BF16: f64 = 0.25;

pub struct Bench<'a> {
    /// Keeps the kernels, and the CPU's features of real data.
    pub kept: &'a Path,
    /// Where the commands run.
    pub inputs: &'a Path,
    /// Of this case.
    pub runs: PathBuf,
    /// Holds the outputs of its slow launches, which its other runs may need again.
    pub repeats: &'a Path,
    pub library: &'a Path,
    pub real_data: &'a Path,
}

#[derive(Clone, Copy)]
pub struct Card {
    pub capability: u32,
    pub mode: Mode,
}

/// What the CPU has found.
pub enum Reference {
    Training { start: Tensors, expected: Box<Results>, in_bf16: Vec<Gap> },
    Command(Value),
    None,
}

#[derive(Default)]
pub struct Verdict {
    pub figures: Vec<String>,
    pub faults: Vec<String>,
}

/// One backend, with the folder for its results.
struct Side<'a> {
    bench: &'a Bench<'a>,
    folder: PathBuf,
    card: Option<(Card, StandIn)>,
    cards: usize,
    /// What its commands have printed on standard error.
    log: String,
}

impl Bench<'_> {
    fn side(&self, name: &str) -> Result<Side<'_>> {
        let folder = self.runs.join(name);
        _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder)?;
        Ok(Side { bench: self, folder, card: None, cards: 1, log: String::new() })
    }

    pub fn reference(&self, kind: &Kind) -> Result<Reference> {
        Ok(match kind {
            Kind::Training(training) => {
                let mut start = self.side("start")?;
                start.vcr_train(start.with_settings("train --out @run", training, START))?;
                tensors::avoid_relu_kinks(&self.start().join("best.safetensors"))?;
                let start = tensors::read(&self.start().join("best.safetensors"))?;
                let expected = self.side("cpu")?.train(training, "f32", &start)?;
                let in_bf16 =
                    expected.gaps(&self.side("cpu-bf16")?.train(training, "bf16", &start)?);
                let is_lost = |gap: &Gap| gap.figure == "gradient" && gap.size > MOST_IN_BF16;
                ensure!(
                    !in_bf16.iter().any(is_lost),
                    "bf16 swamps the gradient, so no card could fail"
                );
                Reference::Training { start, expected: expected.into(), in_bf16 }
            }
            Kind::Command(line) => Reference::Command(self.side("cpu")?.json(line)?),
            Kind::Check(_) => Reference::None,
        })
    }

    fn start(&self) -> PathBuf {
        self.runs.join("start/run")
    }

    pub fn judge(&self, kind: &Kind, reference: &Reference, card: Card) -> Result<Verdict> {
        let mut side = self.side(&format!("sm_{}-{}", card.capability, card.mode.name()))?;
        let mut libraries = vec!["cuda", "nvrtc"];
        if let Kind::Training(Training { purpose: Purpose::TwoCards { has_nccl }, .. }) = kind {
            side.cards = 2;
            if *has_nccl {
                libraries.push("nccl");
            }
        }
        side.card =
            Some((card, StandIn::new(&side.folder.join("card"), self.library, &libraries)?));
        let mut verdict = match (kind, reference) {
            (Kind::Training(training), Reference::Training { start, expected, in_bf16 }) => {
                let found = side.train(training, card.mode.precision(), start)?;
                let mut verdict =
                    within_limits(expected.gaps(&found), in_bf16, training, card.mode);
                verdict.faults.extend(side.unmet_purpose(training, &found)?);
                verdict
            }
            (Kind::Command(line), Reference::Command(expected)) => {
                same_output(expected, &side.json(line)?, card.mode)
            }
            (Kind::Check(arguments), _) => side.check(arguments, card)?,
            _ => unreachable!("the reference is of the same case"),
        };
        let counts = side.counts()?;
        verdict.figures.push(format!("{} launches", counts.of("launch")));
        verdict.faults.extend(counts.findings);
        verdict
            .faults
            .extend(side.log.lines().filter(|line| line.contains(" wrongly ")).map(Into::into));
        Ok(verdict)
    }
}

fn within_limits(gaps: Vec<Gap>, in_bf16: &[Gap], training: &Training, mode: Mode) -> Verdict {
    let (mut verdict, (allowed, times)) = (Verdict::default(), mode.limit());
    for (Gap { figure, size, place }, yardstick) in gaps.into_iter().zip(in_bf16) {
        let least = LEAST_LIMITS.iter().find(|own| own.0 == figure).map_or(0.0, |own| own.1);
        let limit = (allowed + times * yardstick.size).max(least).max(training.least_limit);
        verdict.figures.push(format!("{figure} {size:.0e}"));
        if size > limit || limit.is_infinite() {
            verdict.faults.push(format!("{figure}: {size:.1e}, of {limit:.1e} allowed {place}"));
        }
    }
    verdict
}

/// The same words, and numbers that are close.
fn same_output(expected: &Value, found: &Value, mode: Mode) -> Verdict {
    let texts = |json| Vec::from_iter(leaves(json).into_iter().filter_map(Value::as_str));
    let gap = widest(&numbers(expected), &numbers(found), |a, b| (b - a).abs() / a.abs().max(1.0));
    let figures = vec![
        format!("{} texts", texts(found).len()),
        format!("{} numbers {gap:.0e}", numbers(found).len()),
    ];
    if gap <= mode.limit().0 && texts(expected) == texts(found) {
        return Verdict { figures, faults: Vec::new() };
    }
    Verdict {
        figures,
        faults: vec![format!("the CPU gives {expected}"), format!("the card gives {found}")],
    }
}

impl Side<'_> {
    /// Standard output, and whether it has succeeded.
    fn call(&mut self, mut command: Command) -> Result<(String, bool)> {
        command.args(["--backend", if self.card.is_some() { "cuda" } else { "cpu" }]);
        if let Some((Card { capability, mode }, stand_in)) = &self.card {
            stand_in
                .emulate(&mut command, self.bench.kept)?
                .env("STANDIN_SM", capability.to_string());
            command.env("STANDIN_EXACT", if *mode == Mode::Exact { "1" } else { "0" });
            command.env("STANDIN_CARDS", self.cards.to_string());
            command.env("STANDIN_REPEATS", self.bench.repeats);
            // The stand-in moves the cache, and the hub's models are to stay where they are.
            let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
            let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_default();
            command
                .env("HF_HOME", env::var_os("HF_HOME").unwrap_or(cache.join("huggingface").into()));
        }
        let output = command.current_dir(self.bench.inputs).output()?;
        self.log += &String::from_utf8_lossy(&output.stderr);
        fs::write(self.folder.join("log"), &self.log)?;
        Ok((String::from_utf8(output.stdout)?, output.status.success()))
    }

    fn last_words(&self) -> &str {
        self.log.lines().last().unwrap_or_default()
    }

    fn vcr_train(&mut self, arguments: Vec<PathBuf>) -> Result<String> {
        let mut command = Command::new(env::current_exe()?);
        command.env(AS_VCR_TRAIN, "1").args(&arguments);
        let (printed, has_succeeded) = self.call(command)?;
        ensure!(has_succeeded, "`{}` failed: {}", arguments[0].display(), self.last_words());
        Ok(printed)
    }

    /// `@NAME` is a path in this side's folder.
    fn words(&self, line: &str) -> Vec<PathBuf> {
        let word =
            |word: &str| word.strip_prefix('@').map_or(word.into(), |name| self.folder.join(name));
        line.split_whitespace().map(word).collect()
    }

    /// The case's own settings come after the `first`.
    fn with_settings(&self, line: &str, training: &Training, first: &str) -> Vec<PathBuf> {
        let changes = first.split_whitespace().chain(training.changes.split_whitespace());
        let changes: String = changes.map(|change| format!(" --set {change}")).collect();
        let (data, features) = match training.data {
            Data::Scenes => ("scenes".into(), self.bench.runs.join("cpu-features")),
            Data::Long => ("long".into(), self.bench.runs.join("cpu-features")),
            Data::Many => ("many".into(), self.bench.runs.join("cpu-features")),
            Data::Real => (self.bench.real_data.into(), self.bench.kept.join("features")),
        };
        let mut words = self.words(&format!("{line} --preset {}{changes}", training.preset));
        words.extend(["--data".into(), data]);
        if !line.contains("--features") {
            words.extend(["--features".into(), features]);
        }
        words
    }

    /// It computes features, but trains on the CPU's, so that an encoder's rounding stays apart.
    fn train(&mut self, training: &Training, precision: &str, start: &Tensors) -> Result<Results> {
        if training.data != Data::Real {
            self.vcr_train(self.with_settings("prepare --features @features", training, ""))?;
        }
        let devices = if self.cards == 2 { "--devices 0,1" } else { "" };
        let line = format!("train --out @run --precision {precision} {devices}");
        let mut train = self.with_settings(&line, training, COMPARED);
        train.extend(["--init".into(), self.bench.start()]);
        self.vcr_train(train)?;
        self.vcr_train(self.words("eval @run --dump @verdicts.jsonl"))?;
        if training.purpose == Purpose::Faithfulness {
            fs::write(
                self.folder.join("hidden.json"),
                self.json("eval @run --faithfulness")?.to_string(),
            )?;
        }
        self.vcr_train(self.words("predict @run --out @leaderboard.csv"))?;
        Results::read(&self.folder, start)
    }

    /// Without this side's own paths.
    fn json(&mut self, line: &str) -> Result<Value> {
        let printed = self.vcr_train(self.words(&format!("{line} --json")))?;
        Ok(serde_json::from_str(&printed.replace(&*self.folder.to_string_lossy(), ""))?)
    }

    fn check(&mut self, arguments: &[&str], card: Card) -> Result<Verdict> {
        let mut command = Command::new(env::current_exe()?);
        command.args(arguments.iter().map(|own| own.replace("PRECISION", card.mode.precision())));
        let (printed, has_succeeded) = self.call(command)?;
        fs::write(self.folder.join("printed"), &printed)?;
        // Only a card that lacks the hardware may skip a kernel.
        let has_tensor_cores = card.capability >= 80 || card.mode == Mode::F16;
        let must_run = |line: &str| match line {
            _ if line.contains("Tma") => card.capability >= 90,
            _ if line.contains("Unit") || line.contains("Naive") => true,
            _ => has_tensor_cores,
        };
        let is_fault = |line: &&str| {
            line.starts_with("FAILED") || (line.starts_with("skipped") && must_run(line))
        };
        let mut faults: Vec<_> = printed.lines().filter(is_fault).map(String::from).collect();
        if !has_succeeded {
            faults.push(self.last_words().into());
        }
        let passed =
            printed.lines().filter(|line| line.starts_with("ok") || line.starts_with("all"));
        Ok(Verdict { figures: vec![format!("{} checks pass", passed.count())], faults })
    }

    fn counts(&self) -> Result<Counts> {
        Counts::read(&self.card.as_ref().context("only a card has a log")?.1.log(), 0)
    }

    fn unmet_purpose(&self, training: &Training, found: &Results) -> Result<Vec<String>> {
        let counts = self.counts()?;
        let is_met = match training.purpose {
            Purpose::Values | Purpose::Faithfulness => true,
            Purpose::Tuning => self.log.contains("tuning kernels"),
            Purpose::Overflow => found.loss_scales.first().is_some_and(|&scale| scale < 1e8),
            Purpose::TwoCards { has_nccl } => {
                self.log.contains("2 GPUs") && has_nccl == (counts.of("send") > 0)
            }
        };
        let mut faults = Vec::new();
        if !is_met {
            faults.push("the run has not done what the case is for".into());
        }
        let in_16_bits = |name: &&String| name.starts_with("matmul") && name.contains("f16");
        for kernel in counts.without_tensor_cores.iter().filter(in_16_bits) {
            faults.push(format!("{kernel} does not use the tensor cores"));
        }
        Ok(faults)
    }
}
