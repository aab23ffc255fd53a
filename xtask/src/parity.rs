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

use crate::generated::{self, Dataset, Stores};
use crate::tensors::{self, Values, largest, whole_gap, worst_gap};

/// With a small ε, Adam would turn rounding in a tiny gradient into a whole step.
const PLAIN_STEPS: &str = "optimizer.epsilon=1 optimizer.learning_rate=0.05";
const RECURRENT: &str = "model.head_width=16 model.width=16 model.dropout=0 model.object_dropout=0";
const TRANSFORMER: &str = "model.heads=2 model.layers=2 model.inner_width=32 model.init_std=0.1 model.width=16 model.dropout=0";
const NARROW: [(&str, &str); 8] = [
    ("vanilla", RECURRENT),
    ("tab-vcr", RECURRENT),
    ("r2c", RECURRENT),
    ("uniter", TRANSFORMER),
    ("villa", TRANSFORMER),
    ("vl-bert", TRANSFORMER),
    ("siglip", "model.width=16 model.dropout=0 model.cue_gain=1"),
    ("smolvlm", "model.maps=[[0,1],[1,0]] model.tags=tokens train.gradient_checkpointing=always"),
];
/// These reach the tuned products. The kernels drop the same values on every backend, but
/// UNITER's last layer has a dropout of Burn's.
const FULL_WIDTH: [(&str, &str); 3] =
    [("vanilla", ""), ("uniter", "model.layers=2 model.dropout=0"), ("vl-bert", "model.layers=2")];
const FIGURES: [&str; 3] = ["loss", "gradient", "worst tensor"];

struct Case {
    preset: &'static str,
    changes: &'static str,
    widths: Stores,
    /// The questions of each pass of each update.
    updates: &'static [&'static [Range<usize>]],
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
            updates: &[&[0..3], &[0..3], &[0..1, 1..3]],
        });
        // Each update has other shapes, some of which share a tuning result.
        let full = FULL_WIDTH.map(|(preset, changes)| Case {
            preset,
            changes,
            widths: Stores::FULL_WIDTH,
            updates: &[&[0..16], &[16..27, 27..32], &[3..17]],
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
            settings.text.model = generated::NARROW_SMOLVLM.into();
        }
        let settings = generated::with_smolvlm(settings, folder.path())?;
        let questions = case.updates.iter().copied().flatten().map(|pass| pass.end).max();
        Dataset::of(questions.unwrap_or(0)).write(folder.path(), "train")?;
        let start = Self { case, settings, folder };
        Cpu::seed(&Default::default(), 0);
        start
            .stepper::<Cpu>(Precision::F32, &[Default::default()])?
            .write_weights(&start.weights())?;
        tensors::avoid_relu_kinks(&start.weights())?;
        Ok(start)
    }

    fn weights(&self) -> PathBuf {
        self.folder.path().join("weights.safetensors")
    }

    fn stepper<B: AutodiffBackend>(
        &self,
        precision: Precision,
        devices: &[B::Device],
    ) -> Result<Stepper<B>> {
        let mut settings = self.settings.clone();
        settings.train.precision = precision;
        let examples = generated::examples(self.folder.path(), &settings, self.case.widths)?;
        Stepper::on(examples, &settings, devices)
    }

    fn steps<B: AutodiffBackend>(
        &self,
        precision: Precision,
        devices: &[B::Device],
    ) -> Result<Steps> {
        let (mut stepper, mut steps) = (self.stepper::<B>(precision, devices)?, Steps::new());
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
        let on_cpu = |precision| self.steps::<Cpu>(precision, &[Default::default()]);
        // On the CPU, the reference leaves the kernels out, or it would be what it checks.
        let expected = if B::name(&devices[0]) == Cpu::name(&Default::default()) {
            fused_ops::plain(|| on_cpu(Precision::F32))?
        } else {
            on_cpu(Precision::F32)?
        };
        // A gradient is a small difference between similar candidates, so what rounding does to it
        // depends on the model. The CPU's own bf16 measures that.
        let has_tf32 = rounds_to_tf32::<B::InnerBackend>();
        let rounds = has_tf32 || precisions.len() > 1;
        let in_bf16 = if rounds { gaps(&expected, &on_cpu(Precision::Bf16)?) } else { [0.0; 3] };

        let mut failed = 0;
        for &precision in precisions {
            let (loss, least, times) = match precision {
                Precision::F32 if !has_tf32 => (1e-3, 1e-3, 0.0),
                Precision::Bf16 => (2e-2, 2e-2, 2.0),
                _ => (1e-2, 3e-3, 1.0),
            };
            let allowed = [loss, least + times * in_bf16[1], 2.0 * least + times * in_bf16[2]];
            let name = format!("{}{label}, {precision:?}", self.case.preset);
            let found = gaps(&expected, &self.steps::<B>(precision, devices)?);
            let has_passed = found.iter().zip(allowed).all(|(&gap, allowed)| gap <= allowed);
            let figure =
                |at: usize| format!("{} {:.1e} of {:.0e}", FIGURES[at], found[at], allowed[at]);
            let verdict = if has_passed { "ok" } else { "FAILED" };
            println!("{verdict} {name}: {}", [0, 1, 2].map(figure).join(", "));
            failed += usize::from(!has_passed);
        }
        Ok(failed)
    }
}

/// Each of [`FIGURES`], in the step where it is worst.
fn gaps(expected: &Steps, found: &Steps) -> [f64; 3] {
    let steps = || expected.iter().zip(found);
    [
        largest(steps().map(|(expected, found)| (found.0 / expected.0 - 1.0).abs())),
        largest(steps().map(|(expected, found)| whole_gap(&expected.1, &found.1))),
        largest(steps().map(|(expected, found)| worst_gap(&expected.1, &found.1).0)),
    ]
}
