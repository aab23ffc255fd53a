//! What CubeCL kernels need in order to launch.

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeRuntime;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// Units per cube of a kernel that has one unit per item.
const UNITS: u32 = 256;

#[cfg(any(feature = "wgpu", feature = "cuda"))]
pub(crate) fn run<O: crate::Operation, R: CubeRuntime>(
    operation: O,
    inputs: Vec<CubeTensor<R>>,
) -> crate::Outputs<CubeTensor<R>> {
    if O::TAKES_STRIDES {
        return operation.gpu(inputs);
    }
    let outputs = operation.gpu(inputs.into_iter().map(into_contiguous).collect());
    outputs.convert(std::convert::identity, into_contiguous)
}

/// A contiguous tensor on the device of `like`, with no values yet.
pub fn empty<R: CubeRuntime>(
    like: &CubeTensor<R>,
    shape: impl Into<Shape>,
    dtype: DType,
) -> CubeTensor<R> {
    empty_device_contiguous_dtype(like.client.clone(), like.device.clone(), shape.into(), dtype)
}

/// A contiguous tensor as a kernel's `Array`. Unlike a `Tensor`, it costs CUDA no upload of shapes.
pub fn array<R: CubeRuntime>(tensor: &CubeTensor<R>) -> ArrayArg<R> {
    tensor.clone().into_array_arg()
}

/// A grid with at least `units` units. A kernel must guard against the excess.
pub fn grid<R: CubeRuntime>(like: &CubeTensor<R>, units: usize) -> (CubeCount, CubeDim) {
    let cube = CubeDim::new_1d(UNITS);
    (cubecl::calculate_cube_count_elemwise(&like.client, units, cube), cube)
}
