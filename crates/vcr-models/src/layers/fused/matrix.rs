//! Row-major f32 matrices, their products, and loops over their rows.

use burn::tensor::TensorData;
use burn_flex::FlexTensor;
use pulp::Arch;
use rayon::prelude::*;

/// Values per task of a loop. It is fixed, so that sums do not depend on the number of threads.
const CHUNK: usize = 1 << 15;
/// A product with fewer multiplications is done sooner than a thread wakes.
const PARALLEL_PRODUCT: usize = 1 << 22;

/// A tensor's storage. Clones share it until one is written to.
#[derive(Clone)]
pub struct Matrix(FlexTensor);

impl Matrix {
    pub fn new(values: Vec<f32>, columns: usize) -> Self {
        let shape = [values.len() / columns, columns];
        Self(FlexTensor::from_data(TensorData::new(values, shape)))
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self::new(vec![0.0; rows * columns], columns)
    }

    pub fn from_tensor(tensor: FlexTensor) -> Self {
        Self(tensor.to_contiguous())
    }

    pub fn into_tensor(self) -> FlexTensor {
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

    pub fn view(&self) -> View<'_> {
        View::new(self.values(), self.columns())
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

/// A factor of a product.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [isize; 2],
}

impl<'a> View<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, shape: [values.len() / columns, columns], strides: [columns as isize, 1] }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    pub fn times(self, right: View) -> Matrix {
        let mut product = Matrix::zeros(self.shape[0], right.shape[1]);
        self.add_product(right, product.values_mut());
        product
    }

    /// `sums += self · right`
    pub fn add_product(self, right: View, sums: &mut [f32]) {
        match self.shape[1] * sums.len() >= PARALLEL_PRODUCT {
            true => self.multiply(right, sums, gemm::Parallelism::Rayon(0)),
            false => self.add_product_alone(right, sums),
        }
    }

    /// The same, on this thread.
    pub fn add_product_alone(self, right: View, sums: &mut [f32]) {
        self.multiply(right, sums, gemm::Parallelism::None);
    }

    fn multiply(self, right: View, sums: &mut [f32], parallelism: gemm::Parallelism) {
        let ([rows, inner], columns) = (self.shape, right.shape[1]);
        assert!(inner == right.shape[0] && sums.len() == rows * columns);
        // SAFETY: a view's shape and strides stay within its slice, and the sizes were just checked.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                inner,
                sums.as_mut_ptr(),
                1,
                columns as isize,
                true,
                self.values.as_ptr(),
                self.strides[1],
                self.strides[0],
                right.values.as_ptr(),
                right.strides[1],
                right.strides[0],
                1.0,
                1.0,
                false,
                false,
                false,
                parallelism,
            );
        }
    }
}
