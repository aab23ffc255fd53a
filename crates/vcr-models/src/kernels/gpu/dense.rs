//! Linear layers with their tails, and dropout. The bias is added by the tail's kernel.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::columns::{column_sums, first_row, parts_grid, row_step, split_columns, sum_down};
use super::mask::{self, Keys};
use super::norm::{Normed, Summands};
use super::product::{product, transposed, weight_gradient};
use super::{dims, splat, vector_size, vector_size_of, widen};
use crate::kernels::dense::DenseInputs;
use crate::kernels::{Dense, Dropout, Gelu, Mask, Tail, unpack};

const ONE_OVER_ROOT_TAU: f32 = 0.398_942_3;

/// What a tail keeps for its backward pass.
enum Saved<R: CubeRuntime> {
    Nothing,
    /// GELU's input without the bias, and any bias.
    Gelu(Box<(CubeTensor<R>, Option<CubeTensor<R>>)>),
    Norm(Box<Normed<R>>),
}

pub fn dense<R: CubeRuntime>(dense: Dense, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let DenseInputs { rows, weights, biases, tail } = dense.split(inputs);
    let Dense { parts, has_bias, factors, .. } = dense;
    let (weight, bias) = dense.prepared.get_or_make(|| {
        (side_by_side(weights, factors), has_bias.then(|| side_by_side(biases, DType::F32)))
    });
    let (dtype, rows) = (rows.dtype, cast(rows, factors));
    let sums = product(&rows, &weight, dtype);
    let (output, saved) = match dense.tail {
        Tail::None => (add_bias(sums, bias.as_ref()), Saved::Nothing),
        Tail::Gelu => (biased_gelu(&sums, bias.as_ref()), Saved::Gelu(Box::new((sums, bias)))),
        Tail::Norm { mask, epsilon } => {
            let [residual, gain, shift] = unpack(tail);
            let summands = Summands { bias, mask, residual };
            let (output, normed) = Normed::new(sums, Some(summands), gain, &shift, epsilon);
            (output, Saved::Norm(Box::new(normed)))
        }
    };

    Outputs::new(output, move |gradient, needed| {
        let (gradient, of_bias, of_tail) = match saved {
            Saved::Nothing => (gradient, None, Vec::new()),
            Saved::Gelu(saved) => {
                let (sums, bias) = *saved;
                let of_bias = through_gelu(&sums, bias.as_ref(), &gradient);
                (sums, Some(of_bias), Vec::new())
            }
            Saved::Norm(normed) => {
                let (of_update, of_bias, of_tail) = normed.backward(&gradient);
                (of_update, Some(of_bias), of_tail.into())
            }
        };
        let mut of_biases = Vec::new();
        if has_bias {
            of_biases =
                split_columns(of_bias.unwrap_or_else(|| column_sums(gradient.clone())), parts);
        }
        let gradient = cast(gradient, factors);
        let mut gradients =
            vec![needed[0].then(|| product(&gradient, &transposed(&weight), dtype))];
        if needed[1..=parts].contains(&true) {
            gradients.extend(
                split_columns(weight_gradient(&rows, &gradient), parts).into_iter().map(Some),
            );
        }
        gradients.resize(1 + parts, None);
        gradients.extend(of_biases.into_iter().chain(of_tail).map(Some));
        gradients
    })
}

/// Equally large matrices as one, of type `dtype`.
pub fn side_by_side<R: CubeRuntime>(mut parts: Vec<CubeTensor<R>>, dtype: DType) -> CubeTensor<R> {
    if parts.len() == 1 {
        return into_contiguous(cast(parts.remove(0), dtype));
    }
    let [rows, width] = dims(&parts[0]);
    let (size, joined) = (vector_size(width), empty(&parts[0], [rows, parts.len() * width], dtype));
    for (number, part) in parts.iter().enumerate() {
        let (count, cube) = grid(part, rows * width / size);
        let (from, to, vectors) = (array(part), array(&joined), width / size);
        place_part::launch(
            &part.client,
            count,
            cube,
            size,
            from,
            to,
            vectors,
            number,
            parts.len(),
            dtype.into(),
        );
    }
    joined
}

pub fn add_bias<R: CubeRuntime>(
    sums: CubeTensor<R>,
    bias: Option<&CubeTensor<R>>,
) -> CubeTensor<R> {
    if let Some(bias) = bias {
        let (count, cube, size) = for_each_vector(&sums);
        add_row::launch(
            &sums.client,
            count,
            cube,
            size,
            array(&sums),
            array(bias),
            sums.dtype.into(),
        );
    }
    sums
}

fn biased_gelu<R: CubeRuntime>(
    sums: &CubeTensor<R>,
    bias: Option<&CubeTensor<R>>,
) -> CubeTensor<R> {
    let (count, cube, size) = for_each_vector(sums);
    let output = empty(sums, dims(sums), sums.dtype);
    let (row, dtype) = (array(bias.unwrap_or(sums)), sums.dtype.into());
    bias_gelu::launch(
        &sums.client,
        count,
        cube,
        size,
        array(sums),
        row,
        array(&output),
        bias.is_some(),
        dtype,
    );
    output
}

/// Overwrites `sums` with their gradient, and returns the bias's.
fn through_gelu<R: CubeRuntime>(
    sums: &CubeTensor<R>,
    bias: Option<&CubeTensor<R>>,
    gradient: &CubeTensor<R>,
) -> CubeTensor<R> {
    assert_eq!(sums.dtype, gradient.dtype);
    let ([rows, width], size) = (dims(sums), vector_size_of(sums));
    let (count, cube, parts) = parts_grid(rows, width / size);
    let of_bias = empty(sums, [parts, width], DType::F32);
    gelu_backward::launch(
        &sums.client,
        count,
        cube,
        size,
        array(sums),
        array(bias.unwrap_or(gradient)),
        array(gradient),
        array(&of_bias),
        width / size,
        bias.is_some(),
        sums.dtype.into(),
    );
    column_sums(of_bias)
}

pub fn dropout<R: CubeRuntime>(
    Dropout(mask): Dropout,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    Outputs::new(masked(&inputs[0], mask), move |gradient, _| vec![Some(masked(&gradient, mask))])
}

fn masked<R: CubeRuntime>(input: &CubeTensor<R>, mask: Mask) -> CubeTensor<R> {
    let (count, cube, size) = for_each_vector(input);
    let output = empty(input, dims(input), input.dtype);
    let (keys, dtype) = (mask::keys(Some(mask)), input.dtype.into());
    drop_out::launch(&input.client, count, cube, size, array(input), array(&output), keys, dtype);
    output
}

pub fn gelu<R: CubeRuntime>(form: Gelu, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
    let [input] = unpack(inputs);
    let launch = move |gradient: Option<&CubeTensor<R>>| {
        let (count, cube, size) = for_each_vector(&input);
        let output = empty(&input, dims(&input), input.dtype);
        activate::launch(
            &input.client,
            count,
            cube,
            size,
            array(&input),
            array(gradient.unwrap_or(&input)),
            array(&output),
            Gelu::LINEAR,
            Gelu::CUBIC,
            form == Gelu::Tanh,
            gradient.is_some(),
            input.dtype.into(),
        );
        output
    };
    Outputs::new(launch(None), move |gradient, _| vec![Some(launch(Some(&gradient)))])
}

/// A grid with a unit for each vector of `matrix`, and their size.
pub fn for_each_vector<R: CubeRuntime>(matrix: &CubeTensor<R>) -> (CubeCount, CubeDim, usize) {
    let size = vector_size_of(matrix);
    let (count, cube) = grid(matrix, matrix.meta.num_elements() / size);
    (count, cube, size)
}

#[cube(launch)]
fn place_part<F: Float, N: Size>(
    part: &Array<Vector<f32, N>>,
    joined: &mut Array<Vector<F, N>>,
    vectors: usize,
    number: usize,
    parts: usize,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < part.len() {
        let row = ABSOLUTE_POS / vectors;
        joined[(row * parts + number) * vectors + ABSOLUTE_POS % vectors] =
            Vector::cast_from(part[ABSOLUTE_POS]);
    }
}

#[cube(launch)]
fn add_row<F: Float, N: Size>(
    sums: &mut Array<Vector<F, N>>,
    row: &Array<Vector<f32, N>>,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < sums.len() {
        let sum = widen::<F, N>(sums[ABSOLUTE_POS]) + row[ABSOLUTE_POS % row.len()];
        sums[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

#[cube(launch)]
fn activate<F: Float, N: Size>(
    input: &Array<Vector<F, N>>,
    gradient: &Array<Vector<F, N>>,
    output: &mut Array<Vector<F, N>>,
    linear: f32,
    cubic: f32,
    #[comptime] by_tanh: bool,
    #[comptime] backwards: bool,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < input.len() {
        let (x, one) = (widen::<F, N>(input[ABSOLUTE_POS]), splat::<N>(1.0f32));
        let below = if by_tanh {
            let exponent = x * (splat::<N>(-linear) - x * x * splat::<N>(cubic));
            // A shader need not handle infinity.
            one / (one + Vector::exp(min(exponent, splat::<N>(80.0f32))))
        } else {
            normal::<N>(x)
        };
        let mut found = x * below;
        if backwards {
            let density = if by_tanh {
                below * (one - below) * (splat::<N>(linear) + x * x * splat::<N>(3.0 * cubic))
            } else {
                Vector::exp(x * x * splat::<N>(-0.5f32)) * splat::<N>(ONE_OVER_ROOT_TAU)
            };
            found = widen::<F, N>(gradient[ABSOLUTE_POS]) * (below + x * density);
        }
        output[ABSOLUTE_POS] = Vector::cast_from(found);
    }
}

/// The standard normal's distribution function.
#[cube]
fn normal<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let half = splat::<N>(0.5f32);
    Vector::erf(x * splat::<N>(FRAC_1_SQRT_2)) * half + half
}

#[cube(launch)]
fn bias_gelu<F: Float, N: Size>(
    sums: &Array<Vector<F, N>>,
    bias: &Array<Vector<f32, N>>,
    output: &mut Array<Vector<F, N>>,
    #[comptime] has_bias: bool,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < sums.len() {
        let mut x = widen::<F, N>(sums[ABSOLUTE_POS]);
        if has_bias {
            x += bias[ABSOLUTE_POS % bias.len()];
        }
        output[ABSOLUTE_POS] = Vector::cast_from(x * normal::<N>(x));
    }
}

/// Each part of the rows gives a row of `of_bias`.
#[cube(launch)]
fn gelu_backward<F: Float, N: Size>(
    values: &mut Array<Vector<F, N>>,
    bias: &Array<Vector<f32, N>>,
    gradient: &Array<Vector<F, N>>,
    of_bias: &mut Array<Vector<f32, N>>,
    vectors: usize,
    #[comptime] has_bias: bool,
    #[define(F)] _dtype: StorageType,
) {
    let column = ABSOLUTE_POS_X as usize;
    let mut sum = splat::<N>(0.0f32);
    if column < vectors {
        let shift = if has_bias { bias[column] } else { splat::<N>(0.0f32) };
        for row in range_stepped(first_row(), values.len() / vectors, row_step()) {
            let at = row * vectors + column;
            let x = widen::<F, N>(values[at]) + shift;
            let bell = Vector::exp(x * x * splat::<N>(-0.5f32));
            let slope = normal::<N>(x) + x * bell * splat::<N>(ONE_OVER_ROOT_TAU);
            let found = widen::<F, N>(gradient[at]) * slope;
            values[at] = Vector::cast_from(found);
            sum += found;
        }
    }
    sum = sum_down::<N>(sum);
    if column < vectors && UNIT_POS_Y == 0 {
        of_bias[CUBE_POS_Y as usize * vectors + column] = sum;
    }
}

#[cube(launch)]
fn drop_out<F: Float, N: Size>(
    input: &Array<Vector<F, N>>,
    output: &mut Array<Vector<F, N>>,
    keys: &Keys,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < input.len() {
        let kept = widen::<F, N>(input[ABSOLUTE_POS]) * mask::factors::<N>(keys, ABSOLUTE_POS);
        output[ABSOLUTE_POS] = Vector::cast_from(kept);
    }
}
