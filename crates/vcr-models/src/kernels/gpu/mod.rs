//! The CubeCL kernels, for CUDA and WGPU alike.
//!
//! Tensors are stored as `F`, which is f32 or a 16-bit type, and are read in vectors of `N` values
//! by neighbouring units. Arithmetic is in f32. Nothing uses atomics, so no sum's order varies.

// The `cube` macro writes undocumented items, and cannot expand every form that Clippy prefers.
#![allow(missing_docs, clippy::too_many_arguments, clippy::collapsible_if)]
#![allow(clippy::manual_div_ceil, clippy::needless_range_loop)]

pub mod adapted;
pub mod attention;
mod columns;
pub mod constant;
pub mod convolution;
pub mod dense;
pub mod llama;
pub mod lstm;
mod mask;
pub mod norm;
pub mod product;
pub mod rows;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::features::Plane;
use cubecl::prelude::*;

fn dims<R: CubeRuntime>(matrix: &CubeTensor<R>) -> [usize; 2] {
    matrix.meta.shape().dims()
}

/// The values per vector in rows of `width`.
fn vector_size(width: usize) -> usize {
    if width.is_multiple_of(4) { 4 } else { 1 }
}

/// The same for a matrix's rows. CUDA reads best in 16 bytes, and WGSL has no vector of 8.
fn vector_size_of<R: CubeRuntime>(matrix: &CubeTensor<R>) -> usize {
    let width = dims(matrix)[1];
    let has_eight =
        matrix.dtype.size() == 2 && matrix.client.properties().hardware.max_vector_size >= 8;
    if has_eight && width.is_multiple_of(8) { 8 } else { vector_size(width) }
}

/// Copies a table of indices to the device of `like`.
fn upload<R: CubeRuntime>(like: &CubeTensor<R>, values: &[u32]) -> CubeTensor<R> {
    let (client, device) = (like.client.clone(), like.device.clone());
    let handle = client.create_from_slice(u32::as_bytes(values));
    CubeTensor::new_contiguous(client, device, [values.len()].into(), handle, DType::U32)
}

/// The most neighbouring units that are sure to share a plane, and so can use [`sum_lanes`].
fn most_lanes<R: CubeRuntime>(like: &CubeTensor<R>) -> usize {
    let (features, hardware) = (like.client.features(), &like.client.properties().hardware);
    // CubeCL lists no plane operations for a software device, though one that states a size has them.
    if features.plane.contains(Plane::Ops) || hardware.plane_size_min == hardware.plane_size_max {
        hardware.plane_size_min.min(32) as usize
    } else {
        1
    }
}

/// The sum of the values of an aligned group of `lanes` units, a power of two. The whole plane must call it.
#[cube]
fn sum_lanes<N: Size>(values: Vector<f32, N>, #[comptime] lanes: usize) -> f32 {
    let mut sum = values[0];
    #[unroll]
    for index in 1..N::value() {
        sum += values[index];
    }
    #[unroll]
    for step in 0..comptime![lanes.ilog2()] {
        sum += plane_shuffle_xor(sum, 1u32 << step);
    }
    sum
}

#[cube]
fn widen<F: Float, N: Size>(values: Vector<F, N>) -> Vector<f32, N> {
    Vector::cast_from(values)
}

#[cube]
fn splat<N: Size>(value: f32) -> Vector<f32, N> {
    Vector::new(value)
}
