//! The kernels that can compute a product.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::ir::features::Tma;
use cubecl::ir::{ElemType, FloatKind, StorageType};
use cubek::matmul::components::batch::{
    PartitionedBatchMatmulFamily, RowMajorGlobalPartitionMatmul,
};
use cubek::matmul::components::global::multi_stage::ordered::OrderedDoubleBufferingMatmulFamily;
use cubek::matmul::components::global::multi_stage::specialized::SpecializedMatmulFamily;
use cubek::matmul::components::global::read::async_full_tma::AsyncFullTmaLoading;
use cubek::matmul::components::global::read::async_partial_tma::AsyncPartialTmaLoading;
use cubek::matmul::components::global::read::sync_full_cyclic::SyncFullCyclicLoading;
use cubek::matmul::components::global::read::sync_full_strided::SyncFullStridedLoading;
use cubek::matmul::components::global::read::sync_partial_cyclic::SyncPartialCyclicLoading;
use cubek::matmul::components::global::single_stage::simple::SimpleMatmulFamily;
use cubek::matmul::components::stage::{
    ColMajorTilingOrder, PlaneMatmulFamily, RowMajorTilingOrder, StridedStageFamily,
};
use cubek::matmul::components::tile::TileMatmulKind;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::launch_naive;
use cubek::matmul::launch::launch_tiling::{launch_ref, launch_ref_tma};
use cubek::matmul::routines::BlueprintStrategy::Inferred;
use cubek::matmul::routines::double_unit::DoubleUnitAlgorithm;
use cubek::matmul::routines::ordered_double_buffering::{
    OrderedDoubleBufferingAlgorithm, OrderedSelectionArgs,
};
use cubek::matmul::routines::simple::{SimpleAlgorithm, SimpleArgs, SimpleTmaAlgorithm};
use cubek::matmul::routines::simple_unit::SimpleUnitAlgorithm;
use cubek::matmul::routines::specialized::{SpecializedAlgorithm, SpecializedStrategy};
use cubek::std::InputBinding;

use super::Operands;
use super::mended::{Mended, SyncedWriterFamily};

// The parts that CubeK gives each of these routines, but for the writer.
type Batched<G> = PartitionedBatchMatmulFamily<(), G, RowMajorGlobalPartitionMatmul>;
type Planes = PlaneMatmulFamily<StridedStageFamily, StridedStageFamily, Option<StridedStageFamily>>;
type ByRow = SyncFullCyclicLoading<RowMajorTilingOrder>;
type ByColumn = SyncFullCyclicLoading<ColMajorTilingOrder>;
type OneBuffer<L, R> = SimpleMatmulFamily<Planes, (), L, R, ByRow, SyncedWriterFamily>;
type TwoBuffers = OrderedDoubleBufferingMatmulFamily<
    Planes,
    (),
    SyncPartialCyclicLoading<RowMajorTilingOrder>,
    ByRow,
    SyncedWriterFamily,
>;
type LoadingPlanes = SpecializedMatmulFamily<
    Planes,
    (),
    AsyncPartialTmaLoading,
    SyncFullStridedLoading,
    SyncedWriterFamily,
>;

type Simple = Mended<SimpleAlgorithm, Batched<OneBuffer<ByColumn, ByRow>>>;
type OrderedDouble = Mended<OrderedDoubleBufferingAlgorithm, Batched<TwoBuffers>>;
type SimpleTma =
    Mended<SimpleTmaAlgorithm, Batched<OneBuffer<AsyncFullTmaLoading, AsyncFullTmaLoading>>>;
type SpecializedTma = Mended<SpecializedAlgorithm, Batched<LoadingPlanes>>;

/// They have CubeK's names. `Tma` needs Hopper's bulk copies, and `Unit` uses no tensor cores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Candidate {
    Simple,
    SimpleUnit,
    Naive,
    SimpleMultiRows,
    OrderedDouble,
    SimpleTma,
    SpecializedTma,
    DoubleUnit,
}

impl Candidate {
    /// The first of these that fits takes a small product.
    pub const UNTUNED: [Self; 3] = [Self::Simple, Self::SimpleUnit, Self::Naive];
    pub const WITHOUT_TENSOR_CORES: [Self; 2] = [Self::SimpleUnit, Self::Naive];
    pub const TUNED: [Self; 5] = [
        Self::SimpleMultiRows,
        Self::OrderedDouble,
        Self::SimpleTma,
        Self::SpecializedTma,
        Self::DoubleUnit,
    ];

    /// Where there are tensor cores, a kernel without them is not worth compiling.
    pub fn can_win<R: CubeRuntime>(self, operands: &Operands<R>) -> bool {
        self != Self::DoubleUnit || tensor_cores(operands).is_none()
    }

    /// The error says why it does not fit this device or shape. Nothing has been launched then.
    pub fn launch<R: CubeRuntime>(self, operands: &Operands<R>) -> Result<(), String> {
        // CubeK checks this only after the launch, when a refusal is a failure of the device.
        let has_bulk_copies = operands.output.client.features().tma.contains(Tma::Base);
        if matches!(self, Self::SimpleTma | Self::SpecializedTma) && !has_bulk_copies {
            return Err("this device has no bulk copies".into());
        }
        let Operands { left, right, output } = operands.clone();
        let (client, factors) = (&operands.output.client, left.dtype.into());
        let globals = MatmulGlobalElems { lhs: factors, rhs: factors, out: output.dtype.into() };
        let (types, out) = (&mut MatmulElems::from_globals(&globals), output.binding());
        let [lhs, rhs] = [left, right].map(|factor| InputBinding::new(factor.binding(), factors));
        macro_rules! launch {
            ($function:ident, $routine:ty, $options:expr) => {
                $function::<R, $routine>(client, lhs, rhs, out, &Inferred($options), types)
            };
        }
        let tile_matmul = tensor_cores(operands).unwrap_or(TileMatmulKind::Cmma);
        let multi_rows = SimpleArgs { multi_rows: true, tile_matmul };
        let (partition_k, row_count, rows_per_plane) = (Some(2), Some(8), Some(2));
        let ordered = OrderedSelectionArgs { partition_k, row_count, rows_per_plane, tile_matmul };
        let specialized = SpecializedStrategy { tile_matmul };
        let launched = match self {
            Self::Simple => launch!(launch_ref, Simple, SimpleArgs::default()),
            Self::SimpleUnit => {
                launch!(launch_ref, Mended<SimpleUnitAlgorithm>, Default::default())
            }
            Self::Naive => launch_naive::launch_ref(client, lhs, rhs, out, types),
            Self::SimpleMultiRows => launch!(launch_ref, Simple, multi_rows),
            Self::OrderedDouble => launch!(launch_ref, OrderedDouble, ordered),
            Self::SimpleTma => launch!(launch_ref_tma, SimpleTma, multi_rows),
            Self::SpecializedTma => launch!(launch_ref_tma, SpecializedTma, specialized),
            Self::DoubleUnit => {
                launch!(launch_ref, Mended<DoubleUnitAlgorithm>, Default::default())
            }
        };
        launched.map_err(|error| format!("{error:?}"))
    }
}

/// The best way to the tensor cores for these factors. Before Ampere that is `Cmma`, for f16.
fn tensor_cores<R: CubeRuntime>(Operands { left, .. }: &Operands<R>) -> Option<TileMatmulKind> {
    let factors: StorageType = match left.dtype {
        DType::F32 => ElemType::Float(FloatKind::TF32).into(),
        dtype => dtype.into(),
    };
    let features = &left.client.features().matmul;
    // Turing's `Mma` has tiles half as deep, for which CubeK loads the wrong rows.
    let is_deep = |terms: u32| terms as usize * factors.size() == 32;
    if features.mma.iter().any(|shape| shape.a_type == factors && is_deep(shape.k)) {
        Some(TileMatmulKind::Mma)
    } else if features.cmma.iter().any(|shape| shape.a_type == factors) {
        Some(TileMatmulKind::Cmma)
    } else {
        None
    }
}
