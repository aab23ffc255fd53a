//! A decoder's residual block as one operation, which is what lets it checkpoint its gradient.

use std::cell::RefCell;

use burn::prelude::*;
use fused_ops::{Backward, Layout, Matrix, Operation, Outputs, Target};

use super::{Adapted, Attention, Layer, RmsNorm, Rotary, SwiGlu};

thread_local! {
    static IS_CHECKPOINTING: RefCell<bool> = const { RefCell::new(false) };
}

/// If `is_on`, these forward passes keep only the input of each of a decoder's blocks, and their
/// backward passes compute the rest again. The gradients are the same, in an eighth of the memory.
pub fn with_gradient_checkpointing<T>(is_on: bool, passes: impl FnOnce() -> T) -> T {
    fused_ops::with_switch(&IS_CHECKPOINTING, is_on, passes)
}

#[derive(Clone)]
pub enum Step {
    Norm(RmsNorm),
    Linear(Adapted),
    Rotate(Rotary),
    Attend(Attention),
    Gate(SwiGlu),
}

macro_rules! dispatch {
    ($step:expr, $method:ident($inputs:expr)) => {
        match $step {
            Step::Norm(operation) => operation.$method($inputs),
            Step::Linear(operation) => operation.$method($inputs),
            Step::Rotate(operation) => operation.$method($inputs),
            Step::Attend(operation) => operation.$method($inputs),
            Step::Gate(operation) => operation.$method($inputs),
        }
    };
}

impl Step {
    /// Its inputs beside the states.
    fn parameters(&self) -> usize {
        if matches!(self, Self::Linear(_)) { 2 } else { 0 }
    }
}

/// `x + steps(x)`. The inputs are `x`, and then the parameters of each step.
pub struct Residual {
    steps: Vec<Step>,
    is_checkpointed: bool,
}

type Run<T> = fn(Step, Vec<T>) -> Outputs<T>;

impl Residual {
    pub fn new(steps: Vec<Step>) -> Self {
        Self { steps, is_checkpointed: IS_CHECKPOINTING.with_borrow(|value| *value) }
    }

    fn run<T: Clone + Send + 'static>(
        self,
        inputs: Vec<T>,
        run: Run<T>,
        add: fn(T, &T) -> T,
    ) -> Outputs<T> {
        let Self { mut steps, is_checkpointed } = self;
        let (update, backwards) = forward(&steps, &inputs, run);
        let kept = (!is_checkpointed).then_some(backwards);
        Outputs::new(add(update, &inputs[0]), move |upstream, needed| {
            if let Some(Step::Linear(last)) = steps.last_mut() {
                last.is_replayed = true;
            }
            let backwards = kept.unwrap_or_else(|| forward(&steps, &inputs, run).1);
            let (mut gradient, mut found) = (Some(upstream.clone()), Vec::new());
            for (backward, step) in backwards.into_iter().zip(&steps).rev() {
                let Some(of_output) = gradient.take() else { break };
                let earlier = inputs.len() - found.len() - step.parameters();
                let goes_on = needed[..earlier].contains(&true);
                let mut gradients = backward(of_output, &[goes_on, true, true]);
                gradient = gradients.remove(0);
                found.splice(..0, gradients);
            }
            let mut gradients = vec![gradient.map(|gradient| add(gradient, &upstream))];
            gradients.resize(inputs.len() - found.len(), None);
            gradients.extend(found);
            gradients
        })
    }
}

fn forward<T: Clone>(steps: &[Step], inputs: &[T], run: Run<T>) -> (T, Vec<Backward<T>>) {
    let (mut states, mut parameters) = (inputs[0].clone(), inputs[1..].iter().cloned());
    let mut backwards = Vec::new();
    for step in steps {
        let own = [states].into_iter().chain(parameters.by_ref().take(step.parameters()));
        let Outputs { mut tensors, backward } = run(step.clone(), own.collect());
        backwards.push(backward.expect("every step has a gradient"));
        states = tensors.remove(0);
    }
    (states, backwards)
}

impl Layer<2> for Residual {
    fn plain<B: Backend>(self, mut inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let input = inputs.remove(0);
        let mut states = input.clone();
        for step in self.steps {
            let own = [states].into_iter().chain(inputs.drain(..step.parameters())).collect();
            states = dispatch!(step, plain(own));
        }
        states + input
    }
}

impl Operation for Residual {
    fn runs_on(&self, target: Target) -> bool {
        super::runs_on(target)
    }

    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs[..1].to_vec()
    }

    fn cpu(self, inputs: Vec<Matrix>) -> Outputs<Matrix> {
        self.run(inputs, |step, inputs| dispatch!(step, cpu(inputs)), super::cpu::llama::add)
    }

    #[cfg(feature = "gpu")]
    fn gpu<R: burn_cubecl::CubeRuntime>(
        self,
        inputs: Vec<burn_cubecl::tensor::CubeTensor<R>>,
    ) -> Outputs<burn_cubecl::tensor::CubeTensor<R>> {
        self.run(inputs, |step, inputs| dispatch!(step, gpu(inputs)), super::gpu::llama::add)
    }
}
