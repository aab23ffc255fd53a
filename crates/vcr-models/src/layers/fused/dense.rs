//! Layers that treat each row alone.

use super::Reverse;
use super::math::{Mask, normal, sum_pairs};
use super::matrix::Matrix;

/// `input · weight + bias`, where `bias` is one row.
pub fn affine([input, weight, bias]: [Matrix; 3]) -> (Matrix, Reverse<3>) {
    let mut output = Matrix::new(bias.values().repeat(input.rows()), bias.columns());
    input.view().add_product(weight.view(), output.values_mut());
    let reverse = move |gradient: Matrix, needed: [bool; 3]| {
        [
            needed[0].then(|| gradient.view().times(weight.view().transposed())),
            needed[1].then(|| input.view().transposed().times(gradient.view())),
            needed[2].then(|| sum_of_rows(gradient.values().chunks(gradient.columns()))),
        ]
    };
    (output, Box::new(reverse))
}

/// `x Φ(x)`
pub fn gelu([input]: [Matrix; 1]) -> (Matrix, Reverse<1>) {
    let mut output = Matrix::zeros(input.rows(), input.columns());
    output.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            for (output, &x) in chunk.iter_mut().zip(&input.values()[offset..]) {
                *output = x * normal(x).0;
            }
        },
    );
    let reverse = move |mut gradient: Matrix, _| {
        gradient.map_chunks(
            #[inline(always)]
            |offset, chunk| {
                for (gradient, &x) in chunk.iter_mut().zip(&input.values()[offset..]) {
                    let (below, density) = normal(x);
                    *gradient *= x.mul_add(density, below);
                }
            },
        );
        [Some(gradient)]
    };
    (output, Box::new(reverse))
}

pub fn dropout([input]: [Matrix; 1], mask: Mask) -> (Matrix, Reverse<1>) {
    let masked = move |mut values: Matrix| {
        values.map_chunks(
            #[inline(always)]
            |offset, chunk| mask.apply(offset, chunk),
        );
        values
    };
    (masked(input), Box::new(move |gradient, _| [Some(masked(gradient))]))
}

/// `gain` and `shift` are one row each.
pub fn layer_norm([input, gain, shift]: [Matrix; 3], epsilon: f32) -> (Matrix, Reverse<3>) {
    let width = input.columns();
    let mut output = Matrix::zeros(input.rows(), width);
    let statistics = output.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            let (gain, shift) = (&gain.values()[..width], &shift.values()[..width]);
            let mut statistics = Vec::with_capacity(chunk.len() / width);
            for (output, x) in chunk.chunks_mut(width).zip(input.values()[offset..].chunks(width)) {
                let mean = sum_pairs(x, x, |x, _| x) / width as f32;
                let variance = sum_pairs(x, x, |x, _| (x - mean) * (x - mean)) / width as f32;
                let scale = (variance + epsilon).sqrt().recip();
                for (((output, x), gain), shift) in output.iter_mut().zip(x).zip(gain).zip(shift) {
                    *output = ((x - mean) * scale).mul_add(*gain, *shift);
                }
                statistics.push((mean, scale));
            }
            statistics
        },
    );
    let statistics = statistics.concat();

    let reverse = move |mut gradient: Matrix, _| {
        let sums = gradient.map_chunks(
            #[inline(always)]
            |offset, chunk| {
                let (mut of_gain, mut of_shift) = (vec![0.0; width], vec![0.0; width]);
                let (gain, mut unit) = (&gain.values()[..width], vec![0.0; width]);
                for (row, gradient) in (offset / width..).zip(chunk.chunks_mut(width)) {
                    let (x, gradient) = (&input.row(row)[..width], &mut gradient[..width]);
                    let (mean, scale) = statistics[row];
                    for at in 0..width {
                        unit[at] = (x[at] - mean) * scale;
                        of_gain[at] += gradient[at] * unit[at];
                        of_shift[at] += gradient[at];
                        gradient[at] *= gain[at];
                    }
                    let level = sum_pairs(gradient, &unit, |g, _| g) / width as f32;
                    let slope = sum_pairs(gradient, &unit, |g, unit| g * unit) / width as f32;
                    for (gradient, unit) in gradient.iter_mut().zip(&unit) {
                        *gradient = (*gradient - level - unit * slope) * scale;
                    }
                }
                [of_gain, of_shift]
            },
        );
        let [of_gain, of_shift] = [0, 1].map(|at| sum_of_rows(sums.iter().map(|s| &s[at][..])));
        [gradient, of_gain, of_shift].map(Some)
    };
    (output, Box::new(reverse))
}

fn sum_of_rows<'a>(mut rows: impl Iterator<Item = &'a [f32]>) -> Matrix {
    let mut sums = rows.next().expect("a tensor has a row").to_vec();
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    let width = sums.len();
    Matrix::new(sums, width)
}
