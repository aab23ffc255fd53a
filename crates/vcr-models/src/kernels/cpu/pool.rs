//! Attention with one query for each sequence and head.

use fused_ops::math::{exp, sum_pairs};
use fused_ops::{Matrix, Outputs, in_parallel};

use super::attention::FLOOR;
use super::product::View;
use super::rows::by_sequence;
use crate::kernels::{Pool, unpack};

pub fn pool(Pool { lengths, longest }: Pool, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let [probes, tokens] = unpack(inputs);
    let (sequences, width) = (lengths.len(), tokens.columns());
    let starts = crate::layers::starts(&lengths);
    let pooled = in_parallel(
        starts.into_iter().zip(&lengths).enumerate().collect(),
        #[inline(always)]
        |(sequence, (start, &length))| {
            let tokens = View::new(&tokens.values()[start * width..][..length * width], width);
            let scores = View::of(&probes).every(sequences, sequence).times(tokens.transposed());
            let mut weights = scores.clone();
            softmax_rows(weights.values_mut(), length);
            [View::of(&weights).times(tokens), scores, weights]
        },
    );
    let mut output = Matrix::zeros(probes.rows(), width + longest);
    for (row, output) in output.values_mut().chunks_mut(width + longest).enumerate() {
        let ([mixed, scores, _], head) = (&pooled[row % sequences], row / sequences);
        output[..width].copy_from_slice(mixed.row(head));
        output[width..][..scores.columns()].copy_from_slice(scores.row(head));
    }

    Outputs::new(output, move |gradient, _| {
        let mut of_tokens = Matrix::zeros(tokens.rows(), width);
        let of_probes = in_parallel(
            by_sequence(&mut of_tokens, &lengths).into_iter().zip(pooled).enumerate().collect(),
            #[inline(always)]
            |(sequence, ((rows, of_tokens), [_, _, weights]))| {
                let tokens =
                    View::new(&tokens.values()[rows.start * width..rows.end * width], width);
                let of_mixed = View::of(&gradient).every(sequences, sequence).columns(0, width);
                let mut of_scores = of_mixed.times(tokens.transposed());
                for (head, of_scores) in of_scores.values_mut().chunks_mut(rows.len()).enumerate() {
                    let (weights, own) =
                        (weights.row(head), &gradient.row(head * sequences + sequence)[width..]);
                    let mean = sum_pairs(of_scores, weights, |gradient, weight| gradient * weight);
                    for ((of_score, weight), own) in of_scores.iter_mut().zip(weights).zip(own) {
                        *of_score = (*of_score - mean) * weight + own;
                    }
                }
                let probes = View::of(&probes).every(sequences, sequence);
                View::of(&weights).transposed().add_product_alone(of_mixed, of_tokens);
                View::of(&of_scores).transposed().add_product_alone(probes, of_tokens);
                View::of(&of_scores).times(tokens)
            },
        );
        let rows = (0..probes.rows()).map(|row| of_probes[row % sequences].row(row / sequences));
        vec![Some(Matrix::new(rows.collect::<Vec<_>>().concat(), width)), Some(of_tokens)]
    })
}

#[inline(always)]
fn softmax_rows(values: &mut [f32], columns: usize) {
    for row in values.chunks_mut(columns) {
        let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|score| *score -= largest);
    }
    for score in values.iter_mut() {
        *score = exp(if *score < FLOOR { FLOOR } else { *score });
    }
    for row in values.chunks_mut(columns) {
        let share = sum_pairs(row, row, |weight, _| weight).recip();
        row.iter_mut().for_each(|weight| *weight *= share);
    }
}
