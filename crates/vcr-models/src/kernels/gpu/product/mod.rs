//! Matrix products, which are CubeK's.
//!
//! Burn would time some twenty kernels for every shape, and compile thousands in all. Here a small
//! product takes a fixed kernel, and a large one the fastest of a short list that is right.

mod candidates;
mod mended;
mod tuning;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::cast;
use burn_cubecl::ops::{permute, reshape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::features::Plane;
use fused_ops::Outputs;
use fused_ops::gpu::empty;

use super::columns::column_sums;
use super::dims;
use crate::kernels::{Product, unpack};
pub use candidates::Candidate;
pub use tuning::tuned;

/// With fewer multiplications, the choice of kernel is worth only microseconds.
const TUNED_FROM: usize = 1 << 29;
/// An output of this many values has a tile for each multiprocessor of a large card, twice over.
const FILLS_A_CARD: usize = 256 * 128 * 128;
/// The fewest rows in a part of a split product.
const SHORTEST_PART: usize = 1024;

#[derive(Clone)]
pub struct Operands<R: CubeRuntime> {
    pub left: CubeTensor<R>,
    pub right: CubeTensor<R>,
    pub output: CubeTensor<R>,
}

impl<R: CubeRuntime> Operands<R> {
    /// The factors have one type, and two or three axes. The output is contiguous, and empty.
    pub fn new(left: &CubeTensor<R>, right: &CubeTensor<R>, dtype: DType) -> Self {
        assert_eq!(left.dtype, right.dtype, "a product's factors must have one type");
        let (mut shape, last) = (left.meta.shape().clone(), left.meta.rank() - 1);
        shape[last] = right.meta.shape()[last];
        Self { left: left.clone(), right: right.clone(), output: empty(left, shape, dtype) }
    }

    fn terms(&self) -> usize {
        self.left.meta.shape()[self.left.meta.rank() - 1]
    }

    /// Whether it belongs to a head of one or two f32 scores. Their gradients nearly cancel over a
    /// question's choices, so TF32's rounding would swamp the sum. Nor would they fill a tile.
    fn is_of_scores(&self) -> bool {
        let mut sizes =
            self.output.meta.shape().iter().rev().take(2).copied().chain([self.terms()]);
        self.left.dtype == DType::F32 && sizes.any(|size| size <= 2)
    }
}

pub fn batched<R: CubeRuntime>(op: Product, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let [left, right] = unpack(inputs);
    let dtypes = [left.dtype, right.dtype];
    let [left, right] = [left, right].map(|factor| cast(factor, op.factors));
    let output =
        if op.may_round { product(&left, &right, DType::F32) } else { unrounded(&left, &right) };
    Outputs::new(output, move |gradient, needed| {
        let gradient = cast(gradient, op.factors);
        vec![
            needed[0].then(|| product(&gradient, &transposed(&right), dtypes[0])),
            needed[1].then(|| product(&transposed(&left), &gradient, dtypes[1])),
        ]
    })
}

/// A view with the last two axes swapped.
pub fn transposed<R: CubeRuntime>(tensor: &CubeTensor<R>) -> CubeTensor<R> {
    permute(tensor.clone(), if tensor.meta.rank() == 2 { &[1, 0] } else { &[0, 2, 1] })
}

/// `leftᵀ · right` in f32, as a weight's gradient is. It has few outputs with long sums, so the
/// rows are split into parts that are multiplied side by side.
pub fn weight_gradient<R: CubeRuntime>(
    left: &CubeTensor<R>,
    right: &CubeTensor<R>,
) -> CubeTensor<R> {
    let ([rows, inputs], outputs) = (dims(left), dims(right)[1]);
    let mut parts = 1;
    while parts * inputs * outputs < FILLS_A_CARD
        && rows.is_multiple_of(2 * parts)
        && rows / (2 * parts) >= SHORTEST_PART
    {
        parts *= 2;
    }
    let left = reshape(left.clone(), [parts, rows / parts, inputs].into());
    let right = reshape(right.clone(), [parts, rows / parts, outputs].into());
    let products = product(&transposed(&left), &right, DType::F32);
    let sums = column_sums(reshape(products, [parts, inputs * outputs].into()));
    reshape(sums, [inputs, outputs].into())
}

pub fn product<R: CubeRuntime>(
    left: &CubeTensor<R>,
    right: &CubeTensor<R>,
    dtype: DType,
) -> CubeTensor<R> {
    let operands = Operands::new(left, right, dtype);
    // A software device, which lists no plane operations, would need minutes for the trials.
    let is_hardware = left.client.features().plane.contains(Plane::Ops);
    let is_large = operands.output.meta.num_elements() * operands.terms() >= TUNED_FROM;
    if cfg!(feature = "autotune") && is_hardware && is_large && !operands.is_of_scores() {
        tuned(&operands);
    } else {
        untuned(&operands);
    }
    operands.output
}

fn unrounded<R: CubeRuntime>(left: &CubeTensor<R>, right: &CubeTensor<R>) -> CubeTensor<R> {
    let operands = Operands::new(left, right, DType::F32);
    first_that_fits(&Candidate::WITHOUT_TENSOR_CORES, &operands);
    operands.output
}

fn untuned<R: CubeRuntime>(operands: &Operands<R>) {
    if operands.is_of_scores() {
        first_that_fits(&Candidate::WITHOUT_TENSOR_CORES, operands);
    } else {
        first_that_fits(&Candidate::UNTUNED, operands);
    }
}

fn first_that_fits<R: CubeRuntime>(candidates: &[Candidate], operands: &Operands<R>) {
    let mut refusals = Vec::new();
    for candidate in candidates {
        match candidate.launch(operands) {
            Ok(()) => return,
            Err(refusal) => refusals.push(refusal),
        }
    }
    panic!("no kernel fits a matrix product: {}", refusals.join("; "));
}
