//! Selecting and summing rows, which are each other's gradient.

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use fused_ops::{Layout, Operation};

use super::{Layer, unpack};

/// Row `r` of the output is the sum of the input's rows `sources[starts[r]..starts[r + 1]]`.
pub struct SumRows {
    pub(super) starts: Vec<u32>,
    pub(super) sources: Vec<u32>,
}

impl SumRows {
    /// Each of `pairs` adds a row of the input, its second number, to one of the `rows` of the
    /// output, its first.
    pub fn new(rows: usize, pairs: impl Iterator<Item = (usize, usize)> + Clone) -> Self {
        let mut starts = vec![0; rows + 1];
        pairs.clone().for_each(|(row, _)| starts[row + 1] += 1);
        (0..rows).for_each(|row| starts[row + 1] += starts[row]);
        let (mut next, mut sources) = (starts.clone(), vec![0; starts[rows] as usize]);
        for (row, source) in pairs {
            sources[next[row] as usize] = source as u32;
            next[row] += 1;
        }
        Self { starts, sources }
    }

    /// Each row of the output is one of the input.
    pub fn select(rows: impl IntoIterator<Item = usize>) -> Self {
        let sources: Vec<_> = rows.into_iter().map(|row| row as u32).collect();
        Self { starts: (0..=sources.len() as u32).collect(), sources }
    }

    pub(super) fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn sources_of(&self, row: usize) -> &[u32] {
        &self.sources[self.starts[row] as usize..self.starts[row + 1] as usize]
    }

    /// The operation that gives the gradient of an input of so many `rows`.
    pub(super) fn transposed(&self, rows: usize) -> Self {
        Self::new(rows, self.pairs().map(|(row, source)| (source, row)))
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        (0..self.rows())
            .flat_map(|row| self.sources_of(row).iter().map(move |&source| (row, source as usize)))
    }
}

impl Layer<2> for SumRows {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [input] = unpack(inputs);
        let device = input.device();
        let zeros = Tensor::zeros([self.rows(), input.dims()[1]], &device);
        if self.sources.is_empty() {
            return zeros;
        }
        let (rows, sources): (Vec<_>, Vec<_>) =
            self.pairs().map(|(row, source)| (row as i32, source as i32)).unzip();
        let [rows, sources] = [rows, sources].map(|list| Tensor::from_ints(&list[..], &device));
        zeros.select_assign(0, rows, input.select(0, sources), IndexingUpdateOp::Add)
    }
}

impl Operation for SumRows {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([self.rows(), inputs[0].0[1]].into(), inputs[0].1)]
    }

    kernels!(rows::sum_rows);
}
