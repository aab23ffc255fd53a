//! Products with frozen weights.

use std::ops::Range;

use fused_ops::math::{exp, sum_pairs};
use fused_ops::{Matrix, Outputs, in_parallel};

use super::dense::add_row;
use super::fixed_point::{FixedPoint, streamed_product};
use super::product::View;
use crate::kernels::{Adapted, Constant, LogLikelihood, unpack};

/// So many values of a weight that is held once are widened at a time.
const SLAB: usize = 1 << 21;

pub fn adapted(layer: Adapted, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let Adapted { weight, bias, parts, scale, may_round, exact_rows, is_replayed, .. } = layer;
    let mut output = inputs[0].clone();
    if !is_replayed {
        output = forward_product(&inputs[0], &weight, may_round);
        if may_round && !exact_rows.is_empty() && FixedPoint::is_available() {
            redo_in_f32(&exact_rows, &inputs[0], &weight, &mut output);
        }
        bias.iter().for_each(|bias| add_row(&mut output, bias.floats()));
    }
    if parts.is_empty() {
        return Outputs::new(output, move |gradient, _| {
            vec![Some(backward_product(&gradient, &weight))]
        });
    }
    let [rows, down, up] = unpack(inputs);
    let rank = up.rows();
    let low = scaled(View::of(&rows).times(View::of(&down).transposed()), scale);
    if !is_replayed {
        for (part, outputs) in parts.iter().enumerate() {
            let up = View::of(&up).columns(outputs.start, outputs.len());
            View::of(&low).columns(part * rank, rank).add_product_at(
                up,
                &mut output,
                outputs.start,
            );
        }
    }

    Outputs::new(output, move |gradient, needed| {
        let mut of_low = Matrix::zeros(low.rows(), low.columns());
        let mut of_up = Matrix::zeros(rank, up.columns());
        for (part, outputs) in parts.iter().enumerate() {
            let [gradient, up] =
                [&gradient, &up].map(|all| View::of(all).columns(outputs.start, outputs.len()));
            gradient.add_product_at(up.transposed(), &mut of_low, part * rank);
            let low = View::of(&low).columns(part * rank, rank);
            low.transposed().add_product_at(gradient, &mut of_up, outputs.start);
        }
        let of_low = scaled(of_low, scale);
        let of_rows = needed[0].then(|| {
            let mut of_rows = backward_product(&gradient, &weight);
            View::of(&of_low).add_product(View::of(&down), of_rows.values_mut());
            of_rows
        });
        vec![of_rows, Some(View::of(&of_low).transposed().times(View::of(&rows))), Some(of_up)]
    })
}

pub fn log_likelihood(head: LogLikelihood, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    /// Smaller probabilities would make subnormal products, which are slow.
    const FLOOR: f32 = -40.0;
    let LogLikelihood { weight, targets, is_training, .. } = head;
    let mut logits = forward_product(&inputs[0], &weight, is_training);
    let tokens = logits.columns();
    // Leaves each logit's gradient in its place.
    let found = logits.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            let mut found = Vec::new();
            for (row, &target) in chunk.chunks_mut(tokens).zip(&targets[offset / tokens..]) {
                let most = row.iter().copied().fold(f32::MIN, f32::max);
                let of_target = row[target as usize] - most;
                row.iter_mut().for_each(|x| *x = exp((*x - most).clamp(FLOOR, 0.0)));
                let total = sum_pairs(row, row, |x, _| x);
                let share = -total.recip();
                row.iter_mut().for_each(|x| *x *= share);
                row[target as usize] += 1.0;
                found.push(of_target - total.ln());
            }
            found
        },
    );
    let output = Matrix::new(found.concat(), 1);
    if !is_training {
        return Outputs::constant(vec![output]);
    }
    let mut slopes = backward_product(&logits, &weight);
    Outputs::new(output, move |gradient, _| {
        let width = slopes.columns();
        for (row, factor) in slopes.values_mut().chunks_mut(width).zip(gradient.values()) {
            row.iter_mut().for_each(|slope| *slope *= factor);
        }
        vec![Some(slopes)]
    })
}

/// `rows · weightᵀ`
fn forward_product(rows: &Matrix, weight: &Constant, may_round: bool) -> Matrix {
    let [outputs, inputs] = weight.dims();
    if !may_round || !FixedPoint::is_available() {
        if !weight.0.is_held_once {
            return View::of(rows).times(View::new(weight.floats(), inputs).transposed());
        }
        let mut product = Matrix::zeros(rows.rows(), outputs);
        for slab in runs(outputs, SLAB.div_ceil(inputs)) {
            let (first, values) = (slab.start, weight.float_rows(slab));
            let slab = View::new(&values, inputs).transposed();
            View::of(rows).add_product_at(slab, &mut product, first);
        }
        return product;
    }
    if weight.0.is_held_once {
        return streamed_product(rows, weight, true);
    }
    let layer = weight.0.fixed_point[0]
        .get_or_init(|| FixedPoint::new(&weight.to_floats(), vec![0.0; outputs]));
    Matrix::new(layer.apply(rows.values(), inputs, |_| ()), outputs)
}

/// `gradient · weight`. It may always round: the backward pass is linear, so its errors stay small.
fn backward_product(gradient: &Matrix, weight: &Constant) -> Matrix {
    let [outputs, inputs] = weight.dims();
    if !FixedPoint::is_available() {
        let mut product = Matrix::zeros(gradient.rows(), inputs);
        for slab in runs(outputs, SLAB.div_ceil(inputs)) {
            let own = View::of(gradient).columns(slab.start, slab.len());
            own.add_product(View::new(&weight.float_rows(slab), inputs), product.values_mut());
        }
        return product;
    }
    if weight.0.is_held_once {
        return streamed_product(gradient, weight, false);
    }
    let layer = weight.0.fixed_point[1].get_or_init(|| {
        FixedPoint::new(&transposed(&weight.to_floats(), inputs), vec![0.0; inputs])
    });
    Matrix::new(layer.apply(gradient.values(), outputs, |_| ()), inputs)
}

/// For so few rows, a BLAS would spend its time on packing the weight.
fn redo_in_f32(chosen: &[usize], rows: &Matrix, weight: &Constant, product: &mut Matrix) {
    const OUTPUTS_PER_TASK: usize = 64;
    let [outputs, inputs] = weight.dims();
    let sums = in_parallel(
        runs(outputs, OUTPUTS_PER_TASK).collect(),
        #[inline(always)]
        |own| {
            let mut sums = Vec::with_capacity(OUTPUTS_PER_TASK * chosen.len());
            for weights in weight.float_rows(own).chunks(inputs) {
                for &row in chosen {
                    sums.push(sum_pairs(weights, rows.row(row), |w, x| w * x));
                }
            }
            sums
        },
    );
    let product = product.values_mut();
    for (at, sum) in sums.into_iter().flatten().enumerate() {
        product[chosen[at % chosen.len()] * outputs + at / chosen.len()] = sum;
    }
}

fn runs(count: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(length).map(move |first| first..count.min(first + length))
}

fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    /// So many rows stay in the cache while their columns are read.
    const BAND: usize = 16;
    let (rows, mut output) = (values.len() / columns, vec![0.0; values.len()]);
    for (first, band) in (0..).step_by(BAND).zip(values.chunks(BAND * columns)) {
        for (column, output) in output.chunks_mut(rows).enumerate() {
            for (output, row) in output[first..].iter_mut().zip(band.chunks(columns)) {
                *output = row[column];
            }
        }
    }
    output
}

fn scaled(mut matrix: Matrix, scale: f32) -> Matrix {
    matrix.values_mut().iter_mut().for_each(|value| *value *= scale);
    matrix
}
