//! The optimiser's two operations: the norm of all gradients, and one parameter's update.

use burn::prelude::*;
use burn::tensor::DType;
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use fused_ops::math::sum_pairs;
use fused_ops::{Kernel, Layout, Matrix, Operation, Outputs, Target, in_parallel};

use super::GradientSize;
use crate::settings::{OptimizerKind, OptimizerSettings};

/// Values per task on the CPU. It is fixed, so that sums do not depend on the number of threads.
const CHUNK: usize = 1 << 16;

/// The norm of all `rows` together, `[1, 1]`.
pub fn norm<B: Backend>(rows: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
    if let Some(kernel) = Kernel::find(&Norm).filter(|_| rows[0].dtype() == DType::F32) {
        return kernel.run(Norm, rows).remove(0);
    }
    let squares = rows.into_iter().map(|row| row.square().sum_dim(1));
    Tensor::cat(squares.collect(), 1).sum_dim(1).sqrt()
}

struct Norm;

impl Operation for Norm {
    fn has_gradient(&self) -> bool {
        false
    }

    fn runs_on(&self, target: Target) -> bool {
        target == Target::Cpu || cfg!(feature = "gpu")
    }

    fn outputs(&self, _: &[Layout]) -> Vec<Layout> {
        vec![([1, 1].into(), DType::F32)]
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        let squares = in_parallel(
            inputs.iter().flat_map(|input| input.values().chunks(CHUNK)).collect(),
            #[inline(always)]
            |chunk| f64::from(sum_pairs(chunk, chunk, |x, _| x * x)),
        );
        let total = squares.iter().sum::<f64>() as f32;
        Outputs::constant(vec![Matrix::new(vec![total.sqrt()], 1)])
    }

    #[cfg(feature = "gpu")]
    fn gpu<R: CubeRuntime>(self, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        Outputs::constant(vec![super::gpu::norm(&inputs)])
    }
}

/// One step of Adam, AdamW or SGD.
///
/// ```text
/// g = gradient / loss scale × min(1, clip_norm / norm) + decay × x
/// m = β₁ m + (1 − β₁) g      v = β₂ v + (1 − β₂) g²      x = keep × x − rate × m / (√v + ε)
/// m = β₁ m + g                                           x = x − rate × m              for SGD
/// ```
#[derive(Clone, Copy)]
pub struct Update {
    pub is_adam: bool,
    /// Clips the gradient, and undoes any loss scale.
    pub scale: f32,
    pub decay: f32,
    pub keep: f32,
    pub beta1: f32,
    pub beta2: f32,
    /// These two hold Adam's corrections of the moments' bias.
    pub rate: f32,
    pub epsilon: f32,
}

impl Update {
    /// `time` counts this parameter's updates, from 1.
    pub fn new(
        settings: &OptimizerSettings,
        rate: f64,
        size: GradientSize,
        time: usize,
        is_matrix: bool,
    ) -> Self {
        let &OptimizerSettings { kind, beta1, beta2, epsilon, weight_decay, clip_norm, .. } =
            settings;
        let (beta1, beta2, is_adam) = (beta1 as f32, beta2 as f32, kind != OptimizerKind::Sgd);
        let (decay, keep) = match kind {
            OptimizerKind::AdamW if is_matrix => (0.0, 1.0 - rate * weight_decay),
            OptimizerKind::AdamW => (0.0, 1.0),
            OptimizerKind::Adam | OptimizerKind::Sgd => (weight_decay, 1.0),
        };
        let [first, second] = [beta1, beta2].map(|beta| 1.0 - beta.powi(time as i32));
        let limit = clip_norm as f32;
        let clipping = if limit > 0.0 { limit.max(size.norm as f32).recip() * limit } else { 1.0 };
        Self {
            is_adam,
            scale: clipping / size.scale as f32,
            decay: decay as f32,
            keep: keep as f32,
            beta1,
            beta2,
            rate: if is_adam { rate as f32 * second.sqrt() / first } else { rate as f32 },
            epsilon: epsilon as f32 * second.sqrt(),
        }
    }

    /// The new values and moments, each one row. A kernel overwrites those that nothing else holds.
    pub fn apply<B: Backend>(
        self,
        [values, first, second]: [Tensor<B, 2>; 3],
        gradient: Tensor<B, 2>,
    ) -> [Tensor<B, 2>; 3] {
        if let Some(kernel) = Kernel::find(&self).filter(|_| values.dtype() == DType::F32) {
            let outputs = kernel.run(self, vec![values, first, second, gradient]);
            return outputs.try_into().expect("an update has three outputs");
        }
        let gradient = gradient * self.scale + values.clone() * self.decay;
        if !self.is_adam {
            let velocity = first * self.beta1 + gradient;
            return [values - velocity.clone() * self.rate, velocity, second];
        }
        let mean = first * self.beta1 + gradient.clone() * (1.0 - self.beta1);
        let square = second * self.beta2 + gradient.square() * (1.0 - self.beta2);
        let step = mean.clone() * self.rate / (square.clone().sqrt() + self.epsilon);
        [values * self.keep - step, mean, square]
    }

    #[inline(always)]
    fn update_chunk(self, [values, first, second]: [&mut [f32]; 3], gradient: &[f32]) {
        let Self { scale, decay, keep, beta1, beta2, rate, epsilon, .. } = self;
        let rows = values.iter_mut().zip(first).zip(gradient);
        if !self.is_adam {
            for ((x, m), g) in rows {
                *m = *m * beta1 + (g * scale + *x * decay);
                *x -= *m * rate;
            }
            return;
        }
        for (((x, m), g), v) in rows.zip(second) {
            let g = g * scale + *x * decay;
            *m = *m * beta1 + g * (1.0 - beta1);
            *v = *v * beta2 + g * g * (1.0 - beta2);
            *x = *x * keep - *m * rate / (v.sqrt() + epsilon);
        }
    }
}

impl Operation for Update {
    fn has_gradient(&self) -> bool {
        false
    }

    fn runs_on(&self, target: Target) -> bool {
        Norm.runs_on(target)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs[..3].to_vec()
    }

    fn cpu(self, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
        let [values, first, second, gradient] = &mut inputs[..] else {
            unreachable!("an update has four inputs")
        };
        let mut seconds = second.values_mut().chunks_mut(CHUNK);
        let chunks =
            values.values_mut().chunks_mut(CHUNK).zip(first.values_mut().chunks_mut(CHUNK));
        // SGD's second moment is a single 0.
        let chunks = chunks.map(|(x, m)| [x, m, seconds.next().unwrap_or_default()]);
        in_parallel(
            chunks.zip(gradient.values().chunks(CHUNK)).collect(),
            #[inline(always)]
            |(chunk, gradient)| self.update_chunk(chunk, gradient),
        );
        inputs.truncate(3);
        Outputs::constant(inputs)
    }

    #[cfg(feature = "gpu")]
    fn gpu<R: CubeRuntime>(self, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        Outputs::constant(super::gpu::update(self, inputs))
    }
}

#[cfg(test)]
mod tests {
    use burn::optim::decay::WeightDecayConfig;
    use burn::optim::{AdamConfig, AdamWConfig, SimpleOptimizer};
    use burn::tensor::Tolerance;
    use burn_flex::Flex;

    use super::super::checks::{self, RATE, row, stepped};
    use super::*;

    fn equals_the_plain_form<B: Backend>() {
        checks::check::<B>().run().assert_passed("the optimiser");
    }

    #[test]
    fn the_cpu_kernels_equal_the_plain_form() {
        equals_the_plain_form::<Flex>();
    }

    #[test]
    #[cfg(feature = "wgpu")]
    fn wgpu_kernels_equal_the_plain_form() {
        equals_the_plain_form::<crate::backend::Wgpu>();
    }

    #[test]
    fn equals_burns_adam_and_adamw() {
        fn by(optimizer: impl SimpleOptimizer<Flex>) -> TensorData {
            let (values, state) = optimizer.step(RATE, row(7, 0), row(7, 1), None);
            optimizer.step(RATE, values, row(7, 2), state).0.into_data()
        }
        let adam = AdamConfig::new()
            .with_epsilon(1e-2)
            .with_weight_decay(Some(WeightDecayConfig::new(0.1)));
        let adamw = AdamWConfig::new().with_epsilon(1e-2).with_weight_decay(0.1);
        for (kind, expected) in
            [(OptimizerKind::Adam, by(adam.build())), (OptimizerKind::AdamW, by(adamw.build()))]
        {
            let settings = OptimizerSettings {
                kind,
                clip_norm: 0.0,
                weight_decay: 0.1,
                epsilon: 1e-2,
                ..Default::default()
            };
            stepped::<Flex>(&settings, 7)[0]
                .assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-6));
        }
    }
}
