//! Batch norm over rows. Burn's holds its newest statistics back from a checkpoint, and keeps
//! those of a step that was not finite.

use burn::module::{Param, RunningState};
use burn::prelude::*;

const MOMENTUM: f64 = 0.1;
const EPSILON: f64 = 1e-5;

#[derive(Module, Debug)]
pub struct BatchNorm<B: Backend> {
    gamma: Param<Tensor<B, 1>>,
    beta: Param<Tensor<B, 1>>,
    running_mean: RunningState<Tensor<B, 1>>,
    running_var: RunningState<Tensor<B, 1>>,
}

impl<B: Backend> BatchNorm<B> {
    pub fn new(width: usize, device: &B::Device) -> Self {
        Self {
            gamma: Param::from_tensor(Tensor::ones([width], device)),
            beta: Param::from_tensor(Tensor::zeros([width], device)),
            running_mean: RunningState::new(Tensor::zeros([width], device)),
            running_var: RunningState::new(Tensor::ones([width], device)),
        }
    }

    /// Only in training does one row affect another.
    pub fn forward(&self, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let (count, device) = (rows.dims()[0] as f64, rows.device());
        let (centred, variance) = if B::ad_enabled(&device) {
            let mean = rows.clone().mean_dim(0);
            let centred = rows - mean.clone();
            let variance = centred.clone().square().mean_dim(0);
            follow(&self.running_mean, mean);
            follow(&self.running_var, variance.clone() * (count / (count - 1.0)));
            (centred, variance)
        } else {
            let [mean, variance] = [&self.running_mean, &self.running_var]
                .map(|state| state.value().to_device(&device).unsqueeze());
            (rows - mean, variance)
        };
        let scale = self.gamma.val().unsqueeze() / (variance + EPSILON).sqrt();
        centred * scale + self.beta.val().unsqueeze()
    }
}

fn follow<B: Backend>(state: &RunningState<Tensor<B, 1>>, newest: Tensor<B, 2>) {
    let old = state.value().set_require_grad(false);
    // Replicas share the state, and only those on its device keep it, as in PyTorch.
    if old.device() != newest.device() {
        return;
    }
    let new = old.clone() * (1.0 - MOMENTUM) + newest.detach().squeeze_dim(0) * MOMENTUM;
    state.update(old.mask_where(new.clone().is_finite(), new));
    state.value_sync();
}

#[cfg(test)]
mod tests {
    use burn::module::AutodiffModule;
    use burn::tensor::Tolerance;

    use super::*;
    use crate::kernels::tests::Cpu;

    #[test]
    fn evaluation_uses_the_statistics_of_every_finite_batch() {
        let device = Default::default();
        let norm = BatchNorm::<Cpu>::new(1, &device);
        let assert_close = |found: TensorData, expected: TensorData| {
            found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-4))
        };
        let trained = norm.forward(Tensor::from_floats([[6.0], [14.0]], &device));
        assert_close(trained.into_data(), [[-1.0], [1.0]].into());
        norm.forward(Tensor::from_floats([[f32::NAN], [0.0]], &device));
        // The mean is now 1, and the variance 0.9 + 0.1 × 32.
        let evaluated = norm.valid().forward(Tensor::from_floats([[3.0]], &device));
        assert_close(evaluated.into_data(), [[2.0 / 4.1_f32.sqrt()]].into());
    }
}
