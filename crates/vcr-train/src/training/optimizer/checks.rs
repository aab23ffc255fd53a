//! The optimiser's kernels against their plain form, for the tests and `cargo xtask check-kernels`.

use burn::prelude::*;
use vcr_models::checks::{Check, numbers};

use super::GradientSize;
use super::kernels::{Update, norm};
use crate::backend::Host;
use crate::settings::{OptimizerKind, OptimizerSettings};

pub const RATE: f64 = 0.1;

pub fn row<B: Backend>(length: usize, salt: usize) -> Tensor<B, 2> {
    numbers([1, length], salt) / 2.0
}

/// The values and moments after two steps, the norms, and the first values, which are still in use.
pub fn stepped<B: Backend>(settings: &OptimizerSettings, length: usize) -> Vec<TensorData> {
    let (values, mut norms) = (row::<B>(length, 0), Vec::new());
    let mut state = [values.clone(), values.zeros_like(), values.zeros_like()];
    for time in 1..=2 {
        let gradient = row(length, time);
        let norm = norm::<B>(vec![gradient.clone(), row(5, 9)]);
        let size = GradientSize { norm: norm.clone().into_scalar().elem(), scale: 1.0 };
        state = Update::new(settings, RATE, size, time, true).apply(state, gradient);
        norms.push(norm);
    }
    state.into_iter().chain(norms).chain([values]).map(Tensor::into_data).collect()
}

/// Of the norm, and of each kind of update.
pub fn check<B: Backend>() -> Check {
    Check::new("the optimiser, f32".into(), |comparison| {
        comparison.allowed = 1e-5;
        for kind in [OptimizerKind::Adam, OptimizerKind::AdamW, OptimizerKind::Sgd] {
            for (length, clip_norm) in [(7, 0.0), (768 * 768, 0.0), (768 * 768, 100.0)] {
                let (weight_decay, epsilon) = (0.1, 1e-2);
                let settings = OptimizerSettings {
                    kind,
                    clip_norm,
                    weight_decay,
                    epsilon,
                    ..Default::default()
                };
                let expected = fused_ops::plain(|| stepped::<Host>(&settings, length));
                comparison.add(&stepped::<B>(&settings, length), &expected, (kind, length));
            }
        }
    })
}
