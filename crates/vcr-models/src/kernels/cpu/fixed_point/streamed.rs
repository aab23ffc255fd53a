//! The same product with a weight that is rounded as it is read, and never kept in integers. A task
//! takes some columns of all rows, so each weight is rounded once.

use std::sync::{Mutex, PoisonError};

use fused_ops::{Matrix, in_parallel};

use super::{
    BLOCK, BLOCKS_AT_ONCE, Columns, GROUP, LEAST_PEAK, PANEL, TILE_ROWS, Tile, kernels, nearest,
    scale_of, tiles_of,
};
use crate::kernels::Constant;

/// The columns of a task.
const WIDTH: usize = GROUP * PANEL;

type Group = [Vec<Columns>; GROUP];

/// `rows · weight`, or `rows · weightᵀ` if it `is_transposed`.
pub fn streamed_product(rows: &Matrix, weight: &Constant, is_transposed: bool) -> Matrix {
    let (inputs, outputs) = (rows.columns(), weight.dims()[usize::from(!is_transposed)]);
    let (blocks, kernel) = (inputs.div_ceil(BLOCK), kernels()[0]);
    let tiles = in_parallel(
        rows.values().chunks(TILE_ROWS * inputs).collect(),
        #[inline(always)]
        |rows| tiles_of(rows, inputs, 0, blocks),
    );
    let product = Mutex::new(vec![0.0; rows.rows() * outputs]);
    in_parallel(
        (0..outputs).step_by(WIDTH).collect(),
        #[inline(always)]
        |first| {
            let (width, mut sums) =
                (WIDTH.min(outputs - first), vec![Tile::default(); tiles.len()]);
            let mut group: Group = std::array::from_fn(|_| vec![Columns::ZEROS; BLOCKS_AT_ONCE]);
            for start in (0..blocks).step_by(BLOCKS_AT_ONCE) {
                let count = BLOCKS_AT_ONCE.min(blocks - start);
                if is_transposed {
                    pack_rows(weight, [first, start * BLOCK], width, &mut group);
                } else {
                    pack_columns(weight, [start * BLOCK, first], width, &mut group);
                }
                let group = group.each_ref().map(|panel| &panel[..count]);
                for (tile, sums) in tiles.iter().zip(&mut sums) {
                    // SAFETY: `kernels` lists only what this processor can run.
                    unsafe { kernel(&tile[start..][..count], group, sums) };
                }
            }
            let mut product = product.lock().unwrap_or_else(PoisonError::into_inner);
            for (row, sums) in product.chunks_mut(outputs).zip(sums.as_flattened()) {
                row[first..][..width].copy_from_slice(&sums.as_flattened()[..width]);
            }
        },
    );
    Matrix::new(product.into_inner().unwrap_or_else(PoisonError::into_inner), outputs)
}

/// Makes a column of each of `count` rows of `weight`, from this corner on.
#[inline(always)]
fn pack_rows(weight: &Constant, [top, left]: [usize; 2], count: usize, group: &mut Group) {
    let (stride, mut values) = (weight.dims()[1], [0.0; BLOCKS_AT_ONCE * BLOCK]);
    let values = &mut values[..(BLOCKS_AT_ONCE * BLOCK).min(stride - left)];
    for column in 0..count {
        weight.widen_into((top + column) * stride + left, values);
        for (block, values) in group[column / PANEL].iter_mut().zip(values.chunks(BLOCK)) {
            block.set(column % PANEL, values);
        }
    }
}

/// Takes `count` columns of `weight`, from this corner on.
#[inline(always)]
fn pack_columns(weight: &Constant, [top, left]: [usize; 2], count: usize, group: &mut Group) {
    let [height, stride] = weight.dims();
    for (block, top) in (top..height).step_by(BLOCK).take(BLOCKS_AT_ONCE).enumerate() {
        let mut values = [[0.0; WIDTH]; BLOCK];
        for (row, values) in (top..height).zip(&mut values) {
            weight.widen_into(row * stride + left, &mut values[..count]);
        }
        let (mut peaks, mut squares) = ([LEAST_PEAK; WIDTH], [0.0; WIDTH]);
        for row in &values {
            for at in 0..WIDTH {
                peaks[at] = peaks[at].max(row[at].abs().to_bits());
                squares[at] += row[at] * row[at];
            }
        }
        for (first, panel) in (0..WIDTH).step_by(PANEL).zip(group.iter_mut()) {
            let Columns { values: pairs, scales } = &mut panel[block];
            *scales = std::array::from_fn(|at| scale_of(peaks[first + at], squares[first + at]));
            let inverses = scales.map(f32::recip);
            for (pairs, [upper, lower]) in pairs.iter_mut().zip(values.as_chunks().0) {
                let (upper, lower) = (&upper[first..][..PANEL], &lower[first..][..PANEL]);
                for at in 0..PANEL {
                    pairs[at] =
                        [nearest(upper[at] * inverses[at]), nearest(lower[at] * inverses[at])];
                }
            }
        }
    }
}
