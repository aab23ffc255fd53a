//! Every check runs on each backend that is built. One binary, because each takes long to link.

mod alignment;
mod metrics;
mod pitfalls;
mod ranking;
mod support;

use align_losses::{Path, path};
use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::strategy::BalancedCheckpointing;
use burn_flex::Flex;

macro_rules! suite {
    ($name:ident, $backend:ty, $path:ident) => {
        suite!($name, $backend, $path:
            ranking::fused_equals_composed,
            ranking::gradients_equal_finite_differences,
            ranking::permuting_items_permutes_the_gradient,
            ranking::shifting_scores_changes_nothing,
            ranking::padding_changes_nothing_even_if_it_is_not_finite,
            ranking::reductions_follow_their_definitions,
            ranking::rank_vectors_fused_equal_composed,
            alignment::fused_equals_composed_with_extra_axes,
            alignment::both_gradients_equal_finite_differences,
            alignment::order_and_padding_of_objects_change_nothing,
            metrics::ties_get_the_mean_over_their_orders,
            pitfalls::list_mle_ignores_any_padding,
            pitfalls::tied_labels_give_no_pairwise_loss,
            pitfalls::large_scores_and_labels_stay_finite,
            pitfalls::smoothed_metrics_tend_to_the_exact_ones
        );
    };
    ($name:ident, $backend:ty, $path:ident: $($module:ident::$check:ident),*) => {
        mod $name {
            use super::*;

            #[test]
            fn takes_the_fused_path() {
                assert_eq!(path::<$backend>(), Path::$path);
                assert_eq!(path::<Autodiff<$backend>>(), Path::$path);
                assert_eq!(path::<Autodiff<$backend, BalancedCheckpointing>>(), Path::$path);
            }

            $(#[test]
            fn $check() {
                $module::$check::<Autodiff<$backend>>();
            })*
        }
    };
}

suite!(cpu, Flex, FusedCpu);
#[cfg(feature = "wgpu")]
type Wgpu = burn_cubecl::CubeBackend<cubecl::wgpu::WgpuRuntime, f32, i32, u32>;
#[cfg(feature = "wgpu")]
suite!(wgpu, Wgpu, FusedGpu);
#[cfg(feature = "wgpu")]
suite!(wgpu_fusion, burn_fusion::Fusion<Wgpu>, FusedGpu);
#[cfg(feature = "cuda")]
type Cuda = burn_cubecl::CubeBackend<cubecl::cuda::CudaRuntime, f32, i32, u8>;
#[cfg(feature = "cuda")]
suite!(cuda, Cuda, FusedGpu);
#[cfg(feature = "cuda")]
suite!(cuda_fusion, burn_fusion::Fusion<Cuda>, FusedGpu);

#[test]
fn another_backend_is_composed() {
    assert_eq!(path::<Autodiff<Autodiff<Flex>>>(), Path::Composed);
}

#[test]
fn kernels_work_under_checkpointing() {
    ranking::fused_equals_composed::<Autodiff<Flex, BalancedCheckpointing>>();
}
