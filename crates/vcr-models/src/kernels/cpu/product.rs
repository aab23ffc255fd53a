//! Products of f32 matrices.

use fused_ops::Matrix;

/// A product with fewer multiplications is done sooner than a thread wakes.
const PARALLEL_PRODUCT: usize = 1 << 22;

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

    pub fn of(matrix: &'a Matrix) -> Self {
        Self::new(matrix.values(), matrix.columns())
    }

    /// `count` columns, from `first` on.
    pub fn columns(self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.shape[1]);
        let values = &self.values[first * self.strides[1] as usize..];
        Self { values, shape: [self.shape[0], count], ..self }
    }

    /// Every `step`-th row, from `first` on.
    pub fn every(self, step: usize, first: usize) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        assert!(first < rows);
        Self {
            values: &self.values[first * down as usize..],
            shape: [(rows - first).div_ceil(step), columns],
            strides: [down * step as isize, across],
        }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    pub fn times(self, right: View) -> Matrix {
        let (length, columns) = (self.shape[0] * right.shape[1], right.shape[1]);
        let mut product = Vec::with_capacity(length);
        // SAFETY: there is room for the whole product, and all of it is written without being read.
        unsafe {
            self.gemm(right, product.as_mut_ptr(), columns, false, self.parallelism(right));
            product.set_len(length);
        }
        Matrix::new(product, columns)
    }

    /// `sums += self · right`
    pub fn add_product(self, right: View, sums: &mut [f32]) {
        self.multiply(right, sums, right.shape[1], self.parallelism(right));
    }

    /// The same, for the columns of `sums` from `first` on.
    pub fn add_product_at(self, right: View, sums: &mut Matrix, first: usize) {
        let stride = sums.columns();
        self.multiply(right, &mut sums.values_mut()[first..], stride, self.parallelism(right));
    }

    /// `sums += self · right`, on this thread.
    pub fn add_product_alone(self, right: View, sums: &mut [f32]) {
        self.multiply(right, sums, right.shape[1], gemm::Parallelism::None);
    }

    fn parallelism(self, right: View) -> gemm::Parallelism {
        if self.shape[0] * self.shape[1] * right.shape[1] >= PARALLEL_PRODUCT {
            gemm::Parallelism::Rayon(0)
        } else {
            gemm::Parallelism::None
        }
    }

    /// The rows of `sums` are `stride` apart.
    fn multiply(
        self,
        right: View,
        sums: &mut [f32],
        stride: usize,
        parallelism: gemm::Parallelism,
    ) {
        let (rows, columns) = (self.shape[0], right.shape[1]);
        assert!(columns <= stride && rows * stride + columns <= sums.len() + stride);
        // SAFETY: the sizes were just checked.
        unsafe { self.gemm(right, sums.as_mut_ptr(), stride, true, parallelism) }
    }

    /// # Safety
    ///
    /// `output` must have room for the product's rows, `stride` apart. If `adds`, they must hold values.
    unsafe fn gemm(
        self,
        right: View,
        output: *mut f32,
        stride: usize,
        adds: bool,
        parallelism: gemm::Parallelism,
    ) {
        let ([rows, inner], columns) = (self.shape, right.shape[1]);
        assert!(inner == right.shape[0]);
        // SAFETY: a view's shape and strides stay within its slice.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                inner,
                output,
                1,
                stride as isize,
                adds,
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
