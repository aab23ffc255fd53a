//! A kernel as one operation in Burn's fusion stream, so that calling it does not drain the stream.

use std::marker::PhantomData;

use burn::tensor::DType;
use burn::tensor::ops::FloatTensor;
use burn_fusion::stream::{Operation, OperationStreams};
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

use super::{Kernels, Op, Path};

impl<B: Kernels + FusionBackend> Kernels for Fusion<B> {
    const PATH: Path = B::PATH;

    fn run(op: Op, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>> {
        let (client, lists) = (inputs[0].client.clone(), inputs[0].shape[0]);
        let mut streams = OperationStreams::default();
        inputs.iter().for_each(|input| streams.tensor(input));
        let widths: Vec<_> = inputs.iter().map(|input| input.shape[1]).collect();
        let outputs: Vec<_> = (op.output_widths(&widths).into_iter())
            .map(|width| {
                TensorIr::uninit(client.create_empty_handle(), [lists, width].into(), DType::F32)
            })
            .collect();
        let inputs: Vec<_> = inputs.into_iter().map(|input| input.into_ir()).collect();
        let tensors = CustomOpIr::new("align_losses", &inputs, &outputs);
        let queued = Queued::<B> { op, tensors: tensors.clone(), backend: PhantomData };
        client.register(streams, OperationIr::Custom(tensors), queued)
    }
}

#[derive(Debug)]
struct Queued<B> {
    op: Op,
    tensors: CustomOpIr,
    backend: PhantomData<B>,
}

impl<B: Kernels + FusionBackend> Operation<B::FusionRuntime> for Queued<B> {
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) {
        let inputs = self.tensors.inputs.iter().map(|input| handles.get_float_tensor::<B>(input));
        let outputs = B::run(self.op, inputs.collect());
        for (tensor, output) in self.tensors.outputs.iter().zip(outputs) {
            handles.register_float_tensor::<B>(&tensor.id, output);
        }
    }
}
