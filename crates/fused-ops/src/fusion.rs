//! A kernel as one operation in Burn's fusion stream, so that calling it does not drain the stream.

use std::sync::{Arc, Mutex};

use burn::tensor::ops::FloatTensor;
use burn_fusion::stream::{Operation, OperationStreams};
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

use crate::dispatch::{AnyOperation, Kernels};
use crate::{Backward, Layout, Outputs};

type Work<B> = Box<dyn FnOnce(Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> + Send>;

impl<B: Kernels + FusionBackend> Kernels for Fusion<B> {
    fn run(
        operation: Box<dyn AnyOperation>,
        inputs: Vec<FloatTensor<Self>>,
    ) -> Outputs<FloatTensor<Self>> {
        let layouts: Vec<_> =
            inputs.iter().map(|input| (input.shape.clone(), input.dtype)).collect();
        let (outputs, has_gradient) = (operation.outputs(&layouts), operation.has_gradient());
        // The forward pass leaves its backward pass here, whenever the stream gets to it.
        let saved: Arc<Mutex<Option<Backward<FloatTensor<B>>>>> = Arc::default();
        let slot = saved.clone();
        let forward = move |inputs| {
            let Outputs { tensors, backward } = B::run(operation, inputs);
            *slot.lock().expect("nothing panics under this lock") = backward;
            tensors
        };
        let tensors = enqueue::<B>(inputs, outputs, Box::new(forward));
        if !has_gradient {
            return Outputs::constant(tensors);
        }

        // As an input, the output makes the backward pass wait for it on any stream.
        let output = tensors[0].clone();
        let backward = move |upstream, needed: &[bool]| {
            let needed = needed.to_vec();
            let wanted = layouts.into_iter().zip(&needed).filter(|(_, needed)| **needed);
            let wanted: Vec<Layout> = wanted.map(|(layout, _)| layout).collect();
            let work = {
                let (needed, wanted) = (needed.clone(), wanted.clone());
                move |mut inputs: Vec<FloatTensor<B>>| {
                    let backward = saved.lock().ok().and_then(|mut saved| saved.take());
                    let (device, upstream) = (B::float_device(&inputs[0]), inputs.remove(0));
                    let mut found = backward.expect("its forward pass has run")(upstream, &needed);
                    found.resize(needed.len(), None);
                    let found = found.into_iter().zip(needed).filter(|(_, needed)| *needed);
                    let or_zeros = |((gradient, _), (shape, dtype)): ((Option<_>, _), Layout)| {
                        gradient.unwrap_or_else(|| B::float_zeros(shape, &device, dtype.into()))
                    };
                    found.zip(wanted).map(or_zeros).collect()
                }
            };
            let mut found =
                enqueue::<B>(vec![upstream, output], wanted, Box::new(work)).into_iter();
            needed.into_iter().map(|needed| if needed { found.next() } else { None }).collect()
        };
        Outputs { tensors, backward: Some(Box::new(backward)) }
    }
}

fn enqueue<B: FusionBackend>(
    inputs: Vec<FloatTensor<Fusion<B>>>,
    outputs: Vec<Layout>,
    work: Work<B>,
) -> Vec<FloatTensor<Fusion<B>>> {
    let client = inputs[0].client.clone();
    let mut streams = OperationStreams::default();
    inputs.iter().for_each(|input| streams.tensor(input));
    let inputs: Vec<_> = inputs.into_iter().map(|input| input.into_ir()).collect();
    let outputs: Vec<_> = (outputs.into_iter())
        .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
        .collect();
    let tensors = CustomOpIr::new("fused_ops", &inputs, &outputs);
    let queued = Queued::<B> { tensors: tensors.clone(), work: Mutex::new(Some(work)) };
    client.register(streams, OperationIr::Custom(tensors), queued)
}

struct Queued<B: FusionBackend> {
    tensors: CustomOpIr,
    work: Mutex<Option<Work<B>>>,
}

impl<B: FusionBackend> std::fmt::Debug for Queued<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.tensors.fmt(f)
    }
}

impl<B: FusionBackend> Operation<B::FusionRuntime> for Queued<B> {
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) {
        let work = self.work.lock().ok().and_then(|mut work| work.take());
        let inputs = self.tensors.inputs.iter().map(|input| handles.get_float_tensor::<B>(input));
        let outputs = work.expect("a custom operation runs once")(inputs.collect());
        for (tensor, output) in self.tensors.outputs.iter().zip(outputs) {
            handles.register_float_tensor::<B>(&tensor.id, output);
        }
    }
}
