//! `check-models`: training on a backend against training on the CPU, from the same weights.

#![allow(clippy::single_range_in_vec_init, reason = "an update may have one pass")]

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::tensor::backend::{AutodiffBackend, Backend};
use vcr_data::Part;
use vcr_models::Precision;
use vcr_models::checks::rounds_to_tf32;
use vcr_train::Settings;
use vcr_train::backend::{Cpu, Job, devices};
use vcr_train::settings::TextInput;
use vcr_train::stepper::{Stepper, trains_in};

use crate::generated::{self, Dataset, Lengths, Stores};
use crate::tensors::{self, Values, largest, whole_gap, worst_gap};

/// With a small ε, Adam would turn rounding in a tiny gradient into a whole step.
const PLAIN_STEPS: &str = "optimizer.epsilon=1 optimizer.learning_rate=0.02";
const RECURRENT: &str = "model.head_width=16 model.width=16 model.dropout=0 model.object_dropout=0";
const TRANSFORMER: &str = "model.heads=2 model.layers=2 model.inner_width=32 model.init_std=0.1 model.width=16 model.dropout=0";
const NARROW: [(&str, &str); 9] = [
    ("vanilla", RECURRENT),
    ("tab-vcr", RECURRENT),
    ("r2c", RECURRENT),
    ("uniter", TRANSFORMER),
    ("villa", TRANSFORMER),
    ("vl-bert", TRANSFORMER),
    ("siglip", "model.width=16 model.dropout=0 model.cue_gain=1"),
    ("smolvlm", "model.maps=[[1,0],[1,1]] model.tags=tokens train.gradient_checkpointing=always"),
    ("qwen3-vl-2b", "model.maps=[[1,0],[1,1]] model.tower_rank=2 model.scoring=per-token"),
];
/// These reach the tuned products. The kernels drop the same values on every backend, but
/// UNITER's last layer has a dropout of Burn's.
const FULL_WIDTH: [(&str, &str); 3] =
    [("vanilla", ""), ("uniter", "model.layers=2 model.dropout=0"), ("vl-bert", "model.layers=2")];
/// The warm-up has the second half, so the compared steps meet new questions.
const QUESTIONS: usize = 64;
const FIGURES: [&str; 3] = ["loss", "gradient", "worst tensor"];

struct Case {
    preset: &'static str,
    changes: &'static str,
    widths: Stores,
    /// The questions of each pass of each update.
    updates: &'static [&'static [Range<usize>]],
    /// The steps of Adam that come first, and their learning rate.
    warm_up: (usize, f64),
}

#[derive(clap::Args)]
pub struct CheckModels {
    /// Leave out the models at full width, which take long on a software device
    #[arg(long)]
    narrow: bool,
    /// Only the checks whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Only every n-th check, so that processes can share them
    #[arg(long, value_name = "i/n", default_value = "0/1")]
    part: Part,
    /// Take the steps on the backend alone, and compare nothing
    #[arg(long, hide = true)]
    rehearse: bool,
}

impl Job for CheckModels {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let mut precisions = vec![Precision::F32, Precision::Bf16, Precision::F16];
        precisions.retain(|&precision| trains_in::<B>(precision, device));
        let narrow = NARROW.map(|(preset, changes)| Case {
            preset,
            changes,
            widths: Stores { regions: 8, words: 8 },
            // Batch norm magnifies rounding, the more so among few questions.
            updates: match changes {
                RECURRENT => &[&[0..12], &[12..24], &[0..7, 7..16]],
                _ => &[&[0..3], &[0..3], &[0..1, 1..3]],
            },
            warm_up: (40, 3e-3),
        });
        // Each update has other shapes, some of which share a tuning result.
        let full = FULL_WIDTH.map(|(preset, changes)| Case {
            preset,
            changes,
            widths: Stores::FULL_WIDTH,
            updates: &[&[0..16], &[16..27, 27..32], &[3..17]],
            warm_up: (8, 3e-4),
        });
        let (one, two) = (std::slice::from_ref(device), devices::<B>(&[0, 1]));
        let mut checks: Vec<_> = narrow.iter().map(|case| (case, "", one)).collect();
        if !self.narrow {
            checks.extend(full.iter().map(|case| (case, " at full width", one)));
        }
        checks.extend(two.iter().map(|two| (&narrow[3], " on two devices", &two[..])));
        checks.retain(|(case, label, _)| format!("{}{label}", case.preset).contains(&self.only));
        ensure!(!checks.is_empty(), "no check's name contains `{}`", self.only);

        let mut failed = 0;
        for (case, label, devices) in self.part.of(checks) {
            let start = Start::new(case)?;
            if self.rehearse {
                precisions.iter().try_for_each(|&own| start.steps::<B>(own, devices).map(drop))?;
            } else {
                start.warm_up()?;
                failed += start.check::<B>(label, &precisions, devices)?;
            }
        }
        ensure!(failed == 0, "{failed} checks failed");
        Ok(())
    }
}

/// A case's questions and first weights.
struct Start<'a> {
    case: &'a Case,
    settings: Settings,
    folder: tempfile::TempDir,
}

/// Each step's loss and gradient.
type Steps = Vec<(f64, Values)>;

impl<'a> Start<'a> {
    fn new(case: &'a Case) -> Result<Self> {
        let changes = PLAIN_STEPS.split_whitespace().chain(case.changes.split_whitespace());
        let (mut settings, folder) =
            (crate::changed(Settings::preset(case.preset)?, changes)?, tempfile::tempdir()?);
        if settings.text.input == TextInput::Chat {
            settings.text.model = generated::narrow_like(&settings.text.model).into();
        }
        let settings = generated::with_vlm(settings, folder.path())?;
        // R2C takes a maximum over a choice's words. Rounding can hand that to another word, and one
        // such jump changes the gradient by several percent.
        let lengths = if case.preset == "r2c" { Lengths::OneWordChoices } else { Lengths::Real };
        Dataset { lengths, ..Dataset::of(QUESTIONS) }.write(folder.path(), "train")?;
        let start = Self { case, settings, folder };
        Cpu::seed(&Default::default(), 0);
        start
            .stepper::<Cpu>(&start.settings, &[Default::default()])?
            .write_weights(&start.weights())?;
        tensors::avoid_relu_kinks(&start.weights())?;
        Ok(start)
    }

    /// At random weights a question's candidates are nearly alike, and the gradient is the small
    /// difference between them, which rounding swamps.
    fn warm_up(&self) -> Result<()> {
        let (mut settings, (steps, learning_rate)) = (self.settings.clone(), self.case.warm_up);
        (settings.optimizer.epsilon, settings.optimizer.learning_rate) = (1e-8, learning_rate);
        let mut stepper = self.stepper::<Cpu>(&settings, &[Default::default()])?;
        stepper.read_weights(&self.weights())?;
        let questions = Vec::from_iter(QUESTIONS / 2..QUESTIONS);
        let updates = questions.chunks_exact(3).cycle().take(steps).map(|pass| vec![pass.into()]);
        stepper.train(&Vec::from_iter(updates))?;
        stepper.write_weights(&self.weights())
    }

    fn weights(&self) -> PathBuf {
        self.folder.path().join("weights.safetensors")
    }

    fn stepper<B: AutodiffBackend>(
        &self,
        settings: &Settings,
        devices: &[B::Device],
    ) -> Result<Stepper<B>> {
        let examples = generated::examples(self.folder.path(), settings, self.case.widths)?;
        Stepper::on(examples, settings, devices)
    }

    fn steps<B: AutodiffBackend>(
        &self,
        precision: Precision,
        devices: &[B::Device],
    ) -> Result<Steps> {
        let mut settings = self.settings.clone();
        settings.train.precision = precision;
        let (mut stepper, mut steps) = (self.stepper::<B>(&settings, devices)?, Steps::new());
        stepper.read_weights(&self.weights())?;
        for passes in self.case.updates {
            let passes: Vec<_> = passes.iter().map(|pass| pass.clone().collect()).collect();
            steps.push(stepper.train_with_gradient(&passes)?);
        }
        Ok(steps)
    }

    /// Prints a line for each precision, and returns how many have failed.
    fn check<B: AutodiffBackend>(
        &self,
        label: &str,
        precisions: &[Precision],
        devices: &[B::Device],
    ) -> Result<usize> {
        let on_cpu = || self.steps::<Cpu>(Precision::F32, &[Default::default()]);
        // The reference leaves the kernels out where they are what it checks, and for a language
        // model, which the CPU's kernels train in 16-bit integers.
        let is_vlm = self.settings.text.input == TextInput::Chat;
        let is_cpu = B::name(&devices[0]) == Cpu::name(&Default::default());
        let expected = if is_cpu || is_vlm { fused_ops::plain(on_cpu)? } else { on_cpu()? };

        let mut failed = 0;
        for &precision in precisions {
            let is_exact = precision == Precision::F32 && !rounds_to_tf32::<B::InnerBackend>();
            // bf16's rounding can be as large as a small tensor's gradient.
            let allowed: &[f64] = match precision {
                _ if is_exact && is_cpu && is_vlm => &[1e-3, 2e-3, 5e-3],
                _ if is_exact => &[1e-3, 1e-3, 2e-3],
                Precision::Bf16 => &[2e-2, 0.2],
                _ => &[1e-2, 3e-2, 0.2],
            };
            let found = gaps(&expected, &self.steps::<B>(precision, devices)?);
            let (mut figures, mut has_passed) = (Vec::new(), true);
            for ((name, gap), allowed) in FIGURES.iter().zip(found).zip(allowed) {
                figures.push(format!("{name} {gap:.1e} of {allowed:e}"));
                has_passed &= gap <= *allowed;
            }
            let verdict = if has_passed { "ok" } else { "FAILED" };
            println!(
                "{verdict} {}{label}, {precision:?}: {}",
                self.case.preset,
                figures.join(", ")
            );
            failed += usize::from(!has_passed);
        }
        Ok(failed)
    }
}

/// Each of the [`FIGURES`], at its worst step.
fn gaps(expected: &Steps, found: &Steps) -> [f64; 3] {
    let steps = || expected.iter().zip(found);
    [
        largest(steps().map(|(expected, found)| (found.0 / expected.0 - 1.0).abs())),
        largest(steps().map(|(expected, found)| whole_gap(&expected.1, &found.1))),
        largest(steps().map(|(expected, found)| worst_gap(&expected.1, &found.1).0)),
    ]
}
