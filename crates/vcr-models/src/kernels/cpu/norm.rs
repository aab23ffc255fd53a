//! Layer norm.

use fused_ops::math::sum_pairs;
use fused_ops::{Matrix, Outputs};

use super::rows::total;
use crate::kernels::{FrozenNorm, LayerNorm, unpack};

pub fn frozen_norm(norm: FrozenNorm, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
    inputs
        .extend([norm.gain, norm.shift].map(|row| Matrix::new(row.floats().into(), row.dims()[1])));
    let Outputs { mut tensors, backward } = layer_norm(LayerNorm { epsilon: norm.epsilon }, inputs);
    let backward = backward.expect("layer norm has a gradient");
    Outputs::new(tensors.remove(0), move |gradient, _| vec![backward(gradient, &[]).remove(0)])
}

pub fn layer_norm(norm: LayerNorm, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let ([input, gain, shift], epsilon) = (unpack(inputs), norm.epsilon as f32);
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

    Outputs::new(output, move |mut gradient: Matrix, _| {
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
        let [of_gain, of_shift] = [0, 1].map(|at| total(sums.iter().map(|s| &s[at][..])));
        vec![Some(gradient), Some(of_gain), Some(of_shift)]
    })
}
