//! Multi-head self-attention on packed sequences, without padding or stored weights.
//!
//! A head's scores are kept as `[keys, queries]`. The softmax then runs down the columns, and no
//! loop has to sum across SIMD lanes.

use std::sync::{Mutex, PoisonError};

use fused_ops::math::exp;
use fused_ops::{Matrix, Outputs, in_parallel};

use super::branches::Branches;
use super::narrow_heads;
use super::rows::by_sequence;
use crate::kernels::{Attention, Mask, unpack};

/// The least exponent of a weight. Smaller weights would make subnormal products, which are slow.
pub(super) const FLOOR: f32 = -40.0;
const LANES: usize = 8;
/// Rows of a product that are summed together, in registers.
const ROWS: usize = 4;
/// From this length on, each head of a sequence is a task of its own.
const LONG: usize = 64;

/// A sequence's rows of the output, in which each head has its columns.
type Output<'a> = Mutex<&'a mut [f32]>;

pub fn attention(attention: Attention, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let [input] = unpack(inputs);
    match Branches::of(&attention) {
        Some(branches) => branches.attend(attention, input, by_whole_sequences),
        None => by_whole_sequences(attention, input),
    }
}

fn by_whole_sequences(attention: Attention, input: Matrix) -> Outputs<Matrix> {
    let is_narrow = input.columns() == 3 * attention.heads * narrow_heads::WIDTH;
    if is_narrow && attention.ends.is_none() && attention.mask.is_none() {
        return narrow_heads::attention(attention.lengths, input);
    }
    let output = for_each_head(
        &attention,
        &input,
        input.columns() / 3,
        #[inline(always)]
        |head, scratch, output| head.forward(scratch, output),
    );
    Outputs::new(output, move |gradient, _| {
        vec![Some(for_each_head(
            &attention,
            &input,
            input.columns(),
            #[inline(always)]
            |head, scratch, output| head.backward(&gradient, scratch, output),
        ))]
    })
}

/// `work` gets its sequence's rows of an output that has so many `columns`.
fn for_each_head(
    &Attention { ref lengths, heads, ref ends, mask, .. }: &Attention,
    input: &Matrix,
    columns: usize,
    work: impl Fn(Head, &mut Scratch, &Output) + Sync,
) -> Matrix {
    let mut output = Matrix::zeros(input.rows(), columns);
    let sequences = by_sequence(&mut output, lengths).into_iter();
    let sequences: Vec<_> =
        sequences.map(|(rows, own)| (rows.start, rows.len(), Mutex::new(own))).collect();
    let tasks = sequences.iter().flat_map(|sequence| {
        let each = if sequence.1 < LONG { heads } else { 1 };
        (0..heads).step_by(each).map(move |first| (sequence, first..first + each))
    });
    in_parallel(
        tasks.collect(),
        #[inline(always)]
        |(&(start, length, ref output), numbers)| {
            let (mut scratch, width) = (Scratch::default(), input.columns() / 3 / heads);
            let ends = ends.as_ref().map(|ends| &ends[start..][..length]);
            for number in numbers {
                let mask = mask.map(|mask| mask.part(start * heads + number));
                let head = Head { input, start, length, column: number * width, width, ends, mask };
                work(head, &mut scratch, output);
            }
        },
    );
    output
}

#[derive(Default)]
struct Scratch {
    factor: Tile,
    weights: Tile,
    scores: Tile,
    result: Tile,
}

/// One head of one sequence.
#[derive(Clone, Copy)]
struct Head<'a> {
    input: &'a Matrix,
    /// Its first row, and its first column among the queries.
    start: usize,
    column: usize,
    length: usize,
    width: usize,
    ends: Option<&'a [u32]>,
    mask: Option<Mask>,
}

impl<'a> Head<'a> {
    /// This head's `[length, width]` part of a matrix, in the columns from `first` on.
    fn part(self, matrix: &'a Matrix, first: usize) -> Strided<'a> {
        let values = &matrix.values()[self.start * matrix.columns() + first + self.column..];
        Strided { values, shape: [self.length, self.width], strides: [matrix.columns(), 1] }
    }

    /// Where the queries, the keys and the values begin in a row.
    fn firsts(self) -> [usize; 3] {
        [0, 1, 2].map(|part| part * self.input.columns() / 3)
    }

    fn inputs(self) -> [Strided<'a>; 3] {
        self.firsts().map(|first| self.part(self.input, first))
    }

    fn scale(self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    #[inline(always)]
    fn weigh(self, Scratch { factor, weights, .. }: &mut Scratch) {
        let [queries, keys, _] = self.inputs();
        factor.load(queries.transposed(), self.scale());
        weights.multiply(keys, factor);
        if let Some(ends) = self.ends {
            let stride = weights.vectors() * LANES;
            let rows = weights.values.as_flattened_mut().chunks_mut(stride);
            for (key, (scores, &end)) in rows.zip(ends).enumerate() {
                scores[..key].fill(-1e30);
                scores[end as usize - self.start..self.length].fill(-1e30);
            }
        }
        weights.softmax_columns();
    }

    #[inline(always)]
    fn drop_out(self, tile: &mut Tile) {
        if let Some(mask) = self.mask {
            mask.apply(0, tile.values.as_flattened_mut());
        }
    }

    #[inline(always)]
    fn store(self, from: Strided, scale: f32, output: &Output, first: usize) {
        let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
        let columns = output.len() / self.length;
        for (token, row) in output.chunks_mut(columns).enumerate() {
            for (at, output) in row[first + self.column..][..self.width].iter_mut().enumerate() {
                *output = from.at(token, at) * scale;
            }
        }
    }

    #[inline(always)]
    fn forward(self, scratch: &mut Scratch, output: &Output) {
        self.weigh(scratch);
        let Scratch { weights, result, .. } = scratch;
        self.drop_out(weights);
        result.multiply(self.inputs()[2].transposed(), weights);
        self.store(result.strided().transposed(), 1.0, output, 0);
    }

    #[inline(always)]
    fn backward(self, gradient: &'a Matrix, scratch: &mut Scratch, output: &Output) {
        self.weigh(scratch);
        let Scratch { factor, weights, scores, result } = scratch;
        let [queries, keys, values] = self.inputs();
        let ([of_queries, of_keys, of_values], gradient) = (self.firsts(), self.part(gradient, 0));

        factor.load(gradient.transposed(), 1.0);
        scores.multiply(values, factor);
        self.drop_out(scores);
        scores.through_softmax(weights);
        result.multiply(keys.transposed(), scores);
        self.store(result.strided().transposed(), self.scale(), output, of_queries);
        factor.load(queries, 1.0);
        result.multiply(scores.strided(), factor);
        self.store(result.strided(), self.scale(), output, of_keys);

        self.drop_out(weights);
        factor.load(gradient, 1.0);
        result.multiply(weights.strided(), factor);
        self.store(result.strided(), 1.0, output, of_values);
    }
}

/// A matrix that is read one value at a time.
#[derive(Clone, Copy)]
struct Strided<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl Strided<'_> {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> f32 {
        self.values[row * self.strides[0] + column * self.strides[1]]
    }

    #[inline(always)]
    fn transposed(self) -> Self {
        let Self { values, shape: [rows, columns], strides: [down, across] } = self;
        Self { values, shape: [columns, rows], strides: [across, down] }
    }
}

/// A small matrix whose rows are padded to whole vectors.
#[derive(Default)]
struct Tile {
    values: Vec<[f32; LANES]>,
    /// Room for the left factor of a product, with each column of [`ROWS`] rows together.
    panels: Vec<[f32; ROWS]>,
    shape: [usize; 2],
}

impl Tile {
    #[inline(always)]
    fn vectors(&self) -> usize {
        self.shape[1].div_ceil(LANES)
    }

    #[inline(always)]
    fn reshape(&mut self, shape: [usize; 2]) {
        self.shape = shape;
        self.values.resize(shape[0] * self.vectors(), [0.0; LANES]);
    }

    #[inline(always)]
    fn strided(&self) -> Strided<'_> {
        let strides = [self.vectors() * LANES, 1];
        Strided { values: self.values.as_flattened(), shape: self.shape, strides }
    }

    #[inline(always)]
    fn load(&mut self, from: Strided, scale: f32) {
        self.values.clear();
        self.reshape(from.shape);
        let vectors = self.vectors();
        for (row, values) in self.values.chunks_mut(vectors).enumerate() {
            for (column, value) in values.as_flattened_mut()[..from.shape[1]].iter_mut().enumerate()
            {
                *value = from.at(row, column) * scale;
            }
        }
    }

    /// `self = left · right`. For matrices this small, a BLAS spends longer on setting up.
    #[inline(always)]
    fn multiply(&mut self, left: Strided, right: &Tile) {
        self.reshape([left.shape[0], right.shape[1]]);
        let [rows, inner] = left.shape;
        self.panels.resize(rows.div_ceil(ROWS) * inner, [0.0; ROWS]);
        for (first, panel) in (0..).step_by(ROWS).zip(self.panels.chunks_mut(inner)) {
            // Rows past the end repeat the last.
            let rows: [usize; ROWS] = std::array::from_fn(|at| (first + at).min(rows - 1));
            for (column, values) in panel.iter_mut().enumerate() {
                for at in 0..ROWS {
                    values[at] = left.at(rows[at], column);
                }
            }
        }
        for vector in (0..self.vectors()).step_by(3) {
            match self.vectors() - vector {
                1 => self.multiply_columns::<1>(right, vector),
                2 => self.multiply_columns::<2>(right, vector),
                _ => self.multiply_columns::<3>(right, vector),
            }
        }
    }

    /// `N` vectors of every row, from `first` on.
    #[inline(always)]
    fn multiply_columns<const N: usize>(&mut self, right: &Tile, first: usize) {
        let (vectors, inner) = (self.vectors(), right.shape[0]);
        for (panel, rows) in self.panels.chunks(inner).zip(self.values.chunks_mut(ROWS * vectors)) {
            let mut sums = [[[0.0; LANES]; N]; ROWS];
            for (scalars, factors) in panel.iter().zip(right.values.chunks_exact(vectors)) {
                let factors = &factors[first..first + N];
                for row in 0..ROWS {
                    for vector in 0..N {
                        for lane in 0..LANES {
                            let sum = &mut sums[row][vector][lane];
                            *sum = scalars[row].mul_add(factors[vector][lane], *sum);
                        }
                    }
                }
            }
            for (row, sums) in rows.chunks_mut(vectors).zip(sums) {
                row[first..][..N].copy_from_slice(&sums);
            }
        }
    }

    #[inline(always)]
    fn softmax_columns(&mut self) {
        let width = self.vectors() * LANES;
        let values = self.values.as_flattened_mut();
        let mut columns = values[..width].to_vec();
        for row in values.chunks_exact(width) {
            for (largest, &score) in columns.iter_mut().zip(row) {
                *largest = if score > *largest { score } else { *largest };
            }
        }
        for row in values.chunks_exact_mut(width) {
            row.iter_mut().zip(&columns).for_each(|(score, largest)| *score -= largest);
        }
        for score in values.iter_mut() {
            *score = exp(if *score < FLOOR { FLOOR } else { *score });
        }
        columns.fill(0.0);
        for row in values.chunks_exact(width) {
            columns.iter_mut().zip(row).for_each(|(total, weight)| *total += weight);
        }
        columns.iter_mut().for_each(|total| *total = total.recip());
        for row in values.chunks_exact_mut(width) {
            row.iter_mut().zip(&columns).for_each(|(weight, share)| *weight *= share);
        }
    }

    /// From the gradient of `weights` to that of the scores which they are the softmax of.
    #[inline(always)]
    fn through_softmax(&mut self, weights: &Tile) {
        let vectors = self.vectors();
        for vector in 0..vectors {
            let mut means = [0.0; LANES];
            for at in (vector..self.values.len()).step_by(vectors) {
                let (gradients, weights) = (self.values[at], weights.values[at]);
                means = std::array::from_fn(|l| gradients[l].mul_add(weights[l], means[l]));
            }
            for at in (vector..self.values.len()).step_by(vectors) {
                let (gradients, weights) = (self.values[at], weights.values[at]);
                self.values[at] = std::array::from_fn(|l| (gradients[l] - means[l]) * weights[l]);
            }
        }
    }
}
