//! The kernels' checks, on each backend of the build.

use std::fmt::Debug;

use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;

use super::checks::{self, Comparison};
pub use super::checks::{Cpu, numbers, outcome};
use super::*;

/// `allowed` is a share of each tensor's largest value.
pub fn assert_close(found: &[TensorData], expected: &[TensorData], allowed: f32, case: impl Debug) {
    let mut comparison = Comparison { allowed, ..Comparison::default() };
    comparison.add(found, expected, case);
    comparison.assert_passed("the case");
}

/// Runs the f32 checks whose names are among `names`.
fn passes<B: AutodiffBackend>(names: &[&str]) {
    let mut checks = checks::all::<B>(&[DType::F32]);
    checks.retain(|check| names.iter().any(|name| check.name == format!("{name}, f32")));
    assert_eq!(checks.len(), names.len());
    for check in checks {
        let name = check.name.clone();
        check.run().assert_passed(&name);
    }
}

macro_rules! suite {
    ($name:ident, $backend:ty: $($test:ident = $checks:expr),*) => {
        mod $name {
            $(#[test]
            fn $test() {
                super::passes::<super::Autodiff<$backend>>(&$checks);
            })*
        }
    };
    ($name:ident, $backend:ty $(; $($more:tt)*)?) => {
        suite!($name, $backend:
            rows_are_summed = ["sums of rows"],
            dense_layers_match = ["linear layers", "norms and dropout"],
            attention_matches = ["attention", "attention with dropout", "causal attention"],
            lstms_match = ["LSTMs"],
            convolutions_match = ["convolutions"],
            large_models_weights_match = ["weights that are held once"],
            a_decoder_matches = ["a decoder's steps", "adapted layers", "a decoder's block"]
            $(, $($more)*)?);
    };
}

suite!(on_cpu, burn_flex::Flex);
#[cfg(feature = "wgpu")]
pub type Wgpu = burn_cubecl::CubeBackend<cubecl::wgpu::WgpuRuntime, f32, i32, u32>;
#[cfg(feature = "wgpu")]
suite!(wgpu, super::Wgpu;
    products_match = ["batched products", "products by DoubleUnit", "tuned products"]);
#[cfg(all(feature = "wgpu", feature = "fusion"))]
suite!(wgpu_fusion, burn_fusion::Fusion<super::Wgpu>:
    kernels_match = ["sums of rows", "attention", "attention with dropout", "LSTMs"]);
#[cfg(feature = "cuda")]
suite!(cuda, burn_cubecl::CubeBackend<cubecl::cuda::CudaRuntime, f32, i32, u8>;
    products_match = ["batched products", "products by DoubleUnit", "tuned products"]);

#[test]
fn a_comparison_counts_each_wrong_value_and_any_nan() {
    let mut comparison = Comparison { allowed: 0.1, ..Comparison::default() };
    let found = TensorData::from([1.0, 2.5, f32::NAN, 10.9, 1.5]);
    comparison.add(&[found], &[TensorData::from([1.0_f32, 1.0, 1.0, 10.0, 1.0])], "a");
    assert_eq!((comparison.values, comparison.wrong_values), (5, 2));
    assert_eq!(comparison.first_fault.unwrap(), "tensor 0 of \"a\" has 2.5 at 1, not 1");
}

#[test]
fn under_dropout_the_gradients_follow_finite_differences() {
    fn mask() -> Mask {
        Mask::new([1, 2], 0.3)
    }
    fn follows<L: Layer<2>>(shapes: &[[usize; 2]], layer: impl Fn(Option<Mask>) -> L) {
        let found = outcome::<Cpu>(shapes, |x| layer(Some(mask())).apply(x));
        let loss = |mask, moved: usize, step: f32| {
            let mut inputs: Vec<_> =
                (0..shapes.len()).map(|at| numbers::<Cpu>(shapes[at], at)).collect();
            inputs[moved] = inputs[moved].clone() + numbers(shapes[moved], 9) * step;
            let output = layer(mask).apply(inputs);
            (output.clone() * numbers(output.dims(), shapes.len())).sum().into_scalar()
        };
        assert!((loss(Some(mask()), 0, 0.0) - loss(None, 0, 0.0)).abs() > 0.1);
        for (at, gradient) in found[1..].iter().enumerate() {
            let slope = (loss(Some(mask()), at, 2e-3) - loss(Some(mask()), at, -2e-3)) / 4e-3;
            let gradient = Tensor::<Cpu, 2>::from_data(gradient.clone(), &Default::default());
            let found = (gradient * numbers(shapes[at], 9)).sum().into_scalar();
            assert!((found - slope).abs() < 0.01 * slope.abs().max(1.0), "{found} {slope}");
        }
    }
    let factors = DType::F32;
    follows(&[[11, 18]], |mask| Attention {
        lengths: vec![9, 2],
        heads: 2,
        ends: None,
        mask,
        factors,
    });
    let shapes = [[4, 5], [5, 6], [1, 6], [4, 6], [1, 6], [1, 6]];
    follows(&shapes, |mask| {
        let tail = Tail::Norm { mask, epsilon: 0.01 };
        Dense { parts: 1, has_bias: true, tail, factors, prepared: Prepared::default() }
    });
}

/// WGSL has no bf16, so f16 checks the same casts.
#[test]
#[cfg(feature = "wgpu")]
fn wgpu_layers_in_16_bits_follow_f32() {
    use burn::module::{ModuleMapper, Param};
    use vcr_data::batch::Padding;

    use crate::layers::*;

    struct Fixed(usize);
    impl<B: Backend> ModuleMapper<B> for Fixed {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
            self.0 += 1;
            param.map(|old| {
                (numbers([1, old.shape().num_elements()], self.0).reshape(old.shape()) * 0.1)
                    .require_grad()
            })
        }
    }
    fn run<B: AutodiffBackend>(precision: Precision) -> Vec<TensorData> {
        let (device, lengths) = (Default::default(), [5, 1, 9]);
        let config = BertConfig::new([16, 1, 2, 32], [1, 1], 0.1, 0.0);
        let modules =
            (TransformerLayer::<B>::new(&config, &device), BiLstm::<B>::new(16, 8, &device));
        let (layer, lstm) = modules.map(&mut Fixed(0));
        let packing = Packing::new(&lengths, 0, 2, Padding::Buckets);
        let pass = |mut x: Vec<Tensor<B, 2>>| {
            let states = layer.forward(narrow(x.remove(0)), &packing);
            assert_eq!(states.dtype(), precision.dtype());
            let first = layer.forward_first(states.clone(), &packing).0;
            Tensor::cat(
                vec![lstm.forward(|input| linear(input, states.clone()), &lengths), first],
                0,
            )
        };
        // The second pass finds the weights already cast.
        precision
            .during(|| with_fixed_weights(|| [(); 2].map(|()| outcome(&[[16, 16]], pass)).concat()))
    }
    assert_close(&run::<Autodiff<Wgpu>>(Precision::F16), &run::<Cpu>(Precision::F32), 1e-2, "f16");
}
