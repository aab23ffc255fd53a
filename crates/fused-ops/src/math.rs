//! Functions of one number, without branches or calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::ops::{Mul, Sub};

pub(crate) const MANTISSA_BITS: u32 = 23;

/// An f32, or a SIMD vector of them.
pub(crate) trait Number: Copy + Sub<Output = Self> + Mul<Output = Self> {
    fn constant(self, value: f32) -> Self;
    fn times_plus(self, factor: Self, term: Self) -> Self;
    fn low_bits_as_exponent(self) -> Self;

    #[inline(always)]
    fn polynomial<const N: usize>(self, highest_first: [f32; N]) -> Self {
        let mut value = self.constant(highest_first[0]);
        for &coefficient in &highest_first[1..] {
            value = value.times_plus(self, self.constant(coefficient));
        }
        value
    }
}

impl Number for f32 {
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, term: Self) -> Self {
        self.mul_add(factor, term)
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::from_bits(self.to_bits() << MANTISSA_BITS)
    }
}

/// `e^x` for `|x| ≤ 87`, as `2^n e^r` with the Taylor series of the small remainder `r`.
#[inline(always)]
pub(crate) fn exp_in_range<T: Number>(x: T) -> T {
    /// Adding it leaves the nearest integer, plus f32's exponent bias, in the low bits.
    const ROUNDER: f32 = (3 << (MANTISSA_BITS - 1)) as f32 + 127.0;
    /// ln 2 in two parts, the first short enough to multiply exactly.
    const HEAD: f32 = 355.0 / 512.0;
    const TAIL: f32 = (std::f64::consts::LN_2 - HEAD as f64) as f32;
    let rounded = x.times_plus(x.constant(LOG2_E), x.constant(ROUNDER));
    let n = rounded - x.constant(ROUNDER);
    let r = n.times_plus(x.constant(-TAIL), n.times_plus(x.constant(-HEAD), x));
    r.polynomial([1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1., 1.])
        * rounded.low_bits_as_exponent()
}

/// `e^x` to a relative 3e-7, held within f32's normal range. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exp_in_range(x.clamp(-87.0, 87.0))
}

/// `1 / (1 + e^−x)`
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// The standard normal's distribution function and density, by Abramowitz and Stegun's 7.1.26.
#[inline(always)]
pub fn normal(x: f32) -> (f32, f32) {
    const ONE_OVER_ROOT_TAU: f32 = 0.398_942_3;
    // Farther out, products of the tail would be subnormal, which is slow.
    let distance = x.abs().min(9.0);
    let bell = exp(-0.5 * distance * distance);
    let t = 1.0 / distance.mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let series = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let tail = 0.5 * t.polynomial(series) * bell;
    (if x < 0.0 { tail } else { 1.0 - tail }, bell * ONE_OVER_ROOT_TAU)
}

/// `Σ term(left_i, right_i)`, in lanes: the compiler may not reorder a plain sum.
#[inline(always)]
pub fn sum_pairs(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..16 {
            sums[lane] += term(left[lane], right[lane]);
        }
    }
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(&l, &r)| term(l, r)).sum();
    sums.iter().sum::<f32>() + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for x in (-8600..8600).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan() && sigmoid(f32::NAN).is_nan());
        assert_eq!([tanh(1e9), tanh(-1e9)], [1.0, -1.0]);
    }
}
