//! Attention's two products on NVIDIA's tensor cores, in TF32, which holds bf16 and f16 exactly.
//!
//! A plane multiplies 16 × 8 by 8 × 8. Its lane `4g + t` holds rows `g` and `g + 8` of the left
//! factor at columns `t` and `t + 4`, column `g` of the right one at those rows, and rows `g` and
//! `g + 8` of the sums at columns `2t` and `2t + 1`. A sum's terms may come in any order, so rows and
//! columns are dealt out in the way that lets each lane read whole vectors.

use cubecl::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl::tf32;

use super::rows::{Sizes, first_scored, own_column};

/// The `cube` macro knows a type by its capital letter.
type Tf32 = tf32;

pub const LANES: usize = 4;
/// A head is a whole number of 32 values, and a wider one would not fit the registers.
const WIDTHS: [usize; 3] = [32, 64, 128];

pub fn can_attend<R: Runtime>(client: &ComputeClient<R>, head_width: usize) -> bool {
    let [factor, sum] = [FloatKind::TF32, FloatKind::F32].map(|kind| ElemType::Float(kind).into());
    let shape = MmaConfig { a_type: factor, b_type: factor, cd_type: sum, m: 16, n: 8, k: 8 };
    WIDTHS.contains(&head_width) && client.features().matmul.mma.contains(&shape)
}

/// The cores would cut off what TF32 cannot hold.
#[cube]
pub fn rounded<N: Size>(values: Vector<f32, N>) -> Vector<f32, N> {
    let mut rounded = values;
    #[unroll]
    for index in 0..N::value() {
        rounded[index] = f32::cast_from(Tf32::cast_from(values[index]));
    }
    rounded
}

/// The left factor's values, by column and then by row.
#[cube]
fn left(first: f32, second: f32, third: f32, fourth: f32) -> Array<Vector<tf32, Const<1>>> {
    let mut left = Array::<Vector<tf32, Const<1>>>::new(4usize);
    left[0] = Vector::reinterpret(first);
    left[1] = Vector::reinterpret(second);
    left[2] = Vector::reinterpret(third);
    left[3] = Vector::reinterpret(fourth);
    left
}

/// `sums` lie by row and then by column.
#[cube]
fn multiply_add(
    left: &Array<Vector<tf32, Const<1>>>,
    upper: f32,
    lower: f32,
    sums: &mut Array<f32>,
) {
    let mut right = Array::<Vector<tf32, Const<1>>>::new(2usize);
    right[0] = Vector::reinterpret(upper);
    right[1] = Vector::reinterpret(lower);
    let mut before = Array::<Vector<f32, Const<2>>>::new(2usize);
    #[unroll]
    for row in 0..2usize {
        let mut pair = Vector::<f32, Const<2>>::new(sums[2 * row]);
        pair[1] = sums[2 * row + 1];
        before[row] = pair;
    }
    let product = cmma::MmaDefinition::<tf32, tf32, f32>::new(16usize, 8usize, 8usize);
    let after = product.execute(left, &right, &before);
    #[unroll]
    for index in 0..4usize {
        let pair = after[index / 2];
        sums[index] = pair[index % 2];
    }
}

/// The `g` of this lane.
#[cube]
fn group() -> usize {
    UNIT_POS as usize / LANES % 8
}

#[cube]
pub fn dots<N: Size>(
    own: &Array<Vector<f32, N>>,
    tile: &SharedMemory<Vector<f32, N>>,
    row: usize,
    scores: &mut Array<f32>,
    #[comptime] sizes: Sizes,
) {
    #[unroll]
    for index in 0..4usize {
        scores[index] = 0.0;
    }
    #[unroll]
    for index in 0..sizes.own {
        let (upper, lower) = (own[index], own[sizes.own + index]);
        let other =
            tile[(row + group()) * comptime![sizes.tile_stride()] + own_column(index, sizes)];
        multiply_add(&left(upper[0], lower[0], upper[1], lower[1]), other[0], other[1], scores);
        multiply_add(&left(upper[2], lower[2], upper[3], lower[3]), other[2], other[3], scores);
    }
}

#[cube]
pub fn add_weighted<N: Size>(
    own: &mut Array<Vector<f32, N>>,
    weights: &Array<f32>,
    tile: &SharedMemory<Vector<f32, N>>,
    row: usize,
    #[comptime] sizes: Sizes,
) {
    let mut factors = Vector::<f32, Const<4>>::new(0.0f32);
    #[unroll]
    for index in 0..4usize {
        factors[index] = weights[index];
    }
    let factors = rounded::<Const<4>>(factors);
    let left = left(factors[0], factors[2], factors[1], factors[3]);
    let stride = comptime![sizes.tile_stride()];
    // Each round takes 8 vectors, of which a lane's sums are 2.
    #[unroll]
    for round in 0..comptime![sizes.own / 2] {
        let first = (row + first_scored(sizes)) * stride + 8 * round + group();
        let (upper, lower) = (tile[first], tile[first + stride]);
        #[unroll]
        for value in 0..4usize {
            let mut sums = Array::<f32>::new(4usize);
            #[unroll]
            for index in 0..4usize {
                let vector = own[index / 2 * sizes.own + 2 * round + index % 2];
                sums[index] = vector[value];
            }
            multiply_add(&left, upper[value], lower[value], &mut sums);
            #[unroll]
            for index in 0..4usize {
                let at = index / 2 * sizes.own + 2 * round + index % 2;
                let mut vector = own[at];
                vector[value] = sums[index];
                own[at] = vector;
            }
        }
    }
}
