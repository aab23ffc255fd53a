//! One list's real items, packed into whole vectors.

use std::ops::Range;

use pulp::Simd;

use fused_ops::lanes::{Choice, Lanes};

/// A number for each item, readable by item or by block of lanes.
#[derive(Clone)]
pub struct Column<S: Simd>(S, Vec<S::f32s>);

impl<S: Simd> Column<S> {
    #[inline(always)]
    pub fn new(simd: S, items: usize) -> Self {
        Self(simd, vec![simd.splat_f32s(0.0); items.div_ceil(S::F32_LANES)])
    }

    #[inline(always)]
    pub fn at(&self, block: usize) -> Lanes<S> {
        Lanes(self.0, self.1[block])
    }

    #[inline(always)]
    pub fn set(&mut self, block: usize, lanes: Lanes<S>) {
        self.1[block] = lanes.1;
    }

    #[inline(always)]
    pub fn blocks(&self) -> &[S::f32s] {
        &self.1
    }

    #[inline(always)]
    pub fn blocks_mut(&mut self) -> &mut [S::f32s] {
        &mut self.1
    }

    #[inline(always)]
    pub fn items(&self) -> &[f32] {
        bytemuck::cast_slice(&self.1)
    }

    #[inline(always)]
    pub fn items_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.1)
    }
}

/// Where a row's real items are. In a column, the lanes after the last of them are spare: loaded
/// as 0, never stored, and to be left out of any sum.
pub struct List<S: Simd> {
    pub simd: S,
    pub len: usize,
    /// Their indices, or nothing if they come before all padding.
    scattered: Vec<usize>,
}

impl<S: Simd> List<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { simd, len: 0, scattered: Vec::new() }
    }

    #[inline(always)]
    pub fn select(&mut self, mask: &[f32]) {
        self.len = self.count(mask);
        self.scattered.clear();
        if self.len < mask.len() && self.count(&mask[..self.len]) < self.len {
            self.scattered.extend((0..mask.len()).filter(|&index| mask[index] != 0.0));
        }
    }

    #[inline(always)]
    fn count(&self, mask: &[f32]) -> usize {
        let mut count = 0;
        // An f32 counts exactly only up to 2^24.
        for part in mask.chunks(1 << 24) {
            let (blocks, rest) = S::as_simd_f32s(part);
            let mut sum = Lanes(self.simd, self.simd.partial_load_f32s(rest));
            for &block in blocks {
                sum = sum + Lanes(self.simd, block);
            }
            count += sum.sum() as usize;
        }
        count
    }

    #[inline(always)]
    pub fn blocks(&self) -> Range<usize> {
        0..self.len.div_ceil(S::F32_LANES)
    }

    #[inline(always)]
    pub fn splat(&self, value: f32) -> Lanes<S> {
        Lanes::splat(self.simd, value)
    }

    /// False in the spare lanes.
    #[inline(always)]
    pub fn real(&self, block: usize) -> Choice<S> {
        self.splat((self.len - block * S::F32_LANES) as i32 as f32).gt(Lanes::numbered(self.simd))
    }

    /// The largest real item.
    #[inline(always)]
    pub fn largest(&self, column: &Column<S>) -> f32 {
        let mut largest = self.splat(f32::MIN);
        for block in self.blocks() {
            largest = self.real(block).pick(largest.max(column.at(block)), largest);
        }
        largest.largest()
    }

    /// Returns 0 in every lane, unless an item is NaN or infinite.
    #[inline(always)]
    pub fn load(&self, row: &[f32], column: &mut Column<S>) -> Lanes<S> {
        let mut faults = self.splat(0.0);
        if self.scattered.is_empty() {
            let (blocks, rest) = S::as_simd_f32s(&row[..self.len]);
            for block in self.blocks() {
                let lanes = match blocks.get(block) {
                    Some(&whole) => Lanes(self.simd, whole),
                    None => Lanes(self.simd, self.simd.partial_load_f32s(rest)),
                };
                faults = lanes.mul_add(0.0, faults);
                column.set(block, lanes);
            }
        } else {
            column.set(self.blocks().end - 1, faults);
            for (item, &index) in column.items_mut().iter_mut().zip(&self.scattered) {
                *item = row[index];
            }
            for block in self.blocks() {
                faults = column.at(block).mul_add(0.0, faults);
            }
        }
        faults
    }

    /// Adds `factor` times each item to its place in `row`.
    #[inline(always)]
    pub fn add_to(&self, row: &mut [f32], column: &Column<S>, factor: f32) {
        if self.scattered.is_empty() {
            let (blocks, rest) = S::as_mut_simd_f32s(&mut row[..self.len]);
            for (block, sum) in blocks.iter_mut().enumerate() {
                *sum = column.at(block).mul_add(factor, Lanes(self.simd, *sum)).1;
            }
            if !rest.is_empty() {
                let sum = Lanes(self.simd, self.simd.partial_load_f32s(rest));
                self.simd.partial_store_f32s(rest, column.at(blocks.len()).mul_add(factor, sum).1);
            }
        } else {
            for (item, &index) in column.items().iter().zip(&self.scattered) {
                row[index] += factor * item;
            }
        }
    }
}
