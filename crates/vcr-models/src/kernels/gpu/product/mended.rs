//! CubeK 0.2's routines, with two faults mended from outside. Burn 0.21 needs that version, and a
//! `[patch]` would not reach those who install a published crate.

use std::marker::PhantomData;

use cubecl::prelude::*;
use cubecl::std::tensor::View;
use cubecl::std::tensor::layout::Coords2d;
use cubek::matmul::components::batch::BatchMatmulFamily;
use cubek::matmul::components::global::{
    GlobalWriter, GlobalWriterConfig, GlobalWriterFamily, PartitionedStage, PartitionedStageFamily,
    PlaneWriter, WriteEvent, WriteEventListener,
};
use cubek::matmul::definition::{
    MatmulProblem, MatmulSetupError, MatmulVectorSizes, MatrixTypes, TilingBlueprint,
};
use cubek::matmul::routines::{BlueprintStrategy, DeviceSettings, ExpandInfo, LaunchInfo, Routine};

/// The kernel `M`, in the tiles that the routine `A` chooses.
pub struct Mended<A, M = <A as Routine<()>>::BatchMatmul>(PhantomData<(A, M)>);

impl<A, M> Routine<()> for Mended<A, M>
where
    A: Routine<(), Blueprint = TilingBlueprint>,
    M: BatchMatmulFamily<(), Blueprint = TilingBlueprint>,
{
    type Strategy = A::Strategy;
    type Blueprint = TilingBlueprint;
    type Config = M::Config;
    type BatchMatmul = M;

    fn expand_blueprint<R: Runtime>(
        problem: &MatmulProblem,
        device: &DeviceSettings<R>,
        strategy: &BlueprintStrategy<(), Self>,
    ) -> Result<ExpandInfo<TilingBlueprint>, MatmulSetupError> {
        let strategy = match strategy {
            BlueprintStrategy::Forced(blueprint) => BlueprintStrategy::Forced(blueprint.clone()),
            BlueprintStrategy::Inferred(options) => BlueprintStrategy::Inferred(options.clone()),
        };
        let ExpandInfo { mut blueprint, dtypes } = A::expand_blueprint(problem, device, &strategy)?;
        let (tiles, buffers) = (blueprint.tiling_scheme, M::num_stages());
        let terms = tiles.elements_per_stage_along_k();

        // A kernel with two buffers takes its stages in pairs. CubeK drops the bounds check for any
        // whole number of stages, so after an odd one it adds whatever follows in memory.
        let terms_per_round = terms * buffers.lhs.max(buffers.rhs);
        blueprint.check_k_bounds |= !problem.k.is_multiple_of(terms_per_round as usize);

        // The launch would report this only later, as a failure of the device.
        let left = tiles.elements_per_stage_along_m() * terms * buffers.lhs;
        let right = tiles.elements_per_stage_along_n() * terms * buffers.rhs;
        let bytes =
            left as usize * dtypes.lhs_stage.size() + right as usize * dtypes.rhs_stage.size();
        if bytes > device.client.properties().hardware.max_shared_memory_size {
            return Err(MatmulSetupError::InvalidConfig(Box::new("too little shared memory")));
        }
        Ok(ExpandInfo { blueprint, dtypes })
    }

    fn prepare<R: Runtime>(
        problem: &MatmulProblem,
        device: &DeviceSettings<R>,
        expanded: ExpandInfo<TilingBlueprint>,
    ) -> Result<LaunchInfo<TilingBlueprint>, MatmulSetupError> {
        A::prepare(problem, device, expanded)
    }

    fn device_settings<R: Runtime>(
        client: &ComputeClient<R>,
        vector_sizes: MatmulVectorSizes,
    ) -> DeviceSettings<R> {
        A::device_settings(client, vector_sizes)
    }
}

/// A plane's lanes hand each tile of the output to one another through shared memory. CubeK's writer
/// neither waits until all have stored the tile, nor until all have read it.
#[derive(CubeType)]
pub struct SyncedWriter<T: MatrixTypes> {
    writer: PlaneWriter<T>,
}

pub struct SyncedWriterFamily;

impl GlobalWriterFamily for SyncedWriterFamily {
    type Stage = PartitionedStageFamily;
    type Writer<T: MatrixTypes> = SyncedWriter<T>;
}

#[cube]
impl<T: MatrixTypes> WriteEventListener for SyncedWriter<T> {
    fn on_event(this: &mut Self, event: WriteEvent) {
        sync_plane();
        PlaneWriter::<T>::on_event(&mut this.writer, event);
        sync_plane();
    }
}

#[cube]
impl<T: MatrixTypes> GlobalWriter<T> for SyncedWriter<T> {
    type Stage = PartitionedStage<T::Stage, T::StageSize>;

    fn init(
        output: View<Vector<T::Global, T::GlobalSize>, Coords2d, ReadWrite>,
        #[comptime] config: GlobalWriterConfig,
    ) -> Self {
        SyncedWriter::<T> { writer: PlaneWriter::<T>::new(output, config) }
    }

    fn stage(this: &Self) -> Self::Stage {
        PlaneWriter::<T>::stage(&this.writer)
    }
}
