//! A kernel as one step of Burn's autodiff graph.

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::backend::AutodiffBackend;
use burn::tensor::ops::FloatTensor;

use super::{Kernels, Op, Path};

impl<B: Kernels> Kernels for Autodiff<B> {
    const PATH: Path = B::PATH;

    fn run(op: Op, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>> {
        let plain: Vec<_> = inputs.iter().map(|input| input.primitive.clone()).collect();
        let mut outputs = B::run(op, plain.clone());
        let first = outputs.remove(0);
        let first = match op {
            Op::Ranking(_) => record::<B, _, 1>(ScaleRows, &inputs, outputs.split_off(1), first),
            Op::Alignment(_) => record::<B, _, 2>(ScaleRows, &inputs, outputs.split_off(1), first),
            Op::Ranks { alpha } => record::<B, _, 1>(ThroughRanks, &inputs, (alpha, plain), first),
            Op::RanksBackward { .. } => Self::from_inner(first),
        };
        [first].into_iter().chain(outputs.into_iter().map(Self::from_inner)).collect()
    }
}

/// Makes `output` depend on the first `N` inputs. Nothing here is recomputed, so the step suits
/// any checkpointing strategy.
fn record<B: Kernels, Step: Backward<B, N>, const N: usize>(
    step: Step,
    inputs: &[FloatTensor<Autodiff<B>>],
    state: Step::State,
    output: FloatTensor<B>,
) -> FloatTensor<Autodiff<B>> {
    let nodes = std::array::from_fn(|index| inputs[index].node.clone());
    match step.prepare::<NoCheckpointing>(nodes).compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish(state, output),
        OpsKind::UnTracked(step) => step.finish(output),
    }
}

/// For one value per list, whose gradients the kernel has already returned.
#[derive(Debug)]
struct ScaleRows;

impl<B: Kernels, const N: usize> Backward<B, N> for ScaleRows {
    type State = Vec<FloatTensor<B>>;

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let upstream = gradients.consume::<B>(&ops.node);
        for (parent, gradient) in ops.parents.into_iter().zip(ops.state) {
            if let Some(parent) = parent {
                gradients.register::<B>(parent.id, B::float_mul(gradient, upstream.clone()));
            }
        }
    }
}

#[derive(Debug)]
struct ThroughRanks;

impl<B: Kernels> Backward<B, 1> for ThroughRanks {
    /// α, and the scores and the mask.
    type State = (f64, Vec<FloatTensor<B>>);

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (alpha, mut inputs) = ops.state;
        inputs.insert(1, gradients.consume::<B>(&ops.node));
        if let [Some(scores)] = ops.parents {
            gradients
                .register::<B>(scores.id, B::run(Op::RanksBackward { alpha }, inputs).remove(0));
        }
    }
}
