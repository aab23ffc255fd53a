//! RMS norm, rotary positions and SwiGLU.

use fused_ops::math::{sigmoid, sum_pairs};
use fused_ops::{Matrix, Outputs};
use itertools::izip;

use crate::kernels::{RmsNorm, Rotary, SwiGlu, unpack};

/// A matrix that is as high as `input`. `work` gets each row's number, that of `input`, and its own.
fn map_rows(
    input: &Matrix,
    columns: usize,
    work: impl Fn(usize, &[f32], &mut [f32]) + Sync,
) -> Matrix {
    let mut output = Matrix::zeros(input.rows(), columns);
    output.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            for (row, output) in (offset / columns..).zip(chunk.chunks_mut(columns)) {
                work(row, input.row(row), output);
            }
        },
    );
    output
}

pub fn add(mut sums: Matrix, other: &Matrix) -> Matrix {
    sums.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            chunk.iter_mut().zip(&other.values()[offset..]).for_each(|(sum, x)| *sum += x);
        },
    );
    sums
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (sum_pairs(row, row, |x, _| x * x) / row.len() as f32 + epsilon).sqrt().recip()
}

pub fn rms_norm(RmsNorm { gain, epsilon }: RmsNorm, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let [input] = unpack(inputs);
    let (width, gains) = (gain.dims()[1], gain.floats());
    let output = map_rows(
        &input,
        input.columns(),
        #[inline(always)]
        |_, x, output| {
            output[gains.len()..].copy_from_slice(&x[gains.len()..]);
            for (output, x, gains) in
                izip!(output.chunks_mut(width), x.chunks(width), gains.chunks(width))
            {
                let scale = inverse_rms(x, epsilon);
                for ((output, x), gain) in output.iter_mut().zip(x).zip(gains) {
                    *output = x * scale * gain;
                }
            }
        },
    );
    Outputs::new(output, move |gradient, _| {
        let gains = gain.floats();
        vec![Some(map_rows(
            &input,
            input.columns(),
            #[inline(always)]
            |row, x, found| {
                found.copy_from_slice(gradient.row(row));
                for (found, x, gains) in
                    izip!(found.chunks_mut(width), x.chunks(width), gains.chunks(width))
                {
                    found.iter_mut().zip(gains).for_each(|(found, gain)| *found *= gain);
                    let scale = inverse_rms(x, epsilon);
                    let slope = sum_pairs(found, x, |g, x| g * x) * scale * scale / width as f32;
                    for (found, x) in found.iter_mut().zip(x) {
                        *found = (*found - x * slope) * scale;
                    }
                }
            },
        ))]
    })
}

pub fn rotary(rotary: Rotary, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    Outputs::new(rotate(&rotary, &inputs[0], false), move |gradient, _| {
        vec![Some(rotate(&rotary, &gradient, true))]
    })
}

/// Backwards, each head turns the other way and is added to its source.
fn rotate(rotary: &Rotary, input: &Matrix, backwards: bool) -> Matrix {
    let (angles, width) = (rotary.angles.floats(), rotary.angles.dims()[1]);
    let (heads, sign) =
        if backwards { (rotary.input_heads(), -1.0) } else { (3 * rotary.heads, 1.0) };
    let half = width / 2;
    map_rows(
        input,
        heads * width,
        #[inline(always)]
        |row, input, output| {
            let (cos, sin) = angles[row * width..][..width].split_at(half);
            for head in 0..3 * rotary.heads {
                let source = rotary.source(head);
                let (from, to) = if backwards { (head, source) } else { (source, head) };
                let (from, to) =
                    (&input[from * width..][..width], &mut output[to * width..][..width]);
                if head >= 2 * rotary.heads {
                    to.iter_mut().zip(from).for_each(|(sum, value)| *sum += value);
                    continue;
                }
                let ((x, y), (to_x, to_y)) = (from.split_at(half), to.split_at_mut(half));
                for at in 0..half {
                    to_x[at] += x[at] * cos[at] - sign * y[at] * sin[at];
                    to_y[at] += y[at] * cos[at] + sign * x[at] * sin[at];
                }
            }
        },
    )
}

pub fn swiglu(_: SwiGlu, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let [input] = unpack(inputs);
    let width = input.columns() / 2;
    let output = map_rows(
        &input,
        width,
        #[inline(always)]
        |_, row, output| {
            for ((output, &gate), up) in output.iter_mut().zip(row).zip(&row[width..]) {
                *output = gate * sigmoid(gate) * up;
            }
        },
    );
    Outputs::new(output, move |gradient, _| {
        vec![Some(map_rows(
            &input,
            2 * width,
            #[inline(always)]
            |number, row, found| {
                let (gates, ups) = (&row[..width], &row[width..][..width]);
                let (upstream, (of_gates, of_ups)) =
                    (&gradient.row(number)[..width], found.split_at_mut(width));
                for (at, of_up) in of_ups[..width].iter_mut().enumerate() {
                    let (gate, share) = (gates[at], sigmoid(gates[at]));
                    of_gates[at] = upstream[at] * ups[at] * share * (1.0 + gate * (1.0 - share));
                    *of_up = upstream[at] * gate * share;
                }
            },
        ))]
    })
}
