//! Passes over rows where they lie, for losses with too little work to be worth packing a list.
//! Lanes past a row's end are loaded as 0, so a mask counts them as padding.

use fused_ops::lanes::Lanes;
use pulp::Simd;

/// Calls `work` with each block of `rows`, which are as long as the first.
#[inline(always)]
pub fn read<S: Simd, const N: usize>(
    simd: S,
    rows: [&[f32]; N],
    mut work: impl FnMut([Lanes<S>; N]),
) {
    update(
        simd,
        rows,
        [],
        #[inline(always)]
        |blocks, _| work(blocks),
    );
}

/// The same, with blocks of `outputs` that it may change.
#[inline(always)]
pub fn update<S: Simd, const N: usize, const M: usize>(
    simd: S,
    mut rows: [&[f32]; N],
    mut outputs: [&mut [f32]; M],
    mut work: impl FnMut([Lanes<S>; N], &mut [Lanes<S>; M]),
) {
    let (items, zero) = (rows[0].len(), Lanes::splat(simd, 0.0));
    for row in &mut rows {
        *row = &row[..items];
    }
    for output in &mut outputs {
        *output = &mut std::mem::take(output)[..items];
    }
    let (mut given, mut changed) = ([zero; N], [zero; M]);
    for block in 0..items / S::F32_LANES {
        for at in 0..N {
            given[at].1 = S::as_simd_f32s(rows[at]).0[block];
        }
        for at in 0..M {
            changed[at].1 = S::as_simd_f32s(outputs[at]).0[block];
        }
        work(given, &mut changed);
        for at in 0..M {
            S::as_mut_simd_f32s(outputs[at]).0[block] = changed[at].1;
        }
    }
    if items % S::F32_LANES > 0 {
        for at in 0..N {
            given[at].1 = simd.partial_load_f32s(S::as_simd_f32s(rows[at]).1);
        }
        for at in 0..M {
            changed[at].1 = simd.partial_load_f32s(S::as_simd_f32s(outputs[at]).1);
        }
        work(given, &mut changed);
        for at in 0..M {
            simd.partial_store_f32s(S::as_mut_simd_f32s(outputs[at]).1, changed[at].1);
        }
    }
}
