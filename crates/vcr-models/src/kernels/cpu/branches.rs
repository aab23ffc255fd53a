//! Attention on a prompt with many replies, none of which sees another. The kernel's work grows with
//! the square of a sequence's length, so a long one is cut into several that each repeat the prompt.

use std::ops::Range;

use fused_ops::{Matrix, Outputs};

use crate::kernels::Attention;

/// A sequence is cut once its replies have this many tokens, and as many as the prompt.
const FEWEST_TOKENS: usize = 128;

/// The rows of the shorter sequences.
#[derive(Default)]
pub struct Branches {
    /// Where each is in the input, and whether it is only a repeat.
    rows: Vec<(usize, bool)>,
    lengths: Vec<usize>,
    ends: Vec<u32>,
}

impl Branches {
    /// `None` if no sequence is worth cutting.
    pub fn of(Attention { lengths, ends, mask, .. }: &Attention) -> Option<Self> {
        let (ends, mut own, mut start) =
            (ends.as_ref().filter(|_| mask.is_none())?, Self::default(), 0);
        for &length in lengths {
            let end = start + length;
            let prompt = start..(start..end).find(|&row| ends[row] as usize != end).unwrap_or(end);
            let (mut first, mut seen_until) = (prompt.end, 0);
            for row in prompt.end..end {
                if seen_until <= row && row - first >= prompt.len().max(FEWEST_TOKENS) {
                    own.push(&prompt, first..row, ends);
                    first = row;
                }
                seen_until = seen_until.max(ends[row] as usize);
            }
            own.push(&prompt, first..end, ends);
            start = end;
        }
        (own.lengths.len() > lengths.len()).then_some(own)
    }

    fn push(&mut self, prompt: &Range<usize>, replies: Range<usize>, ends: &[u32]) {
        let (is_repeat, first) = (replies.start != prompt.end, self.rows.len() + prompt.len());
        self.lengths.push(prompt.len() + replies.len());
        self.rows.extend(prompt.clone().map(|row| (row, is_repeat)));
        self.ends.resize(first, (first + replies.len()) as u32);
        self.rows.extend(replies.clone().map(|row| (row, false)));
        self.ends
            .extend(replies.clone().map(|row| (ends[row] as usize - replies.start + first) as u32));
    }

    pub fn attend(
        self,
        attention: Attention,
        input: Matrix,
        kernel: fn(Attention, Matrix) -> Outputs<Matrix>,
    ) -> Outputs<Matrix> {
        let (Self { rows, lengths, ends }, count) = (self, input.rows());
        let attention = Attention { lengths, ends: Some(ends.into()), ..attention };
        let Outputs { tensors, backward } = kernel(attention, spread(&input, &rows, true));
        let output = collect(&tensors[0], &rows, count, false);
        Outputs::new(output, move |gradient, needed| {
            let backward = backward.expect("attention has a gradient");
            let found = backward(spread(&gradient, &rows, false), needed).remove(0);
            vec![found.map(|found| collect(&found, &rows, count, true))]
        })
    }
}

/// Without `with_repeats`, those are zeros.
fn spread(matrix: &Matrix, rows: &[(usize, bool)], with_repeats: bool) -> Matrix {
    let mut spread = Matrix::zeros(rows.len(), matrix.columns());
    for (to, &(row, is_repeat)) in spread.values_mut().chunks_mut(matrix.columns()).zip(rows) {
        if with_repeats || !is_repeat {
            to.copy_from_slice(matrix.row(row));
        }
    }
    spread
}

/// The reverse, which adds up a row's repeats.
fn collect(spread: &Matrix, rows: &[(usize, bool)], count: usize, with_repeats: bool) -> Matrix {
    let (columns, mut matrix) = (spread.columns(), Matrix::zeros(count, spread.columns()));
    for (from, &(row, is_repeat)) in spread.values().chunks(columns).zip(rows) {
        if with_repeats || !is_repeat {
            let sums = &mut matrix.values_mut()[row * columns..];
            sums.iter_mut().zip(from).for_each(|(sum, value)| *sum += value);
        }
    }
    matrix
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_grows_with_the_replies_and_not_with_their_square() {
        let pairs = |replies: u32| {
            let length = 50 + 100 * replies;
            let of_replies = (1..=replies).flat_map(|reply| [50 + 100 * reply; 100]);
            let ends = Some([length; 50].into_iter().chain(of_replies).collect());
            let factors = burn::tensor::DType::F32;
            let attention =
                Attention { lengths: vec![length as usize], heads: 1, ends, mask: None, factors };
            Branches::of(&attention)
                .unwrap()
                .lengths
                .iter()
                .map(|length| length * length)
                .sum::<usize>()
        };
        assert_eq!(pairs(16), 4 * pairs(4));
    }
}
