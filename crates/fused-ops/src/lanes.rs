//! A SIMD vector of f32 with operators, so that kernels read like their formulas.
//!
//! Only code that is inlined into `pulp`'s entry point gets the processor's instructions. That is
//! why everything in the CPU kernels is `#[inline(always)]`, and loops stand in for iterators'
//! closures.

#![allow(missing_docs, reason = "the methods are named after f32's")]

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

use pulp::Simd;

use crate::math::{MANTISSA_BITS, Number, exp_in_range};

#[derive(Clone, Copy)]
pub struct Lanes<S: Simd>(pub S, pub S::f32s);

/// A truth value per lane.
#[derive(Clone, Copy)]
pub struct Choice<S: Simd>(S, S::m32s);

/// A vector, or one number for all lanes.
pub trait Operand<S: Simd>: Copy {
    fn raw(self, simd: S) -> S::f32s;
}

impl<S: Simd> Operand<S> for f32 {
    #[inline(always)]
    fn raw(self, simd: S) -> S::f32s {
        simd.splat_f32s(self)
    }
}

impl<S: Simd> Operand<S> for Lanes<S> {
    #[inline(always)]
    fn raw(self, _: S) -> S::f32s {
        self.1
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $simd:ident,)*) => {$(
        impl<S: Simd, T: Operand<S>> $trait<T> for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                Self(self.0, self.0.$simd(self.1, other.raw(self.0)))
            }
        }
    )*};
}
operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s,);

macro_rules! methods {
    ($($method:ident $simd:ident $output:ident,)*) => {$(
        #[inline(always)]
        pub fn $method(self, other: impl Operand<S>) -> $output<S> {
            $output(self.0, self.0.$simd(self.1, other.raw(self.0)))
        }
    )*};
}

impl<S: Simd> Neg for Lanes<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(self.0, self.0.neg_f32s(self.1))
    }
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    pub fn pick(self, yes: impl Operand<S>, no: impl Operand<S>) -> Lanes<S> {
        Lanes(self.0, self.0.select_f32s(self.1, yes.raw(self.0), no.raw(self.0)))
    }

    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        Self(self.0, self.0.and_m32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn or(self, other: Self) -> Self {
        Self(self.0, self.0.or_m32s(self.1, other.1))
    }
}

/// [`Lanes::exp`] is 0 below minus this, which keeps products clear of slow subnormal numbers.
const EXP_FLOOR: f32 = 60.0;
/// From here on, the next f32 is 1 larger: an integer added to its bits is added to its value.
const UNIT_STEPS: f32 = (1 << MANTISSA_BITS) as f32;

/// Counts in each lane how often a choice has held.
pub struct Tally<S: Simd>(S, S::u32s);

impl<S: Simd> Tally<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self(simd, simd.splat_u32s(UNIT_STEPS.to_bits()))
    }

    #[inline(always)]
    pub fn add(&mut self, choice: Choice<S>) {
        self.1 =
            self.0.select_u32s(choice.1, self.0.add_u32s(self.1, self.0.splat_u32s(1)), self.1);
    }

    #[inline(always)]
    pub fn total(self) -> Lanes<S> {
        Lanes::from_bits(self.0, self.1) - UNIT_STEPS
    }
}

impl<S: Simd> Lanes<S> {
    /// Enough for the widest vector.
    pub const NUMBERS: [f32; 16] =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

    methods!(
        min min_f32s Lanes, max max_f32s Lanes,
        gt greater_than_f32s Choice, ge greater_than_or_equal_f32s Choice, eq equal_f32s Choice,
    );

    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// `0, 1, 2, …`
    #[inline(always)]
    pub fn numbered(simd: S) -> Self {
        Self(simd, S::as_simd_f32s(&Self::NUMBERS).0[0])
    }

    /// `self × factor + term`
    #[inline(always)]
    pub fn mul_add(self, factor: impl Operand<S>, term: impl Operand<S>) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.raw(self.0), term.raw(self.0)))
    }

    /// `term − self × factor`
    #[inline(always)]
    pub fn mul_sub_from(self, factor: Self, term: Self) -> Self {
        Self(self.0, self.0.negate_mul_add_e_f32s(self.1, factor.1, term.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        Self::splat(self.0, 1.0) / self
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// For arguments up to 60.
    #[inline(always)]
    pub fn exp(self) -> Self {
        self.gt(-EXP_FLOOR).pick(exp_in_range(self.max(-EXP_FLOOR)), 0.0)
    }

    /// For positive normal arguments: `n ln 2 + ln m`, with `m` within a factor √2 of 1.
    #[inline(always)]
    pub fn ln(self) -> Self {
        const LEAST: u32 = FRAC_1_SQRT_2.to_bits();
        let simd = self.0;
        let bits = simd.add_u32s(self.bits(), simd.splat_u32s(1f32.to_bits() - LEAST));
        let exponent = simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(MANTISSA_BITS));
        let exponent = simd.or_u32s(exponent, simd.splat_u32s(UNIT_STEPS.to_bits()));
        let n = Self::from_bits(simd, exponent) - (UNIT_STEPS + 127.0);
        let mantissa = simd.and_u32s(bits, simd.splat_u32s((1 << MANTISSA_BITS) - 1));
        let m = Self::from_bits(simd, simd.add_u32s(mantissa, simd.splat_u32s(LEAST)));
        // ln m = 2 artanh z
        let z = (m - 1.0) / (m + 1.0);
        n.mul_add(LN_2, z * (z * z).polynomial([2. / 7., 2. / 5., 2. / 3., 2.]))
    }

    /// `ln(1 + x)` for `x` from 0 to 1, precise also for the smallest.
    #[inline(always)]
    pub fn ln_1p(self) -> Self {
        let z = self / (self + 2.0);
        z * (z * z).polynomial([2. / 13., 2. / 11., 2. / 9., 2. / 7., 2. / 5., 2. / 3., 2.])
    }

    /// `σ(x)` and `σ(−x)`, each precise also where it is tiny.
    #[inline(always)]
    pub fn sigmoids(self) -> (Self, Self) {
        let tail = (-self.abs()).exp();
        let large = (tail + 1.0).recip();
        let (small, is_positive) = (tail * large, self.gt(0.0));
        (is_positive.pick(large, small), is_positive.pick(small, large))
    }

    #[inline(always)]
    fn bits(self) -> S::u32s {
        self.0.transmute_u32s_f32s(self.1)
    }

    #[inline(always)]
    fn from_bits(simd: S, bits: S::u32s) -> Self {
        Self(simd, simd.transmute_f32s_u32s(bits))
    }
}

impl<S: Simd> Number for Lanes<S> {
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, term: Self) -> Self {
        self.mul_add(factor, term)
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        let shift = self.0.splat_u32s(MANTISSA_BITS);
        Self::from_bits(self.0, self.0.wrapping_dyn_shl_u32s(self.bits(), shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_are_as_precise_as_f32() {
        let error =
            |found: Lanes<pulp::Scalar>, exact: f64| (f64::from(found.1) / exact - 1.0).abs();
        let lanes = |x: f32| Lanes::splat(pulp::Scalar::new(), x);
        for step in -5_999..6_000 {
            let x = step as f32 / 100.0 + 0.003;
            let (power, tail) = (x.exp(), (-x.abs()).exp());
            assert!(error(lanes(x).exp(), f64::from(x).exp()) < 4e-7, "exp {x}");
            assert!(error(lanes(power).ln(), f64::from(power).ln()) < 4e-7, "ln {power}");
            assert!(error(lanes(tail).ln_1p(), f64::from(tail).ln_1p()) < 4e-7, "ln_1p {tail}");
        }
        assert_eq!([lanes(-1e30).exp().1, lanes(0.0).exp().1, lanes(1.0).ln().1], [0.0, 1.0, 0.0]);
    }
}
