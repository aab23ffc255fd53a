//! `check-models`: training on a backend against training on the CPU, from the same weights.

use anyhow::{Result, ensure};
use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;
use vcr_models::Precision;
use vcr_train::Settings;
use vcr_train::backend::{Cpu, Job};
use vcr_train::stepper::Stepper;

use crate::generated::{self, Dataset, Stores};

const STEPS: usize = 3;
/// With a small ε, Adam would turn rounding in a tiny gradient into a whole step.
const PLAIN_STEPS: [(&str, &str); 3] =
    [("model.dropout", "0"), ("optimizer.epsilon", "1"), ("optimizer.learning_rate", "0.05")];
const RECURRENT: [(&str, &str); 3] =
    [("model.head_width", "16"), ("model.object_dropout", "0"), ("model.width", "16")];
const TRANSFORMER: [(&str, &str); 5] = [
    ("model.heads", "2"),
    ("model.layers", "2"),
    ("model.inner_width", "32"),
    ("model.init_std", "0.1"),
    ("model.width", "16"),
];
const PRESETS: [(&str, &[(&str, &str)]); 6] = [
    ("vanilla", &RECURRENT),
    ("tab-vcr", &RECURRENT),
    ("r2c", &RECURRENT),
    ("uniter", &TRANSFORMER),
    ("villa", &TRANSFORMER),
    ("vl-bert", &TRANSFORMER),
];

#[derive(clap::Args)]
pub struct CheckModels {}

impl Job for CheckModels {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        // CUDA may multiply f32 in TF32.
        let exact = if B::name(device).contains("cuda") { 1e-2 } else { 1e-3 };
        let mut precisions = vec![(Precision::F32, exact)];
        if B::supports_dtype(device, DType::BF16) {
            precisions.push((Precision::Bf16, 2e-2));
        }
        let mut failed = 0;
        for (preset, sizes) in PRESETS {
            let settings = Settings::preset(preset);
            let settings = PLAIN_STEPS
                .iter()
                .chain(sizes)
                .try_fold(settings?, |s, (key, value)| s.with(key, value))?;
            for &(precision, tolerance) in &precisions {
                let gap = gap::<B>(&settings, precision, device)?;
                let verdict = if gap < tolerance { "ok" } else { "FAILED" };
                println!(
                    "{verdict} {preset}, {precision:?}: {gap:.1e}, of {tolerance:.0e} allowed"
                );
                failed += usize::from(verdict != "ok");
            }
        }
        ensure!(failed == 0, "{failed} checks failed");
        Ok(())
    }
}

/// The largest relative difference in the loss and the gradient's norm, over a few steps.
fn gap<B: AutodiffBackend>(
    settings: &Settings,
    precision: Precision,
    device: &B::Device,
) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    Dataset::of(3).write(folder.path(), "train")?;
    let examples = || generated::examples(folder.path(), settings, Stores { regions: 8, words: 8 });
    let mut reference = Stepper::<Cpu>::new(examples()?, settings, &Default::default())?;
    let mut settings = settings.clone();
    settings.train.precision = precision;
    let mut checked = Stepper::<B>::new(examples()?, &settings, device)?;
    let weights = folder.path().join("weights.safetensors");
    reference.write_weights(&weights)?;
    checked.read_weights(&weights)?;

    let (update, mut gaps) = ([vec![vec![0, 1, 2]]], Vec::new());
    for _ in 0..STEPS {
        let (expected, found) = (reference.train(&update)?, checked.train(&update)?);
        gaps.push(found.loss / expected.loss);
        // In so small a model, one ReLU that rounding flips moves the gradient by a tenth.
        if precision == Precision::F32 {
            gaps.push(found.gradient_norm / expected.gradient_norm);
        }
    }
    // In this order NaN is the largest.
    Ok(gaps.into_iter().map(|ratio| (ratio - 1.0).abs()).max_by(f64::total_cmp).unwrap_or(f64::NAN))
}
