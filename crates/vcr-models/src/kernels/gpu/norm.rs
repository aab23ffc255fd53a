//! Layer norm, alone or after a bias, dropout and a residual. A group of lanes takes each row.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::columns::{column_sums, first_row, parts_grid, row_step, split_columns, sum_down};
use super::constant::resident;
use super::mask::{self, Keys};
use super::{dims, most_lanes, splat, sum_lanes, vector_size_of, widen};
use crate::kernels::{FrozenNorm, LayerNorm, Mask, unpack};

pub fn layer_norm<R: CubeRuntime>(
    norm: LayerNorm,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let [rows, gain, shift] = unpack(inputs);
    let (output, normed) = Normed::new(rows, None, gain, &shift, norm.epsilon);
    Outputs::new(output, move |gradient, _| normed.backward(&gradient).2.map(Some).into())
}

pub fn frozen_norm<R: CubeRuntime>(
    norm: FrozenNorm,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let [rows] = unpack(inputs);
    let [gain, shift] = [norm.gain, norm.shift].map(|row| resident(&row, &rows, DType::F32));
    let (output, normed) = Normed::new(rows, None, gain, &shift, norm.epsilon);
    Outputs::new(output, move |gradient, _| vec![Some(normed.of_rows(&gradient).0)])
}

/// Turns rows into `dropout(rows + bias) + residual`, in place.
pub struct Summands<R: CubeRuntime> {
    pub bias: Option<CubeTensor<R>>,
    pub mask: Option<Mask>,
    pub residual: CubeTensor<R>,
}

/// What the backward pass needs.
pub struct Normed<R: CubeRuntime> {
    rows: CubeTensor<R>,
    gain: CubeTensor<R>,
    /// Each row's mean, and the inverse of its deviation.
    statistics: CubeTensor<R>,
    mask: Option<Mask>,
}

impl<R: CubeRuntime> Normed<R> {
    /// Also returns the output.
    pub fn new(
        rows: CubeTensor<R>,
        summands: Option<Summands<R>>,
        gain: CubeTensor<R>,
        shift: &CubeTensor<R>,
        epsilon: f64,
    ) -> (CubeTensor<R>, Self) {
        let ([height, width], lanes) = (dims(&rows), most_lanes(&rows));
        let (output, statistics) =
            (empty(&rows, [height, width], rows.dtype), empty(&rows, [height, 2], DType::F32));
        let (bias, mask, residual) = match &summands {
            Some(Summands { bias, mask, residual }) => (bias.as_ref(), *mask, residual),
            None => (None, None, &rows),
        };
        assert_eq!(rows.dtype, residual.dtype);
        let (count, cube) = grid(&rows, height * lanes);
        norm_rows::launch(
            &rows.client,
            count,
            cube,
            vector_size_of(&rows),
            array(&rows),
            array(bias.unwrap_or(&gain)),
            array(residual),
            array(&gain),
            array(shift),
            array(&output),
            array(&statistics),
            mask::keys(mask),
            epsilon as f32,
            bias.is_some(),
            mask.is_some(),
            summands.is_some(),
            lanes,
            rows.dtype.into(),
        );
        (output, Self { rows, gain, statistics, mask })
    }

    /// The gradients of the rows before any summand, and of their sum.
    fn of_rows(&self, gradient: &CubeTensor<R>) -> (CubeTensor<R>, CubeTensor<R>) {
        let &Self { ref rows, ref gain, ref statistics, mask } = self;
        assert_eq!(rows.dtype, gradient.dtype);
        let ([height, width], lanes) = (dims(rows), most_lanes(rows));
        let (size, dtype) = (vector_size_of(rows), rows.dtype);
        let of_sum = empty(rows, [height, width], dtype);
        let of_rows =
            if mask.is_some() { empty(rows, [height, width], dtype) } else { of_sum.clone() };
        let (count, cube) = grid(rows, height * lanes);
        norm_rows_backward::launch(
            &rows.client,
            count,
            cube,
            size,
            array(rows),
            array(gain),
            array(statistics),
            array(gradient),
            array(&of_sum),
            array(&of_rows),
            mask::keys(mask),
            mask.is_some(),
            lanes,
            dtype.into(),
        );
        (of_rows, of_sum)
    }

    /// The gradients of the rows before any summand and of the bias, and then those of their sum,
    /// the gain and the shift.
    pub fn backward(
        self,
        gradient: &CubeTensor<R>,
    ) -> (CubeTensor<R>, CubeTensor<R>, [CubeTensor<R>; 3]) {
        let ((of_rows, of_sum), Self { rows, statistics, .. }) = (self.of_rows(gradient), self);
        let ([height, width], size, dtype) = (dims(&rows), vector_size_of(&rows), rows.dtype);
        let (count, cube, parts) = parts_grid(height, width / size);
        let sums = empty(&rows, [parts, 3 * width], DType::F32);
        norm_columns_backward::launch(
            &rows.client,
            count,
            cube,
            size,
            array(&rows),
            array(&statistics),
            array(gradient),
            array(&of_rows),
            array(&sums),
            width / size,
            dtype.into(),
        );
        let [of_gain, of_shift, of_bias] = unpack(split_columns(column_sums(sums), 3));
        (of_rows, of_bias, [of_sum, of_gain, of_shift])
    }
}

#[cube]
fn standardised<F: Float, N: Size>(values: Vector<F, N>, mean: f32, scale: f32) -> Vector<f32, N> {
    (widen::<F, N>(values) - splat::<N>(mean)) * splat::<N>(scale)
}

#[cube(launch)]
fn norm_rows<F: Float, N: Size>(
    rows: &mut Array<Vector<F, N>>,
    bias: &Array<Vector<f32, N>>,
    residual: &Array<Vector<F, N>>,
    gain: &Array<Vector<f32, N>>,
    shift: &Array<Vector<f32, N>>,
    output: &mut Array<Vector<F, N>>,
    statistics: &mut Array<f32>,
    keys: &Keys,
    epsilon: f32,
    #[comptime] has_bias: bool,
    #[comptime] has_mask: bool,
    #[comptime] has_residual: bool,
    #[comptime] lanes: usize,
    #[define(F)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / lanes;
    let lane = ABSOLUTE_POS % lanes;
    let first = row * gain.len();
    // Units past the last row stay, for their plane's sake, and get no columns.
    let vectors = select(first < rows.len(), gain.len(), 0usize);
    let width = f32::cast_from(gain.len() * N::value());

    let mut sum = splat::<N>(0.0f32);
    for column in range_stepped(lane, vectors, lanes) {
        let mut x = widen::<F, N>(rows[first + column]);
        if has_bias {
            x += bias[column];
        }
        if has_mask {
            x *= mask::factors::<N>(keys, first + column);
        }
        if has_residual {
            let stored = Vector::<F, N>::cast_from(x + widen::<F, N>(residual[first + column]));
            rows[first + column] = stored;
            x = widen::<F, N>(stored);
        }
        sum += x;
    }
    let mean = sum_lanes::<N>(sum, lanes) / width;

    let mut squares = splat::<N>(0.0f32);
    for column in range_stepped(lane, vectors, lanes) {
        let centred = widen::<F, N>(rows[first + column]) - splat::<N>(mean);
        squares += centred * centred;
    }
    let scale = 1.0 / f32::sqrt(sum_lanes::<N>(squares, lanes) / width + epsilon);

    for column in range_stepped(lane, vectors, lanes) {
        let unit = standardised::<F, N>(rows[first + column], mean, scale);
        output[first + column] = Vector::cast_from(unit * gain[column] + shift[column]);
    }
    if lane == 0 && vectors > 0 {
        statistics[2 * row] = mean;
        statistics[2 * row + 1] = scale;
    }
}

#[cube(launch)]
fn norm_rows_backward<F: Float, N: Size>(
    rows: &Array<Vector<F, N>>,
    gain: &Array<Vector<f32, N>>,
    statistics: &Array<f32>,
    gradient: &Array<Vector<F, N>>,
    of_sum: &mut Array<Vector<F, N>>,
    of_rows: &mut Array<Vector<F, N>>,
    keys: &Keys,
    #[comptime] has_mask: bool,
    #[comptime] lanes: usize,
    #[define(F)] _dtype: StorageType,
) {
    let is_real = ABSOLUTE_POS / lanes * gain.len() < rows.len();
    let row = select(is_real, ABSOLUTE_POS / lanes, 0usize);
    let lane = ABSOLUTE_POS % lanes;
    let first = row * gain.len();
    let vectors = select(is_real, gain.len(), 0usize);
    let width = f32::cast_from(gain.len() * N::value());
    let mean = statistics[2 * row];
    let scale = statistics[2 * row + 1];

    let mut levels = splat::<N>(0.0f32);
    let mut slopes = splat::<N>(0.0f32);
    for column in range_stepped(lane, vectors, lanes) {
        let of_unit = widen::<F, N>(gradient[first + column]) * gain[column];
        levels += of_unit;
        slopes += of_unit * standardised::<F, N>(rows[first + column], mean, scale);
    }
    let level = splat::<N>(sum_lanes::<N>(levels, lanes) / width);
    let slope = splat::<N>(sum_lanes::<N>(slopes, lanes) / width);

    for column in range_stepped(lane, vectors, lanes) {
        let of_unit = widen::<F, N>(gradient[first + column]) * gain[column];
        let unit = standardised::<F, N>(rows[first + column], mean, scale);
        let found = (of_unit - level - unit * slope) * splat::<N>(scale);
        of_sum[first + column] = Vector::cast_from(found);
        if has_mask {
            of_rows[first + column] =
                Vector::cast_from(found * mask::factors::<N>(keys, first + column));
        }
    }
}

/// Each part of the rows gives a row of `sums`: the gradients of the gain, the shift and the bias.
#[cube(launch)]
fn norm_columns_backward<F: Float, N: Size>(
    rows: &Array<Vector<F, N>>,
    statistics: &Array<f32>,
    gradient: &Array<Vector<F, N>>,
    of_rows: &Array<Vector<F, N>>,
    sums: &mut Array<Vector<f32, N>>,
    vectors: usize,
    #[define(F)] _dtype: StorageType,
) {
    let column = ABSOLUTE_POS_X as usize;
    let mut of_gain = splat::<N>(0.0f32);
    let mut of_shift = splat::<N>(0.0f32);
    let mut of_bias = splat::<N>(0.0f32);
    if column < vectors {
        for row in range_stepped(first_row(), statistics.len() / 2, row_step()) {
            let at = row * vectors + column;
            let upstream = widen::<F, N>(gradient[at]);
            of_gain += upstream
                * standardised::<F, N>(rows[at], statistics[2 * row], statistics[2 * row + 1]);
            of_shift += upstream;
            of_bias += widen::<F, N>(of_rows[at]);
        }
    }
    of_gain = sum_down::<N>(of_gain);
    of_shift = sum_down::<N>(of_shift);
    of_bias = sum_down::<N>(of_bias);
    if column < vectors && UNIT_POS_Y == 0 {
        let at = CUBE_POS_Y as usize * 3 * vectors + column;
        sums[at] = of_gain;
        sums[at + vectors] = of_shift;
        sums[at + 2 * vectors] = of_bias;
    }
}
