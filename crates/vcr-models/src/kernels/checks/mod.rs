//! Every kernel against its plain form on the CPU, value by value. The tests and
//! `cargo xtask check-kernels` run these. Not a stable API.

#![allow(missing_docs)]

mod comparison;
mod decoder;
mod layers;
#[cfg(feature = "gpu")]
mod products;

use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn::tensor::{DType, FloatDType};
use burn_flex::Flex;
use fused_ops::{Kernel, Target};

use super::{Constant, Layer, Product, target};
pub use comparison::{Check, Comparison};
#[cfg(feature = "gpu")]
pub use products::sweep;

pub type Cpu = Autodiff<Flex>;

/// A function that compares some cases, with the states and factors in this type.
type Cases = fn(&mut Comparison, DType);

/// The checks of `B`'s kernels on its default device, in each of `dtypes`.
pub fn all<B: AutodiffBackend>(dtypes: &[DType]) -> Vec<Check> {
    let without_products: [(&str, Cases); 3] = [
        ("sums of rows", layers::sums_of_rows::<B>),
        ("norms and dropout", layers::norms_and_dropout::<B>),
        ("a decoder's steps", decoder::steps::<B>),
    ];
    let mut with_products: Vec<(&str, Cases)> = vec![
        ("linear layers", layers::linear::<B>),
        ("attention", layers::attention::<B>),
        ("attention with dropout", layers::attention_with_dropout::<B>),
        ("causal attention", decoder::causal_attention::<B>),
        ("LSTMs", layers::lstms::<B>),
        ("adapted layers", decoder::adapted_layers::<B>),
        ("weights that are held once", decoder::weights_held_once::<B>),
        ("a decoder's block", decoder::block::<B>),
    ];
    let is_gpu = target::<B>() == Some(Target::Gpu);
    if is_gpu {
        with_products.push(("batched products", layers::batched_products::<B>));
    }
    let mut checks = Vec::new();
    for &dtype in dtypes {
        let groups = without_products.iter().map(|group| (group, false));
        for (&(name, cases), has_products) in
            groups.chain(with_products.iter().map(|group| (group, true)))
        {
            checks.push(Check::new(format!("{name}, {}", dtype.name()), move |comparison| {
                comparison.allowed = tolerance(dtype, has_products && rounds_to_tf32::<B>());
                cases(comparison, dtype);
            }));
        }
        #[cfg(feature = "gpu")]
        if is_gpu {
            checks.extend(products::candidates::<B::InnerBackend>(dtype));
        }
    }
    checks.push(Check::new("convolutions, f32".into(), |comparison| {
        comparison.allowed = tolerance(DType::F32, rounds_to_tf32::<B>()) / 4.0;
        layers::convolutions::<B>(comparison);
    }));
    checks
}

fn tolerance(dtype: DType, is_tf32: bool) -> f32 {
    match dtype {
        DType::BF16 => 4e-2,
        DType::F16 => 1e-2,
        _ if is_tf32 => 1e-2,
        _ => 2e-5,
    }
}

/// Whether `B`'s products round their f32 factors to ten bits of mantissa, as tensor cores do.
pub fn rounds_to_tf32<B: Backend>() -> bool {
    let (device, factor) = (Default::default(), 1.0 + 2_f32.powi(-12));
    let factors = [factor, 1.0].map(|value| Tensor::<B, 3>::full([1, 16, 16], value, &device));
    let sums = Product::new(DType::F32).apply(factors.into()).into_data();
    sums.iter::<f32>().any(|sum| sum != 16.0 * factor)
}

/// Numbers in `[-2, 2]` without a pattern, and without the process's shared generator.
pub fn numbers<B: Backend>(shape: [usize; 2], salt: usize) -> Tensor<B, 2> {
    Input::weight(shape, 1.0).tensor(salt, DType::F32)
}

fn constant(shape: [usize; 2], scale: f32) -> Constant {
    Constant::new((numbers::<Flex>(shape, 7) * scale).into_data().convert::<half::bf16>())
}

#[derive(Clone, Copy, Debug)]
struct Input {
    shape: [usize; 2],
    scale: f32,
    /// Whether a kernel gets it in the type under test. Weights stay f32.
    is_state: bool,
}

impl Input {
    fn state(shape: [usize; 2], scale: f32) -> Self {
        Self { shape, scale, is_state: true }
    }

    fn weight(shape: [usize; 2], scale: f32) -> Self {
        Self { shape, scale, is_state: false }
    }

    /// In f32, with values that `dtype` holds exactly.
    fn tensor<B: Backend>(self, salt: usize, dtype: DType) -> Tensor<B, 2> {
        let value = |at: usize| (((at + 31 * salt + 1) as f64).powi(2) * 0.7).sin() as f32 * 2.0;
        let values = (0..self.shape[0] * self.shape[1]).map(|at| value(at) * self.scale);
        let values = TensorData::new(values.collect(), self.shape).convert_dtype(dtype);
        Tensor::from_data(values.convert::<f32>(), &Default::default())
    }
}

/// A function's value at inputs of these shapes, and then its gradients.
#[cfg(test)]
pub fn outcome<B: AutodiffBackend>(
    shapes: &[[usize; 2]],
    function: impl FnOnce(Vec<Tensor<B, 2>>) -> Tensor<B, 2>,
) -> Vec<TensorData> {
    let inputs: Vec<_> = shapes.iter().map(|&shape| Input::weight(shape, 1.0)).collect();
    outcome_at(&inputs, DType::F32, function)
}

fn outcome_at<B: AutodiffBackend>(
    inputs: &[Input],
    dtype: DType,
    function: impl FnOnce(Vec<Tensor<B, 2>>) -> Tensor<B, 2>,
) -> Vec<TensorData> {
    let leaf = |(salt, input): (usize, &Input)| input.tensor(salt, dtype).require_grad();
    let leaves: Vec<_> = inputs.iter().enumerate().map(leaf).collect();
    let output = function(leaves.clone());
    let upstream = Input::state(output.dims(), 1.0).tensor(inputs.len(), dtype);
    let gradients = (output.clone() * upstream).sum().backward();
    let gradient = |leaf: &Tensor<B, 2>| {
        leaf.grad(&gradients).unwrap_or_else(|| leaf.clone().inner().zeros_like())
    };
    [output.inner()].into_iter().chain(leaves.iter().map(gradient)).map(Tensor::into_data).collect()
}

fn by_kernel<B: AutodiffBackend, L: Layer<2>>(
    dtype: DType,
    inputs: &[Input],
    layer: L,
) -> Vec<TensorData> {
    assert!(Kernel::<B>::find(&layer).is_some(), "the plain form would be compared with itself");
    outcome_at::<B>(inputs, dtype, |leaves| {
        let narrowed = |(leaf, input): (Tensor<B, 2>, &Input)| {
            if input.is_state { leaf.cast(FloatDType::from(dtype)) } else { leaf }
        };
        layer.apply(leaves.into_iter().zip(inputs).map(narrowed).collect()).cast(FloatDType::F32)
    })
}

/// Compares `B`'s kernel in `dtype` with the plain form in f32. `layer` gets the factors' type.
fn compare<B: AutodiffBackend, L: Layer<2>>(
    comparison: &mut Comparison,
    dtype: DType,
    inputs: &[Input],
    layer: impl Fn(DType) -> L,
) {
    let expected = outcome_at::<Cpu>(inputs, dtype, |leaves| layer(DType::F32).plain(leaves));
    let shapes: Vec<_> = inputs.iter().map(|input| input.shape).collect();
    comparison.add(&by_kernel::<B, L>(dtype, inputs, layer(dtype)), &expected, shapes);
}
