//! A frozen linear layer in 16-bit integers, of which x86 multiplies twice as many at once as f32.
//!
//! Each block of a row, and of a weight's column, has a scale of its own that gives it a length just
//! under √2³¹. By Cauchy and Schwarz no sum then overflows, and a product is off by about 1e-4,
//! a third of what TF32 loses on a GPU. All processors get the same bits.

mod streamed;

use fused_ops::in_parallel;
use fused_ops::math::sum_pairs;
pub use streamed::streamed_product;

const BLOCK: usize = 128;
const LONGEST: f32 = 46_300.0;
/// The sums of a tile stay in registers. Its columns are one panel, or a group of them.
const TILE_ROWS: usize = 6;
const PANEL: usize = 16;
const GROUP: usize = 4;
/// Over so many blocks, a task's rows stay in the second cache and a panel in the first.
const TASK_ROWS: usize = 16 * TILE_ROWS;
const BLOCKS_AT_ONCE: usize = 6;
/// The bits of 1e-18. The squares of smaller values could vanish.
const LEAST_PEAK: u32 = 1e-18_f32.to_bits();

#[derive(Clone, Copy)]
struct Rows {
    values: [[i16; BLOCK]; TILE_ROWS],
    scales: [f32; TILE_ROWS],
    /// The last block of a row may be short.
    pairs: usize,
}

/// Two neighbouring values of a column lie together, since one instruction adds both products.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Columns {
    values: [[[i16; 2]; PANEL]; BLOCK / 2],
    scales: [f32; PANEL],
}

impl Columns {
    const ZEROS: Self = Self { values: [[[0; 2]; PANEL]; BLOCK / 2], scales: [0.0; PANEL] };

    #[inline(always)]
    fn set(&mut self, column: usize, values: &[f32]) {
        let mut integers = [0; BLOCK];
        self.scales[column] = quantise(values, &mut integers);
        for (row, pair) in self.values.iter_mut().zip(integers.as_chunks().0) {
            row[column] = *pair;
        }
    }
}

type Tile = [[[f32; PANEL]; GROUP]; TILE_ROWS];
/// Adds the products of blocks of rows with those of each panel.
type Kernel = unsafe fn(&[Rows], [&[Columns]; GROUP], &mut Tile);

pub struct FixedPoint {
    panels: Vec<Vec<Columns>>,
    bias: Vec<f32>,
    kernel: Kernel,
}

impl std::fmt::Debug for FixedPoint {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "FixedPoint with {} outputs", self.bias.len())
    }
}

impl FixedPoint {
    pub fn is_available() -> bool {
        !kernels().is_empty()
    }

    /// `weight` has a row for each output.
    pub fn new(weight: &[f32], bias: Vec<f32>) -> Self {
        let inputs = weight.len() / bias.len();
        let blank = || vec![Columns::ZEROS; inputs.div_ceil(BLOCK)];
        let mut panels = in_parallel(
            weight.chunks(PANEL * inputs).collect(),
            #[inline(always)]
            |outputs| {
                let mut panel = blank();
                for (column, output) in outputs.chunks(inputs).enumerate() {
                    for (block, values) in panel.iter_mut().zip(output.chunks(BLOCK)) {
                        block.set(column, values);
                    }
                }
                panel
            },
        );
        panels.resize_with(panels.len().next_multiple_of(GROUP), blank);
        Self { panels, bias, kernel: kernels()[0] }
    }

    pub fn outputs(&self) -> usize {
        self.bias.len()
    }

    /// `input` has rows of `inputs` values. `finish` gets runs of the output while they are cached.
    pub fn apply(
        &self,
        input: &[f32],
        inputs: usize,
        finish: impl Fn(&mut [f32]) + Sync,
    ) -> Vec<f32> {
        assert_eq!(inputs.div_ceil(BLOCK), self.panels[0].len());
        let mut output = vec![0.0; input.len() / inputs * self.outputs()];
        // Equal shares for all threads. No row's result depends on them.
        let rows = input.len() / inputs;
        let tasks = rows.div_ceil(TASK_ROWS).next_multiple_of(rayon::current_num_threads());
        let share = rows.div_ceil(tasks).next_multiple_of(TILE_ROWS);
        let sums = output.chunks_mut(share * self.outputs());
        in_parallel(
            input.chunks(share * inputs).zip(sums).collect(),
            #[inline(always)]
            |(rows, sums)| {
                self.multiply(rows, inputs, sums);
                finish(sums);
            },
        );
        output
    }

    #[inline(always)]
    fn multiply(&self, rows: &[f32], inputs: usize, sums: &mut [f32]) {
        let (outputs, blocks) = (self.outputs(), self.panels[0].len());
        sums.chunks_mut(outputs).for_each(|row| row.copy_from_slice(&self.bias));
        for start in (0..blocks).step_by(BLOCKS_AT_ONCE) {
            let count = BLOCKS_AT_ONCE.min(blocks - start);
            let tiles = tiles_of(rows, inputs, start, count);
            for (number, group) in self.panels.as_chunks::<GROUP>().0.iter().enumerate() {
                let group = group.each_ref().map(|panel| &panel[start..][..count]);
                for (tile, sums) in tiles.chunks(count).zip(sums.chunks_mut(TILE_ROWS * outputs)) {
                    let mut found = Tile::default();
                    // SAFETY: `kernels` lists only what this processor can run.
                    unsafe { (self.kernel)(tile, group, &mut found) };
                    for (row, found) in sums.chunks_mut(outputs).zip(&found) {
                        let pairs =
                            row[number * GROUP * PANEL..].iter_mut().zip(found.as_flattened());
                        pairs.for_each(|(sum, found)| *sum += found);
                    }
                }
            }
        }
    }
}

/// For each tile of `rows`, so many blocks from `start` on.
#[inline(always)]
fn tiles_of(rows: &[f32], inputs: usize, start: usize, count: usize) -> Vec<Rows> {
    let zeros = Rows { values: [[0; BLOCK]; TILE_ROWS], scales: [0.0; TILE_ROWS], pairs: 0 };
    let mut tiles = vec![zeros; (rows.len() / inputs).div_ceil(TILE_ROWS) * count];
    for (index, row) in rows.chunks(inputs).enumerate() {
        let (tile, place) = (&mut tiles[index / TILE_ROWS * count..], index % TILE_ROWS);
        for (block, values) in tile.iter_mut().zip(row.chunks(BLOCK).skip(start).take(count)) {
            block.scales[place] = quantise(values, &mut block.values[place]);
            block.pairs = values.len().div_ceil(2);
        }
    }
    tiles
}

/// Returns the scale, which is NaN if a value is.
#[inline(always)]
fn quantise(values: &[f32], integers: &mut [i16; BLOCK]) -> f32 {
    let peak = values.iter().map(|value| value.abs().to_bits()).fold(LEAST_PEAK, u32::max);
    let scale = scale_of(peak, sum_pairs(values, values, |a, b| a * b));
    let inverse = scale.recip();
    for (integer, value) in integers.iter_mut().zip(values) {
        *integer = nearest(value * inverse);
    }
    scale
}

/// Of a block, from the bits of its largest magnitude and the sum of its squares.
#[inline(always)]
fn scale_of(peak: u32, squares: f32) -> f32 {
    let (by_peak, by_length) =
        (f32::from_bits(peak) / f32::from(i16::MAX), squares.sqrt() / LONGEST);
    if by_peak > by_length { by_peak } else { by_length }
}

#[inline(always)]
fn nearest(value: f32) -> i16 {
    /// Adding it leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    (value + ROUNDER).to_bits() as i16
}

/// Those that beat f32 on this processor, the fastest first.
fn kernels() -> Vec<Kernel> {
    #[cfg(target_arch = "x86_64")]
    {
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        if has_avx2 && is_x86_feature_detected!("avx512vnni") {
            return vec![x86::with_vnni, x86::with_avx2];
        }
        if has_avx2 && !is_x86_feature_detected!("avx512f") {
            return vec![x86::with_avx2];
        }
    }
    Vec::new()
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use pulp::cast;

    use super::*;

    #[target_feature(enable = "avx2,fma")]
    pub fn with_avx2(rows: &[Rows], group: [&[Columns]; GROUP], tile: &mut Tile) {
        for (number, panel) in group.into_iter().enumerate() {
            for (rows, columns) in rows.iter().zip(panel) {
                let mut sums = [[_mm256_setzero_si256(); 2]; TILE_ROWS];
                for (pair, right) in columns.values.iter().enumerate().take(rows.pairs) {
                    let right: [__m256i; 2] = cast(*right);
                    for (sums, left) in sums.iter_mut().zip(&rows.values) {
                        let left = _mm256_set1_epi32(cast(left.as_chunks::<2>().0[pair]));
                        for (sum, right) in sums.iter_mut().zip(right) {
                            *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(left, right));
                        }
                    }
                }
                let scales: [__m256; 2] = cast(columns.scales);
                for row in 0..TILE_ROWS {
                    let mut totals: [__m256; 2] = cast(tile[row][number]);
                    for half in 0..2 {
                        let scale = _mm256_mul_ps(scales[half], _mm256_set1_ps(rows.scales[row]));
                        let sums = _mm256_cvtepi32_ps(sums[row][half]);
                        totals[half] = _mm256_fmadd_ps(sums, scale, totals[half]);
                    }
                    tile[row][number] = cast(totals);
                }
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512vnni")]
    pub fn with_vnni(rows: &[Rows], group: [&[Columns]; GROUP], tile: &mut Tile) {
        for (block, rows) in rows.iter().enumerate() {
            let columns = [0, 1, 2, 3].map(|panel| &group[panel][block]);
            let mut sums = [[_mm512_setzero_si512(); GROUP]; TILE_ROWS];
            for pair in 0..rows.pairs.min(BLOCK / 2) {
                for (sums, left) in sums.iter_mut().zip(&rows.values) {
                    let left = _mm512_set1_epi32(cast(left.as_chunks::<2>().0[pair]));
                    for (sum, right) in sums.iter_mut().zip(columns) {
                        *sum = _mm512_dpwssd_epi32(*sum, left, cast(right.values[pair]));
                    }
                }
            }
            for row in 0..TILE_ROWS {
                for (panel, columns) in columns.iter().enumerate() {
                    let scale =
                        _mm512_mul_ps(cast(columns.scales), _mm512_set1_ps(rows.scales[row]));
                    let sums = _mm512_cvtepi32_ps(sums[row][panel]);
                    tile[row][panel] = cast(_mm512_fmadd_ps(sums, scale, cast(tile[row][panel])));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fused_ops::Matrix;

    use super::*;

    fn by_each_kernel(input: &Matrix, weight: &[f32], bias: &[f32]) -> Vec<Vec<f32>> {
        let apply = |kernel| {
            FixedPoint { kernel, ..FixedPoint::new(weight, bias.into()) }.apply(
                input.values(),
                input.columns(),
                |_| (),
            )
        };
        kernels().into_iter().map(apply).collect()
    }

    #[test]
    fn products_follow_f64_at_ragged_sizes() {
        let numbers = |count: usize| (0..count).map(|at| ((at * at) as f64 * 0.7).sin() as f32);
        for [rows, inputs, outputs] in [[1, 5, 3], [7, 130, 17], [100, 900, 70]] {
            let input = Matrix::new(numbers(rows * inputs).map(|x| 9.0 * x).collect(), inputs);
            let weight: Vec<_> = numbers(outputs * inputs + 3).skip(3).collect();
            let bias: Vec<_> = numbers(outputs).collect();
            let found = by_each_kernel(&input, &weight, &bias);
            assert!(found.windows(2).all(|pair| pair[0] == pair[1]));
            for (at, &found) in found.iter().take(1).flatten().enumerate() {
                let (row, column) = (input.row(at / outputs), &weight[at % outputs * inputs..]);
                let terms = row.iter().zip(column).map(|(&a, &b)| f64::from(a) * f64::from(b));
                let typical = terms.clone().map(|term| term * term).sum::<f64>().sqrt();
                let error = terms.sum::<f64>() + f64::from(bias[at % outputs]) - f64::from(found);
                assert!(error.abs() < 6e-4 * typical, "{error} of {typical}");
            }
        }
    }

    #[test]
    fn parallel_vectors_do_not_overflow_and_nan_stays() {
        let mut spike = [0.0; BLOCK];
        spike[3] = -8.0;
        let mut broken = [1.0; BLOCK];
        broken[9] = f32::NAN;
        let input = Matrix::new([[3.0; BLOCK], spike, [0.0; BLOCK], broken].concat(), BLOCK);
        for found in by_each_kernel(&input, &[[0.5; BLOCK], spike].concat(), &[0.0, 0.0]) {
            for (found, expected) in found.iter().zip([192.0, -24.0, -4.0, 64.0, 0.0, 0.0]) {
                assert!((found - expected).abs() <= 3e-4 * f32::abs(expected), "{found}");
            }
            assert!(found[6].is_nan() && found[7].is_nan());
        }
    }
}
