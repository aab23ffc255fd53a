//! Matrix products, which are CubeK's.
//!
//! Burn would time some twenty kernels for every shape, and compile thousands in all. Here a small
//! product takes a fixed kernel, and a large one the fastest of a short list.

use burn::tensor::DType;
use burn_cubecl::kernel::cast;
use burn_cubecl::ops::{permute, reshape};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, CubeTuneId};
use cubecl::ir::features::Plane;
use cubecl::tune::{LocalTuner, Tunable, TunableSet, local_tuner};
use cubek::matmul::components::tile::TileMatmulKind::Mma;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::{MatmulAutotuneKey, Strategy, launch_ref};
use cubek::matmul::routines::BlueprintStrategy::Inferred;
use cubek::matmul::routines::ordered_double_buffering::OrderedSelectionArgs;
use cubek::matmul::routines::simple::SimpleArgs;
use cubek::std::InputBinding;
use fused_ops::Outputs;
use fused_ops::gpu::empty;

use super::columns::column_sums;
use super::dims;
use crate::kernels::{Product, unpack};

/// With fewer multiplications, the choice of kernel is worth only microseconds.
const TUNED_FROM: usize = 1 << 29;
/// An output of this many values has a tile for each multiprocessor of a large card, twice over.
const FILLS_A_CARD: usize = 256 * 128 * 128;
/// The fewest rows in a part of a split product.
const SHORTEST_PART: usize = 1024;

/// The left factor, the right one and the output.
type Operands<R> = (CubeTensor<R>, CubeTensor<R>, CubeTensor<R>);

pub fn batched<R: CubeRuntime>(op: Product, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let [left, right] = unpack(inputs);
    let dtypes = [left.dtype, right.dtype];
    let [left, right] = [left, right].map(|factor| cast(factor, op.factors));
    Outputs::new(product(&left, &right, DType::F32), move |gradient, needed| {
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

/// The factors have one type, and two or three axes. The result is contiguous.
pub fn product<R: CubeRuntime>(
    left: &CubeTensor<R>,
    right: &CubeTensor<R>,
    dtype: DType,
) -> CubeTensor<R> {
    assert_eq!(left.dtype, right.dtype, "a product's factors must have one type");
    let (mut shape, last) = (left.meta.shape().clone(), left.meta.rank() - 1);
    let inner = std::mem::replace(&mut shape[last], right.meta.shape()[last]);
    let output = empty(left, shape, dtype);
    let operands = (left.clone(), right.clone(), output.clone());
    // A software device, which lists no plane operations, would need minutes for the trials.
    let is_hardware = left.client.features().plane.contains(Plane::Ops);
    if cfg!(feature = "autotune") && is_hardware && output.meta.num_elements() * inner >= TUNED_FROM
    {
        tuned(operands);
    } else {
        untuned(operands)
            .unwrap_or_else(|error| panic!("no kernel fits a matrix product: {error}"));
    }
    output
}

fn untuned<R: CubeRuntime>(operands: Operands<R>) -> Result<(), String> {
    launch(&Strategy::SimpleCyclicCmma(Default::default()), operands.clone())
        .or_else(|_| launch(&Strategy::SimpleUnit(Default::default()), operands.clone()))
        .or_else(|_| launch(&Strategy::Naive, operands))
}

fn tuned<R: CubeRuntime>(operands: Operands<R>) {
    static TUNER: LocalTuner<MatmulAutotuneKey, CubeTuneId> = local_tuner!();
    let candidates = TUNER.init(|| {
        // Every trial writes the whole output, so they can all share it.
        let same = |_: &MatmulAutotuneKey, operands: &Operands<R>| {
            // The tuner would discard the errors of earlier launches.
            operands.0.client.flush().unwrap_or_else(|error| panic!("{error}"));
            operands.clone()
        };
        let mut set = TunableSet::new(key::<R>, same).with(Tunable::new("untuned", untuned::<R>));
        for strategy in candidates() {
            set = set.with(Tunable::new(&strategy.to_string(), move |operands| {
                launch(&strategy, operands)
            }));
        }
        set
    });
    let (client, device) = (operands.0.client.clone(), operands.0.device.clone());
    TUNER.execute(&CubeTuneId::new(&client, &device), &client, candidates, operands);
}

/// One of each of CubeK's families: tensor cores with one buffer and with two, Hopper's bulk
/// copies with and without specialised planes, and no tensor cores, as under WGSL.
fn candidates() -> [Strategy; 5] {
    let many_rows = SimpleArgs { multi_rows: true, tile_matmul: Mma };
    let ordered = OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(8),
        rows_per_plane: Some(2),
        tile_matmul: Mma,
    };
    [
        Strategy::SimpleCyclicMma(Inferred(many_rows.clone())),
        Strategy::OrderedDoubleMma(Inferred(ordered)),
        Strategy::SimpleTmaMma(Inferred(many_rows)),
        Strategy::SpecializedTmaMma(Inferred(().into())),
        Strategy::DoubleUnit(Default::default()),
    ]
}

fn key<R: CubeRuntime>((left, right, output): &Operands<R>) -> MatmulAutotuneKey {
    MatmulAutotuneKey::generate(
        &left.client,
        left.meta.shape(),
        right.meta.shape(),
        left.meta.strides(),
        right.meta.strides(),
        left.dtype.into(),
        right.dtype.into(),
        output.dtype.into(),
        None,
        None,
    )
}

fn launch<R: CubeRuntime>(
    strategy: &Strategy,
    (left, right, output): Operands<R>,
) -> Result<(), String> {
    let (client, factors) = (output.client.clone(), left.dtype.into());
    let types = MatmulGlobalElems { lhs: factors, rhs: factors, out: output.dtype.into() };
    let [left, right] = [left, right].map(|factor| InputBinding::new(factor.binding(), factors));
    launch_ref(
        strategy,
        &client,
        left,
        right,
        output.binding(),
        &mut MatmulElems::from_globals(&types),
    )
    .map_err(|error| format!("{error:?}"))
}

/// The product by each candidate that the device can run, and then by the one that tuning picks.
#[cfg(all(test, feature = "wgpu"))]
pub fn by_each_candidate_and_tuned<R: CubeRuntime>(
    left: &CubeTensor<R>,
    right: &CubeTensor<R>,
) -> Vec<CubeTensor<R>> {
    let run = |multiply: &dyn Fn(Operands<R>) -> Result<(), String>| {
        let output = empty(left, [dims(left)[0], dims(right)[1]], DType::F32);
        multiply((left.clone(), right.clone(), output.clone())).ok().map(|()| output)
    };
    let each = candidates().map(|strategy| run(&|operands| launch(&strategy, operands)));
    let picked = run(&|operands| {
        tuned(operands);
        Ok(())
    });
    [run(&untuned)].into_iter().chain(each).chain([picked]).flatten().collect()
}
