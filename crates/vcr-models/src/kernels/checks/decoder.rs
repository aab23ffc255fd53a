//! The cases of a decoder's kernels.

use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use fused_ops::Target;

use super::{Comparison, Input, by_kernel, compare, constant, numbers};
use crate::decoder::SelfAttention;
use crate::kernels::{
    Adapted, Attention, Constant, LogLikelihood, Prepared, Residual, RmsNorm, Rotary, SwiGlu,
    target, with_gradient_checkpointing,
};
use crate::layers::starts;

/// A prefix of 40 tokens with three replies, one of 2 with one, and 8 rows of filler.
fn shared_prefixes(heads: usize, factors: DType) -> Attention {
    let runs = [(40, 109), (1, 41), (35, 76), (33, 109), (2, 114), (3, 114)];
    let ends = runs.into_iter().flat_map(|(tokens, end)| vec![end; tokens]).collect();
    Attention { lengths: vec![109, 5], heads, ends: Some(ends), mask: None, factors }
}

fn adapted(inputs: usize, parts: &[usize], factors: DType) -> Adapted {
    let parts_from = starts(parts).into_iter().zip(parts);
    Adapted {
        weight: constant([parts.iter().sum(), inputs], (inputs as f32).sqrt().recip()),
        bias: None,
        parts: parts_from.map(|(start, width)| start..start + width).collect(),
        scale: 0.7,
        factors,
        may_round: false,
        exact_rows: vec![0],
        is_replayed: false,
        prepared: Prepared::default(),
    }
}

/// Of rank 3.
fn adapter(inputs: usize, parts: &[usize]) -> [Input; 2] {
    let down = Input::weight([3 * parts.len(), inputs], (inputs as f32).sqrt().recip());
    [down, Input::weight([3, parts.iter().sum()], 0.3)]
}

fn rotary(rows: usize, heads: usize, group: usize, width: usize) -> Rotary {
    Rotary { angles: constant([rows, width], 0.4), heads, group }
}

fn norm(width: usize) -> RmsNorm {
    RmsNorm { gain: constant([1, width], 1.0), epsilon: 0.01 }
}

/// The CPU multiplies by frozen weights in 16-bit integers.
fn allow_fixed_point<B: AutodiffBackend>(comparison: &mut Comparison) {
    if target::<B>() == Some(Target::Cpu) {
        comparison.allowed = 5e-4;
    }
}

pub fn causal_attention<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    for (heads, width, scale) in [(3, 12, 3.0), (2, 64, 2.0), (2, 128, 2.0), (2, 256, 2.0)] {
        let input = Input::state([122, 3 * width], scale);
        compare::<B, _>(comparison, dtype, &[input], |factors| shared_prefixes(heads, factors));
    }
    // The CPU cuts a sequence with so many long replies into several.
    if target::<B>() == Some(Target::Cpu) {
        let runs = [(9, 369), (70, 79), (70, 149), (130, 279), (90, 369), (2, 374), (3, 374)];
        let ends = || Some(runs.into_iter().flat_map(|(tokens, end)| vec![end; tokens]).collect());
        let attention = |factors| Attention {
            lengths: vec![369, 5],
            heads: 2,
            ends: ends(),
            mask: None,
            factors,
        };
        compare::<B, _>(comparison, dtype, &[Input::state([374, 36], 2.0)], attention);
    }
}

pub fn steps<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    for (rows, heads, group, width) in [(3, 2, 1, 6), (130, 9, 3, 64)] {
        let all = heads * width;
        compare::<B, _>(comparison, dtype, &[Input::state([rows, all], 1.0)], |_| norm(all));
        compare::<B, _>(comparison, dtype, &[Input::state([rows, 2 * all], 4.0)], |_| SwiGlu);
        let projected = Input::state([rows, all + 2 * all / group], 1.0);
        compare::<B, _>(comparison, dtype, &[projected], |_| rotary(rows, heads, group, width));
        let gain = constant([heads + heads / group, width], 1.0);
        compare::<B, _>(comparison, dtype, &[projected], |_| RmsNorm {
            gain: gain.clone(),
            epsilon: 0.01,
        });
    }
}

pub fn adapted_layers<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    allow_fixed_point::<B>(comparison);
    for (rows, inputs, parts) in [(1, 5, &[7][..]), (2048, 9, &[4, 6]), (20, 576, &[576, 192, 192])]
    {
        let [down, up] = adapter(inputs, parts);
        for may_round in [false, true] {
            let bias = || may_round.then(|| constant([1, parts.iter().sum()], 1.0));
            let layer =
                |factors| Adapted { may_round, bias: bias(), ..adapted(inputs, parts, factors) };
            compare::<B, _>(
                comparison,
                dtype,
                &[Input::state([rows, inputs], 1.0), down, up],
                layer,
            );
        }
    }
    for (rows, width, tokens) in [(1, 5, 7), (9, 32, 4928)] {
        let head = |factors| LogLikelihood {
            weight: constant([tokens, width], 0.3),
            targets: (0..rows).map(|row| ((row * 1231 + 6) % tokens) as u32).collect(),
            factors,
            is_training: true,
        };
        compare::<B, _>(comparison, dtype, &[Input::weight([rows, width], 1.0)], head);
    }
}

/// Without adapters. The third spans several runs of blocks, in both directions.
pub fn weights_held_once<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    allow_fixed_point::<B>(comparison);
    let mut cases = vec![
        (1, [7, 6], DType::BF16),
        (13, [70, 132], DType::BF16),
        (2, [800, 777], DType::F16),
        (3, [9, 12], DType::F32),
    ];
    // More than one of the CPU's slabs.
    if target::<B>() == Some(Target::Cpu) {
        cases.push((2, [2100, 1000], DType::BF16));
    }
    for (rows, shape @ [outputs, inputs], saved) in cases {
        let values = (numbers::<Flex>(shape, 7) / (inputs as f32).sqrt()).into_data();
        let weight = Constant::stacked(vec![values.convert_dtype(saved)], true);
        for may_round in [false, true] {
            let frozen =
                Adapted::frozen(weight.clone(), Some(constant([1, outputs], 1.0)), may_round);
            let layer = |factors| Adapted { factors, exact_rows: vec![0], ..frozen.clone() };
            compare::<B, _>(comparison, dtype, &[Input::state([rows, inputs], 1.0)], layer);
        }
    }
}

/// Gradient checkpointing must also change no bit of it.
pub fn block<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    allow_fixed_point::<B>(comparison);
    let states = [Input::state([122, 8], 1.0)];
    let inputs = [&states[..], &adapter(8, &[16, 8, 8]), &adapter(16, &[8])].concat();
    let block = |factors| {
        let self_attn = SelfAttention {
            input_layernorm: norm(8),
            qkv_proj: adapted(8, &[16, 8, 8], factors),
            qk_norm: Some(RmsNorm { gain: constant([3, 8], 1.0), epsilon: 0.01 }),
            rotary: rotary(122, 2, 2, 8),
            o_proj: adapted(16, &[8], factors),
        };
        Residual::new((self_attn, shared_prefixes(2, factors)))
    };
    compare::<B, _>(comparison, dtype, &inputs, block);
    let [replayed, kept] = [true, false].map(|is_on| {
        with_gradient_checkpointing(is_on, || by_kernel::<B, _>(dtype, &inputs, block(dtype)))
    });
    let allowed = std::mem::replace(&mut comparison.allowed, 0.0);
    comparison.add(&replayed, &kept, "gradient checkpointing");
    comparison.allowed = allowed;
}
