//! Sums of chosen rows, and the rows of packed sequences.

use std::ops::Range;

use fused_ops::{Matrix, Outputs};

use crate::kernels::SumRows;

pub fn sum_rows(sums: SumRows, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let rows = inputs[0].rows();
    Outputs::new(apply(&sums, &inputs[0]), move |gradient, _| {
        vec![Some(apply(&sums.transposed(rows), &gradient))]
    })
}

fn apply(sums: &SumRows, input: &Matrix) -> Matrix {
    let width = input.columns();
    let mut output = Matrix::zeros(sums.rows(), width);
    output.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            let values = input.values();
            for (row, output) in (offset / width..).zip(chunk.chunks_mut(width)) {
                for &source in sums.sources_of(row) {
                    let source = &values[source as usize * width..][..width];
                    output.iter_mut().zip(source).for_each(|(sum, value)| *sum += value);
                }
            }
        },
    );
    output
}

/// The sum of all `rows`, as one row.
pub fn total<'a>(mut rows: impl Iterator<Item = &'a [f32]>) -> Matrix {
    let mut sums = rows.next().expect("a tensor has a row").to_vec();
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    let width = sums.len();
    Matrix::new(sums, width)
}

/// Each sequence's rows of `matrix`, with their values.
pub fn by_sequence<'a>(
    matrix: &'a mut Matrix,
    lengths: &[usize],
) -> Vec<(Range<usize>, &'a mut [f32])> {
    let columns = matrix.columns();
    let (mut rest, mut end) = (matrix.values_mut(), 0);
    let sequences = lengths.iter().map(|&length| {
        let own = rest.split_off_mut(..length * columns).expect("the lengths fit the tokens");
        end += length;
        (end - length..end, own)
    });
    sequences.collect()
}
