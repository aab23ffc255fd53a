//! A kernel as one step of Burn's autodiff graph.

use std::sync::{Arc, Mutex};

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{self, Ops, OpsKind};
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use burn::tensor::ops::FloatTensor;

use crate::dispatch::{AnyOperation, Kernels};
use crate::{Backward, Outputs};

impl<B: Kernels> Kernels for Autodiff<B> {
    fn run(
        operation: Box<dyn AnyOperation>,
        inputs: Vec<FloatTensor<Self>>,
    ) -> Outputs<FloatTensor<Self>> {
        // Any thread's backward pass frees the graphs that no tensor holds.
        let _held: Vec<_> = inputs.iter().map(|input| input.rc.clone()).collect();
        let (nodes, inputs): (Vec<_>, Vec<_>) =
            inputs.into_iter().map(|input| (input.node, input.primitive)).unzip();
        let Outputs { mut tensors, backward } = B::run(operation, inputs);

        // Nothing is recomputed, so the step suits any checkpointing strategy.
        macro_rules! record {
            ($backward:expr, $output:expr; $($count:literal)*) => {
                match nodes.len() {
                    $($count => {
                        let nodes = std::array::from_fn(|index| nodes[index].clone());
                        let step = ops::Backward::<B, $count>::prepare::<NoCheckpointing>(Step, nodes);
                        match step.compute_bound().stateful() {
                            OpsKind::Tracked(step) => step.finish(Saved::new($backward), $output),
                            OpsKind::UnTracked(step) => step.finish($output),
                        }
                    })*
                    count => panic!("an operation with a gradient cannot have {count} inputs"),
                }
            };
        }
        let first = backward.map(|backward| record!(backward, tensors.remove(0); 1 2 3 4 5 6 7));
        let others = tensors.into_iter().map(Self::from_inner);
        Outputs::constant(first.into_iter().chain(others).collect())
    }
}

#[derive(Debug)]
struct Step;

/// Burn wants a step's state to be `Clone`, though it runs each step once.
#[derive(Clone)]
struct Saved<T>(Arc<Mutex<Option<Backward<T>>>>);

impl<T> Saved<T> {
    fn new(backward: Backward<T>) -> Self {
        Self(Arc::new(Mutex::new(Some(backward))))
    }
}

impl<T> std::fmt::Debug for Saved<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a kernel's backward pass")
    }
}

impl<B: Backend, const N: usize> ops::Backward<B, N> for Step {
    type State = Saved<FloatTensor<B>>;

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let backward = ops.state.0.lock().ok().and_then(|mut saved| saved.take());
        let upstream = gradients.consume::<B>(&ops.node);
        let needed = ops.parents.each_ref().map(Option::is_some);
        let found = backward.expect("each step runs once")(upstream, &needed);
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                gradients.register::<B>(parent.id, gradient);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::backend::autodiff::checkpoint::strategy::BalancedCheckpointing;
    use burn::prelude::*;
    use burn_flex::Flex;

    use super::*;
    use crate::{Kernel, Layout, Matrix, Operation};

    /// The identity, which runs a backward pass of another graph meanwhile.
    struct Busy;

    impl Operation for Busy {
        fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
            inputs.to_vec()
        }

        fn cpu(self, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
            Tensor::<Autodiff<Flex>, 1>::ones([1], &Default::default())
                .require_grad()
                .sum()
                .backward();
            Outputs::new(inputs.remove(0), |upstream, _| vec![Some(upstream)])
        }
    }

    fn keeps_the_gradient<B: AutodiffBackend>() {
        let weight = Tensor::<B, 2>::ones([2, 2], &Default::default()).require_grad();
        // From its second pass on, a weight no longer keeps its graph alive.
        for _ in 0..2 {
            let kernel = Kernel::find(&Busy).unwrap();
            let output = kernel.run(Busy, vec![weight.clone() * 2.0]).remove(0);
            let gradient = weight.grad(&output.sum().backward()).unwrap();
            assert_eq!(gradient.into_data().to_vec::<f32>().unwrap(), [2.0; 4]);
        }
    }

    #[test]
    fn a_backward_pass_elsewhere_does_not_free_a_running_kernels_inputs() {
        keeps_the_gradient::<Autodiff<Flex>>();
        keeps_the_gradient::<Autodiff<Flex, BalancedCheckpointing>>();
    }
}
