//! Rows by number. Burn's `select` and `gather` give one GPU thread a whole column of their
//! gradient to walk, so the models use these.

use burn::prelude::*;
use fused_ops::Target;

use crate::kernels::{self, Layer, SumRows};

pub fn select_rows<B: Backend>(
    table: Tensor<B, 2>,
    rows: impl IntoIterator<Item = usize>,
) -> Tensor<B, 2> {
    SumRows::select(rows).apply(vec![table])
}

/// Has so many `rows`, which start as zeros. Each of `pairs` adds a row of `table`, its second
/// number, to the row that is its first.
pub fn sum_rows<B: Backend>(
    table: Tensor<B, 2>,
    rows: usize,
    pairs: impl Iterator<Item = (usize, usize)> + Clone,
) -> Tensor<B, 2> {
    SumRows::new(rows, pairs).apply(vec![table])
}

/// The most along the second axis. Of equal values, one gets the gradient.
pub fn max_over_rows<B: Backend>(values: Tensor<B, 3>) -> Tensor<B, 3> {
    if kernels::target::<B>() != Some(Target::Gpu) {
        return values.max_dim(1);
    }
    let (shape, rows) = (values.dims(), values.dims()[1]);
    let places =
        Tensor::arange(0..rows as i64, &values.device()).reshape([1, rows, 1]).expand(shape);
    let others = values.clone().detach().argmax(1).expand(shape).not_equal(places);
    values.mask_fill(others, 0.0).sum_dim(1)
}
