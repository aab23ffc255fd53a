//! The cases of the layers that most backbones and encoders have.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;

use super::{Comparison, Cpu, Input, compare, constant, numbers, outcome_at};
use crate::kernels::{
    Attention, Dense, Dropout, FrozenNorm, Gelu, Layer, LayerNorm, Lstm, Mask, Prepared, Product,
    SumRows, Tail,
};
use crate::layers::{Convolution, max_pool};

fn mask() -> Mask {
    Mask::new([1, 2], 0.3)
}

pub fn sums_of_rows<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    // Two of the three rows are taken often enough for three rounds of sums.
    for (rows, taken, width) in [(5, 3, 7), (3, 13_000, 1), (40, 300, 768)] {
        let select = |_| SumRows::select((0..taken).map(|at| at * at % rows));
        compare::<B, _>(comparison, dtype, &[Input::state([rows, width], 1.0)], select);
        let sum = |dtype| select(dtype).transposed(rows);
        compare::<B, _>(comparison, dtype, &[Input::state([taken, width], 1.0)], sum);
    }
    let nothing = |_| SumRows::new(3, std::iter::empty());
    compare::<B, _>(comparison, dtype, &[Input::state([2, 4], 1.0)], nothing);
}

pub fn linear<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    let mut check = |inputs: &[Input], parts, has_bias, tail| {
        let dense =
            |factors| Dense { parts, has_bias, tail, factors, prepared: Prepared::default() };
        compare::<B, _>(comparison, dtype, inputs, dense);
    };
    // 4,096 rows split the weights' gradient, and span several of a CPU kernel's chunks.
    for [rows, inputs, outputs] in
        [[3, 5, 7], [9, 33, 1], [1, 32, 8], [4096, 37, 12], [20, 768, 768]]
    {
        let x = Input::state([rows, inputs], 1.0);
        let weight = Input::weight([inputs, outputs], (inputs as f32).sqrt().recip());
        let (bias, residual) =
            (Input::weight([1, outputs], 1.0), Input::state([rows, outputs], 1.0));
        check(&[x, weight], 1, false, Tail::None);
        check(&[x, weight, weight, weight, bias, bias, bias], 3, true, Tail::None);
        check(&[Input::state(x.shape, 3.0), weight, bias], 1, true, Tail::Gelu);
        for mask in [None, Some(mask())] {
            let tail = Tail::Norm { mask, epsilon: 0.01 };
            check(&[x, weight, bias, residual, bias, bias], 1, true, tail);
        }
    }
}

pub fn norms_and_dropout<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    for shape @ [_, width] in [[3, 5], [2000, 37], [130, 768]] {
        let (rows, row) = (Input::state(shape, 1.0), Input::weight([1, width], 1.0));
        compare::<B, _>(comparison, dtype, &[rows, row, row], |_| LayerNorm { epsilon: 0.01 });
        compare::<B, _>(comparison, dtype, &[rows], |_| Dropout(mask()));

        let (gain, shift) = (constant([1, width], 1.0), constant([1, width], 0.3));
        let frozen = FrozenNorm { gain, shift, epsilon: 0.01 };
        compare::<B, _>(comparison, dtype, &[rows], |_| frozen.clone());
        for (form, scale) in [(Gelu::Tanh, 20.0), (Gelu::Tanh, 2.0), (Gelu::Exact, 2.0)] {
            compare::<B, _>(comparison, dtype, &[Input::state(shape, scale)], |_| form);
        }
    }
}

pub fn attention<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    attend::<B>(comparison, dtype, None);
}

pub fn attention_with_dropout<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    attend::<B>(comparison, dtype, Some(mask()));
}

/// Heads of 32, 64 and 128 are on the tensor cores, where there are any.
fn attend<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType, mask: Option<Mask>) {
    // The last 40 rows are filler. The larger inputs make the running softmax rescale its sums.
    let lengths = [1, 75, 8, 32, 3];
    for (heads, width, scale) in
        [(3, 12, 3.0), (2, 70, 1.0), (1, 200, 1.0), (2, 64, 2.0), (1, 128, 2.0), (12, 768, 1.0)]
    {
        let layer =
            |factors| Attention { lengths: lengths.into(), heads, ends: None, mask, factors };
        compare::<B, _>(comparison, dtype, &[Input::state([159, 3 * width], scale)], layer);
    }
}

pub fn lstms<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    let many: Vec<_> = (0..300).map(|sequence| 1 + sequence * 7 % 11).collect();
    for (lengths, filler, hidden) in
        [(&[1][..], 0, 9), (&[4, 1], 2, 9), (&many, 5, 8), (&[2, 5, 3], 1, 256)]
    {
        let gates = Input::state([lengths.iter().sum::<usize>() + filler, 4 * hidden], 1.0);
        let weight = Input::weight([hidden, 4 * hidden], (hidden as f32).sqrt().recip());
        let lstm =
            |factors| Lstm { lengths: lengths.into(), factors, prepared: Prepared::default() };
        compare::<B, _>(comparison, dtype, &[gates, gates, weight, weight], lstm);
    }
}

/// The CPU has no kernel of ours for these.
pub fn batched_products<B: AutodiffBackend>(comparison: &mut Comparison, dtype: DType) {
    fn run<B: AutodiffBackend>(sizes: [usize; 4], dtype: DType, factors: DType) -> Vec<TensorData> {
        let [batch, m, k, n] = sizes;
        let inputs = [m, n].map(|rows| Input::weight([batch * rows, k], 1.0));
        outcome_at::<B>(&inputs, dtype, |x| {
            let [left, right] =
                [&x[0], &x[1]].map(|x| x.clone().reshape([batch as i32, -1, k as i32]));
            Product::new(factors).apply(vec![left, right.transpose()]).flatten(0, 1)
        })
    }
    for sizes in [[3, 1, 7, 5], [2, 9, 33, 1], [4, 12, 768, 20]] {
        comparison.add(
            &run::<B>(sizes, dtype, dtype),
            &run::<Cpu>(sizes, dtype, DType::F32),
            sizes,
        );
    }
}

pub fn convolutions<B: AutodiffBackend>(comparison: &mut Comparison) {
    fn map<B: Backend>(shape: [usize; 4], salt: usize) -> Tensor<B, 4> {
        numbers([1, shape.iter().product()], salt).reshape(shape)
    }
    fn run<B: Backend>([images, height, width]: [usize; 3], sizes: [usize; 4]) -> Vec<TensorData> {
        let [inputs, outputs, side, stride] = sizes;
        let bias = numbers([1, outputs], 1).squeeze_dim(0);
        let convolution =
            Convolution::<B>::new(map([outputs, inputs, side, side], 0), bias, stride);
        let input = map([images, height, width, inputs], 2);
        let linear = convolution.linear(input.clone());
        let rectified = convolution.rectified(input.clone(), Some(map(linear.dims(), 3)));
        [linear, rectified, max_pool(input)].map(Tensor::into_data).into()
    }
    // On the CPU the second map spans several products, and the first case takes Winograd's way.
    for grid in [[3, 7, 7], [1, 47, 54]] {
        for sizes in
            [[32, 48, 3, 1], [5, 3, 3, 1], [16, 16, 3, 2], [3, 4, 7, 2], [6, 5, 1, 1], [6, 5, 1, 2]]
        {
            let expected = fused_ops::plain(|| run::<Cpu>(grid, sizes));
            comparison.add(&run::<B>(grid, sizes), &expected, (grid, sizes));
        }
    }
}
