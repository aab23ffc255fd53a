//! A frozen transformer's residual block as one operation, which is what lets it checkpoint its gradient.

use std::cell::RefCell;
use std::vec::IntoIter;

use burn::prelude::*;
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use fused_ops::{Backward, Layout, Matrix, Operation, Outputs, Target};

use super::{Adapted, Layer};

thread_local! {
    static IS_CHECKPOINTING: RefCell<bool> = const { RefCell::new(false) };
}

/// If `is_on`, these forward passes keep only the input of each of a frozen model's blocks, and their
/// backward passes compute the rest again. The gradients are the same, in an eighth of the memory.
pub fn with_gradient_checkpointing<T>(is_on: bool, passes: impl FnOnce() -> T) -> T {
    fused_ops::with_switch(&IS_CHECKPOINTING, is_on, passes)
}

/// Operations that each read the result of the one before. The last is a linear layer.
pub trait Block: Send + 'static {
    fn forward<P: Pass>(&self, pass: &mut P, states: P::Rows) -> P::Rows;
}

/// Runs a [`Block`]'s operations, on Burn's tensors or within a kernel.
pub trait Pass {
    type Rows;

    /// `parameters` is how many of the block's parameters it takes, in their order.
    fn run(&mut self, operation: impl Layer<2>, rows: Self::Rows, parameters: usize) -> Self::Rows;

    fn apply(&mut self, operation: &(impl Layer<2> + Clone), rows: Self::Rows) -> Self::Rows {
        self.run(operation.clone(), rows, 0)
    }

    fn linear(&mut self, layer: &Adapted, rows: Self::Rows) -> Self::Rows {
        self.run(layer.clone(), rows, layer.parameters())
    }
}

/// A pass on Burn's tensors, each operation on its own, so that other code can come between them.
pub struct Eager<B: Backend> {
    parameters: IntoIter<Tensor<B, 2>>,
    is_plain: bool,
}

impl<B: Backend> Eager<B> {
    pub fn new(parameters: Vec<Tensor<B, 2>>) -> Self {
        Self { parameters: parameters.into_iter(), is_plain: false }
    }
}

impl<B: Backend> Pass for Eager<B> {
    type Rows = Tensor<B, 2>;

    fn run(&mut self, operation: impl Layer<2>, rows: Self::Rows, parameters: usize) -> Self::Rows {
        let inputs = [rows].into_iter().chain(self.parameters.by_ref().take(parameters)).collect();
        if self.is_plain { operation.plain(inputs) } else { operation.apply(inputs) }
    }
}

/// What the kernels of one target work on.
trait Buffer: Clone + Send + 'static {
    fn through(operation: impl Operation, inputs: Vec<Self>) -> Outputs<Self>;

    fn plus(self, other: &Self) -> Self;
}

impl Buffer for Matrix {
    fn through(operation: impl Operation, inputs: Vec<Self>) -> Outputs<Self> {
        operation.cpu(inputs)
    }

    fn plus(self, other: &Self) -> Self {
        super::cpu::llama::add(self, other)
    }
}

#[cfg(feature = "gpu")]
impl<R: CubeRuntime> Buffer for CubeTensor<R> {
    fn through(operation: impl Operation, inputs: Vec<Self>) -> Outputs<Self> {
        operation.gpu(inputs)
    }

    fn plus(self, other: &Self) -> Self {
        super::gpu::llama::add(self, other)
    }
}

/// A pass of kernels, which records their backward passes.
struct Tape<'a, T> {
    parameters: &'a [T],
    /// Each with the number of its parameters.
    backwards: Vec<(Backward<T>, usize)>,
    /// The block's result is known, so its last product is left out.
    is_replayed: bool,
}

impl<T: Buffer> Pass for Tape<'_, T> {
    type Rows = T;

    fn run(&mut self, operation: impl Layer<2>, rows: T, parameters: usize) -> T {
        let (own, later) = self.parameters.split_at(parameters);
        let inputs = [rows].into_iter().chain(own.iter().cloned()).collect();
        let Outputs { mut tensors, backward } = T::through(operation, inputs);
        self.backwards.push((backward.expect("a block's operations have gradients"), parameters));
        self.parameters = later;
        tensors.remove(0)
    }

    fn linear(&mut self, layer: &Adapted, rows: T) -> T {
        let is_last = !self.parameters.is_empty() && self.parameters.len() == layer.parameters();
        let is_replayed = self.is_replayed && is_last;
        self.run(Adapted { is_replayed, ..layer.clone() }, rows, layer.parameters())
    }
}

/// `x + block(x)`. The inputs are `x`, and then the block's parameters.
pub struct Residual<K> {
    block: K,
    is_checkpointed: bool,
}

impl<K: Block> Residual<K> {
    pub fn new(block: K) -> Self {
        Self { block, is_checkpointed: IS_CHECKPOINTING.with_borrow(|value| *value) }
    }

    /// `states + block(states)`
    pub fn around<B: Backend>(
        block: K,
        states: Tensor<B, 2>,
        parameters: Vec<Tensor<B, 2>>,
    ) -> Tensor<B, 2> {
        Self::new(block).apply([states].into_iter().chain(parameters).collect())
    }

    fn record<T: Buffer>(&self, inputs: &[T], is_replayed: bool) -> (T, Vec<(Backward<T>, usize)>) {
        let mut tape = Tape { parameters: &inputs[1..], backwards: Vec::new(), is_replayed };
        (self.block.forward(&mut tape, inputs[0].clone()), tape.backwards)
    }

    fn run<T: Buffer>(self, inputs: Vec<T>) -> Outputs<T> {
        let (update, backwards) = self.record(&inputs, false);
        let kept = (!self.is_checkpointed).then_some(backwards);
        Outputs::new(update.plus(&inputs[0]), move |upstream, needed| {
            let backwards = kept.unwrap_or_else(|| self.record(&inputs, true).1);
            let (mut gradient, mut found) = (Some(upstream.clone()), Vec::new());
            for (backward, parameters) in backwards.into_iter().rev() {
                let Some(of_output) = gradient.take() else { break };
                let earlier = inputs.len() - found.len() - parameters;
                let goes_on = needed[..earlier].contains(&true);
                let mut gradients = backward(of_output, &[goes_on, true, true]);
                gradient = gradients.remove(0);
                found.splice(..0, gradients);
            }
            let mut gradients = vec![gradient.map(|gradient| gradient.plus(&upstream))];
            gradients.resize(inputs.len() - found.len(), None);
            gradients.extend(found);
            gradients
        })
    }
}

impl<K: Block> Layer<2> for Residual<K> {
    fn plain<B: Backend>(self, mut inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let states = inputs.remove(0);
        let mut pass = Eager { is_plain: true, ..Eager::new(inputs) };
        self.block.forward(&mut pass, states.clone()) + states
    }
}

impl<K: Block> Operation for Residual<K> {
    fn runs_on(&self, target: Target) -> bool {
        super::runs_on(target)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs[..1].to_vec()
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        self.run(inputs)
    }

    #[cfg(feature = "gpu")]
    fn gpu<R: CubeRuntime>(self, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        self.run(inputs)
    }
}
