//! Self-attention for heads of four values, as the small transformers have. A product so thin
//! costs less than its tiles do, so each vector of queries runs over the keys where they lie.

use std::ops::Range;

use fused_ops::lanes::{Lanes, Operand};
use fused_ops::{Matrix, Outputs, in_parallel};
use pulp::{Arch, Simd, WithSimd};

use super::attention::FLOOR;
use super::rows::by_sequence;

pub const WIDTH: usize = 4;
const SCALE: f32 = 0.5;
/// Of the widest vector.
const MAX_LANES: usize = 16;

/// One token's values of one head.
type Values = [f32; WIDTH];
/// The same, with a token in each lane.
type Vectors<S> = [Lanes<S>; WIDTH];

pub fn attention(lengths: Vec<usize>, input: Matrix) -> Outputs<Matrix> {
    let heads = input.columns() / 3 / WIDTH;
    let mut output = Matrix::zeros(input.rows(), heads * WIDTH);
    let softmaxes = in_parallel(by_sequence(&mut output, &lengths), |(rows, output)| {
        let (input, output) = (part(&input, rows), output.as_chunks_mut().0);
        Arch::new().dispatch(Forward { input, output, heads })
    });
    Outputs::new(output.clone(), move |gradient, _| {
        let mut of_input = Matrix::zeros(input.rows(), input.columns());
        let tasks = by_sequence(&mut of_input, &lengths).into_iter().zip(softmaxes).collect();
        in_parallel(tasks, |((rows, of_input), softmaxes)| {
            let given = [&input, &output, &gradient].map(|matrix| part(matrix, rows.clone()));
            let of_input = of_input.as_chunks_mut().0;
            Arch::new().dispatch(Backward { given, softmaxes, of_input, heads });
        });
        vec![Some(of_input)]
    })
}

fn part(matrix: &Matrix, rows: Range<usize>) -> &[Values] {
    matrix.values()[rows.start * matrix.columns()..rows.end * matrix.columns()].as_chunks().0
}

/// One sequence. It returns each vector of queries' largest scores, and then 1 over their weights' sums.
struct Forward<'a> {
    input: &'a [Values],
    output: &'a mut [Values],
    heads: usize,
}

impl WithSimd for Forward<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        let Self { input, output, heads } = self;
        let (stride, length, zero) = (3 * heads, output.len() / heads, Lanes::splat(simd, 0.0));
        let mut softmaxes = vec![0.0; 2 * heads * length.next_multiple_of(S::F32_LANES)];
        let mut slots = S::as_mut_simd_f32s(&mut softmaxes).0.as_chunks_mut().0.iter_mut();
        let mut scores = vec![zero; length.next_multiple_of(4)];
        for head in 0..heads {
            for (first, slot) in (0..length).step_by(S::F32_LANES).zip(&mut slots) {
                let queries = gather(simd, &input[first * stride + head..], stride, zero + SCALE);
                let mut largest = zero + f32::MIN;
                for (score, token) in scores.iter_mut().zip(input.chunks_exact(stride)) {
                    *score = dot(&queries, &token[heads + head]);
                    largest = largest.max(*score);
                }
                weigh(&mut scores, largest);
                let (mut total, mut contexts) = (zero, [zero; WIDTH]);
                for (&weight, token) in scores.iter().zip(input.chunks_exact(stride)) {
                    total = total + weight;
                    add_product(&mut contexts, weight, &token[2 * heads + head]);
                }
                scatter(contexts, total.recip(), &mut output[first * heads + head..], heads);
                *slot = [largest.1, total.recip().1];
            }
        }
        softmaxes
    }
}

struct Backward<'a> {
    /// The input, the output and its gradient.
    given: [&'a [Values]; 3],
    softmaxes: Vec<f32>,
    of_input: &'a mut [Values],
    heads: usize,
}

impl WithSimd for Backward<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { given: [input, output, gradient], softmaxes, of_input, heads } = self;
        let (stride, length, zero) = (3 * heads, output.len() / heads, Lanes::splat(simd, 0.0));
        let mut slots = S::as_simd_f32s(&softmaxes).0.as_chunks().0.iter();
        let mut scores = vec![zero; length.next_multiple_of(4)];
        // The gradients of each token's key and value, still apart by lane.
        let mut sums = vec![[[zero; WIDTH]; 2]; length];
        for head in 0..heads {
            for (first, &[largest, share]) in (0..length).step_by(S::F32_LANES).zip(&mut slots) {
                let queries = gather(simd, &input[first * stride + head..], stride, zero + SCALE);
                let own = first * heads + head..;
                let contexts = gather(simd, &output[own.clone()], heads, zero + 1.0);
                let upstream = gather(simd, &gradient[own], heads, Lanes(simd, share));
                let mean = dot(&upstream, &contexts);
                for (score, token) in scores.iter_mut().zip(input.chunks_exact(stride)) {
                    *score = dot(&queries, &token[heads + head]);
                }
                weigh(&mut scores, Lanes(simd, largest));
                let mut of_queries = [zero; WIDTH];
                let tokens = sums.iter_mut().zip(input.chunks_exact(stride));
                for (([of_key, of_value], token), &weight) in tokens.zip(&scores) {
                    let of_score = (dot(&upstream, &token[2 * heads + head]) - mean) * weight;
                    add_product(&mut of_queries, of_score, &token[heads + head]);
                    add_product(of_key, of_score, &queries);
                    add_product(of_value, weight, &upstream);
                }
                scatter(of_queries, zero + SCALE, &mut of_input[first * stride + head..], stride);
            }
            for (sums, token) in sums.iter_mut().zip(of_input.chunks_exact_mut(stride)) {
                for (sums, column) in sums.iter_mut().zip([heads + head, 2 * heads + head]) {
                    for (total, sum) in token[column].iter_mut().zip(sums) {
                        *total = std::mem::replace(sum, zero).sum();
                    }
                }
            }
        }
    }
}

/// A lane for every `stride`-th of `values`. Lanes past the end hold 0.
#[inline(always)]
fn gather<S: Simd>(simd: S, values: &[Values], stride: usize, scale: Lanes<S>) -> Vectors<S> {
    let mut rows = [[0.0; MAX_LANES]; WIDTH];
    for lane in 0..S::F32_LANES {
        let values = values.get(lane * stride).unwrap_or(&[0.0; WIDTH]);
        for (row, &value) in rows.iter_mut().zip(values) {
            row[lane] = value;
        }
    }
    let mut vectors = [scale; WIDTH];
    for (vector, row) in vectors.iter_mut().zip(&rows) {
        *vector = scale * Lanes(simd, S::as_simd_f32s(row).0[0]);
    }
    vectors
}

#[inline(always)]
fn scatter<S: Simd>(vectors: Vectors<S>, scale: Lanes<S>, values: &mut [Values], stride: usize) {
    let mut rows = [[0.0; MAX_LANES]; WIDTH];
    for (vector, row) in vectors.into_iter().zip(&mut rows) {
        S::as_mut_simd_f32s(row).0[0] = (vector * scale).1;
    }
    for lane in 0..S::F32_LANES {
        if let Some(values) = values.get_mut(lane * stride) {
            for (value, row) in values.iter_mut().zip(&rows) {
                *value = row[lane];
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(vectors: &Vectors<S>, factors: &[impl Operand<S>; WIDTH]) -> Lanes<S> {
    let mut sum = vectors[0] * factors[0];
    for at in 1..WIDTH {
        sum = vectors[at].mul_add(factors[at], sum);
    }
    sum
}

#[inline(always)]
fn add_product<S: Simd>(
    sums: &mut Vectors<S>,
    vector: Lanes<S>,
    factors: &[impl Operand<S>; WIDTH],
) {
    for (sum, &factor) in sums.iter_mut().zip(factors) {
        *sum = vector.mul_add(factor, *sum);
    }
}

/// From scores to weights, before the division by their sum. An exponential is a long chain of
/// steps, so four are computed side by side.
#[inline(always)]
fn weigh<S: Simd>(scores: &mut [Lanes<S>], largest: Lanes<S>) {
    for scores in scores.as_chunks_mut::<4>().0 {
        for score in scores {
            *score = (*score - largest).max(FLOOR).exp();
        }
    }
}
