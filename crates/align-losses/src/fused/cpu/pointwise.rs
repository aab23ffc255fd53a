//! The similarities that are sums over a map's objects, and their gradients.

use fused_ops::lanes::Lanes;
use pulp::Simd;

use crate::alignment::{BuiltIn, Cosine, Dot, NegativeKl, NegativeMse};

/// What a similarity's gradients are multiplied by.
pub type Factors = [f32; 3];

/// A similarity of a map `p` to a target `t`. It is not finite unless both are.
pub trait Pointwise {
    /// Whether `slopes` needs what `add` has returned.
    const KEEPS: bool = false;

    /// Adds a block's terms. Both maps are 0 on padding.
    fn add<S: Simd>(sums: &mut [Lanes<S>; 3], p: Lanes<S>, t: Lanes<S>) -> Lanes<S>;

    /// The similarity, from its sums over so many objects.
    #[inline(always)]
    fn finish([total, ..]: [f32; 3], _objects: f32) -> (f32, Factors) {
        (total, [1.0; 3])
    }

    /// The gradients by `p` and by `t`, from both and from what was kept.
    fn slopes<S: Simd>(given: [Lanes<S>; 3], factors: Factors) -> [Lanes<S>; 2];
}

impl Pointwise for Dot {
    #[inline(always)]
    fn add<S: Simd>([total, ..]: &mut [Lanes<S>; 3], p: Lanes<S>, t: Lanes<S>) -> Lanes<S> {
        *total = p.mul_add(t, *total);
        p
    }

    #[inline(always)]
    fn slopes<S: Simd>([p, t, _]: [Lanes<S>; 3], [scale, ..]: Factors) -> [Lanes<S>; 2] {
        [t * scale, p * scale]
    }
}

impl Pointwise for NegativeMse {
    #[inline(always)]
    fn add<S: Simd>([total, ..]: &mut [Lanes<S>; 3], p: Lanes<S>, t: Lanes<S>) -> Lanes<S> {
        *total = (p - t).mul_sub_from(p - t, *total);
        p
    }

    #[inline(always)]
    fn finish([total, ..]: [f32; 3], objects: f32) -> (f32, Factors) {
        (total * objects.recip(), [2.0 * objects.recip(); 3])
    }

    #[inline(always)]
    fn slopes<S: Simd>([p, t, _]: [Lanes<S>; 3], [scale, ..]: Factors) -> [Lanes<S>; 2] {
        let by_target = (p - t) * scale;
        [-by_target, by_target]
    }
}

impl Pointwise for Cosine {
    #[inline(always)]
    fn add<S: Simd>([pt, pp, tt]: &mut [Lanes<S>; 3], p: Lanes<S>, t: Lanes<S>) -> Lanes<S> {
        (*pt, *pp, *tt) = (p.mul_add(t, *pt), p.mul_add(p, *pp), t.mul_add(t, *tt));
        p
    }

    #[inline(always)]
    fn finish([pt, pp, tt]: [f32; 3], _: f32) -> (f32, Factors) {
        let scale = (pp * tt).max(BuiltIn::MIN_SQUARED_NORMS).sqrt().recip();
        let (cosine, is_clamped) = (pt * scale, pp * tt < BuiltIn::MIN_SQUARED_NORMS);
        (cosine, if is_clamped { [scale, 0.0, 0.0] } else { [scale, -cosine / pp, -cosine / tt] })
    }

    #[inline(always)]
    fn slopes<S: Simd>([p, t, _]: [Lanes<S>; 3], [scale, own, target]: Factors) -> [Lanes<S>; 2] {
        [p.mul_add(own, t * scale), t.mul_add(target, p * scale)]
    }
}

impl Pointwise for NegativeKl {
    const KEEPS: bool = true;

    #[inline(always)]
    fn add<S: Simd>([total, ..]: &mut [Lanes<S>; 3], p: Lanes<S>, t: Lanes<S>) -> Lanes<S> {
        let (own, target) = (p + BuiltIn::KL_EPSILON, t + BuiltIn::KL_EPSILON);
        let inverse = own.recip();
        let log_ratio = own.min(target).gt(0.0).pick((target * inverse).ln(), f32::NAN);
        *total = *total + p.mul_add(log_ratio, t * 0.0);
        p.mul_sub_from(inverse, log_ratio)
    }

    #[inline(always)]
    fn slopes<S: Simd>([p, t, by_map]: [Lanes<S>; 3], [scale, ..]: Factors) -> [Lanes<S>; 2] {
        [by_map * scale, p * scale * (t + BuiltIn::KL_EPSILON).recip()]
    }
}
