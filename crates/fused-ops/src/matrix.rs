//! The CPU kernels' tensors, and loops over their rows.

use burn::tensor::TensorData;
use burn_flex::FlexTensor;
use pulp::Arch;
use rayon::prelude::*;

/// Values per task of a loop. It is fixed, so that sums do not depend on the number of threads.
const CHUNK: usize = 1 << 15;

/// A tensor's f32 storage, row by row. Clones share it until one is written to.
#[derive(Clone)]
pub struct Matrix(FlexTensor);

#[allow(missing_docs, reason = "accessors")]
impl Matrix {
    pub fn new(values: Vec<f32>, columns: usize) -> Self {
        let shape = [values.len() / columns, columns];
        Self(FlexTensor::from_data(TensorData::new(values, shape)))
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self::new(vec![0.0; rows * columns], columns)
    }

    pub(crate) fn from_tensor(tensor: FlexTensor) -> Self {
        Self(tensor.to_contiguous())
    }

    pub(crate) fn into_tensor(self) -> FlexTensor {
        self.0
    }

    pub fn rows(&self) -> usize {
        self.0.layout().shape()[0]
    }

    pub fn columns(&self) -> usize {
        self.0.layout().shape()[1]
    }

    pub fn values(&self) -> &[f32] {
        self.0.storage()
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        self.0.storage_mut()
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.columns()..][..self.columns()]
    }

    /// Calls `work` with runs of whole rows and the offset of each, and returns its results in
    /// order. Mark it `#[inline(always)]`, so that it is compiled for the processor's SIMD.
    pub fn map_chunks<T: Send>(&mut self, work: impl Fn(usize, &mut [f32]) -> T + Sync) -> Vec<T> {
        let size = CHUNK.next_multiple_of(self.columns());
        let chunks = self.values_mut().chunks_mut(size).enumerate().collect();
        in_parallel(
            chunks,
            #[inline(always)]
            |(index, chunk)| work(index * size, chunk),
        )
    }
}

/// Maps `tasks` on all threads, with the processor's widest SIMD.
pub fn in_parallel<T: Send, U: Send>(tasks: Vec<T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    let run = |task| {
        Arch::new().dispatch(
            #[inline(always)]
            || work(task),
        )
    };
    match rayon::current_num_threads() {
        1 => tasks.into_iter().map(run).collect(),
        _ => tasks.into_par_iter().map(run).collect(),
    }
}
