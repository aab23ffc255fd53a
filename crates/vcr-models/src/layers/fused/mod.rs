//! CPU kernels for the layers whose composed form spends its time on memory. A GPU leaves that
//! to Burn's fusion.
//!
//! A kernel is a function from matrices to its output and a closure for its backward pass.

mod attention;
mod convolution;
mod dense;
mod lstm;
mod math;
mod matrix;

use std::any::{Any, TypeId};
use std::sync::{Arc, Mutex};

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn::tensor::ops::FloatTensor;
use burn_flex::Flex;

pub use attention::attention;
pub use convolution::{Filter, Grid, max_pool};
pub use dense::{affine, dropout, gelu, layer_norm};
pub use lstm::lstm;
pub use math::Mask;
use matrix::Matrix;

/// Whether [`run`] works on `B`.
pub fn is_available<B: Backend>() -> bool {
    [TypeId::of::<Flex>(), TypeId::of::<Autodiff<Flex>>()].contains(&TypeId::of::<B>())
        && !super::precision::is_reduced()
}

/// From the output's gradient, and which inputs need one, to the inputs' gradients.
type Reverse<const N: usize> = Box<dyn FnOnce(Matrix, [bool; N]) -> [Option<Matrix>; N] + Send>;

/// Runs a kernel, as one step of the autodiff graph if `B` has one.
pub fn run<B: Backend, const N: usize>(
    inputs: [Tensor<B, 2>; N],
    kernel: impl FnOnce([Matrix; N]) -> (Matrix, Reverse<N>),
) -> Tensor<B, 2> {
    let inputs = inputs.map(|input| input.into_primitive().tensor());
    let output = if TypeId::of::<B>() == TypeId::of::<Flex>() {
        same(kernel(inputs.map(|input| Matrix::from_tensor(same(input)))).0.into_tensor())
    } else {
        let inputs: [FloatTensor<Autodiff<Flex>>; N] = inputs.map(same);
        let nodes = inputs.each_ref().map(|input| input.node.clone());
        // Any thread's backward pass frees the graphs that no tensor holds.
        let _held = inputs.each_ref().map(|input| input.rc.clone());
        let (output, reverse) = kernel(inputs.map(|input| Matrix::from_tensor(input.primitive)));
        let (output, saved) = (output.into_tensor(), Saved(Arc::new(Mutex::new(Some(reverse)))));
        same(match Step.prepare::<NoCheckpointing>(nodes).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish(saved, output),
            OpsKind::UnTracked(step) => step.finish(output),
        })
    };
    Tensor::from_primitive(TensorPrimitive::Float(output))
}

/// Runs a kernel that has no backward pass.
pub fn frozen<B: Backend>(
    input: Tensor<B, 2>,
    kernel: impl FnOnce(Matrix) -> Matrix,
) -> Tensor<B, 2> {
    run([input.detach()], |[input]| (kernel(input), Box::new(|_, _| [None])))
}

/// A tensor's values, without its place in any graph.
pub fn to_matrix<B: Backend>(tensor: Tensor<B, 2>) -> Matrix {
    let tensor = tensor.into_primitive().tensor();
    Matrix::from_tensor(match TypeId::of::<B>() == TypeId::of::<Flex>() {
        true => same(tensor),
        false => same::<_, FloatTensor<Autodiff<Flex>>>(tensor).primitive,
    })
}

fn same<T: 'static, U: 'static>(value: T) -> U {
    let value: Box<dyn Any> = Box::new(value);
    *value.downcast().expect("the caller has asked `is_available`")
}

#[derive(Debug)]
struct Step;

/// Burn wants a step's state to be `Clone`, though it runs each step once.
#[derive(Clone)]
struct Saved<const N: usize>(Arc<Mutex<Option<Reverse<N>>>>);

impl<const N: usize> std::fmt::Debug for Saved<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a kernel's backward pass")
    }
}

impl<const N: usize> Backward<Flex, N> for Step {
    type State = Saved<N>;

    fn backward(self, ops: Ops<Saved<N>, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let reverse = ops.state.0.lock().ok().and_then(|mut saved| saved.take());
        let upstream = Matrix::from_tensor(gradients.consume::<Flex>(&ops.node));
        let needed = ops.parents.each_ref().map(Option::is_some);
        let found = reverse.expect("each step runs once")(upstream, needed);
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                gradients.register::<Flex>(parent.id, gradient.into_tensor());
            }
        }
    }
}

#[cfg(test)]
pub mod testing {
    use burn::tensor::Tolerance;

    use super::*;

    pub type Cpu = Autodiff<Flex>;

    /// Numbers in `[-2, 2]` without a pattern, and without the process's shared generator.
    pub fn numbers(shape: [usize; 2], salt: usize) -> Tensor<Cpu, 2> {
        let value = |at: usize| (((at + 31 * salt + 1) as f64).powi(2) * 0.7).sin() as f32 * 2.0;
        let values: Vec<_> = (0..shape[0] * shape[1]).map(value).collect();
        Tensor::from_data(TensorData::new(values, shape), &Default::default())
    }

    /// Asserts that two functions have the same value and gradients.
    pub fn assert_same<const N: usize>(
        shapes: [[usize; 2]; N],
        fused: impl Fn([Tensor<Cpu, 2>; N]) -> Tensor<Cpu, 2>,
        plain: impl Fn([Tensor<Cpu, 2>; N]) -> Tensor<Cpu, 2>,
    ) {
        let outcome = |function: &dyn Fn([Tensor<Cpu, 2>; N]) -> Tensor<Cpu, 2>| {
            let inputs = std::array::from_fn(|at| numbers(shapes[at], at).require_grad());
            let output = function(inputs.clone());
            let gradients = (output.clone() * numbers(output.dims(), N)).sum().backward();
            let gradients = inputs.map(|input| input.grad(&gradients).unwrap());
            [output.inner()].into_iter().chain(gradients).collect::<Vec<_>>()
        };
        for (found, expected) in outcome(&fused).into_iter().zip(outcome(&plain)) {
            let tolerance = Tolerance::absolute(2e-5 * expected.clone().max_abs().into_scalar());
            found.into_data().assert_approx_eq::<f32>(&expected.into_data(), tolerance);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::testing::{Cpu, numbers};
    use super::*;

    #[test]
    fn a_backward_pass_elsewhere_does_not_free_a_running_kernels_inputs() {
        let weight = numbers([2, 2], 0).require_grad();
        // From its second pass on, a weight no longer keeps its graph alive.
        for _ in 0..2 {
            let output = run::<Cpu, 1>([weight.clone() * 2.0], |[input]| {
                numbers([1, 1], 0).require_grad().sum().backward();
                (input, Box::new(|upstream, _| [Some(upstream)]))
            });
            assert!(weight.grad(&output.sum().backward()).is_some());
        }
    }
}
