//! Sums of chosen rows, with a unit for each vector of the output.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::Outputs;
use fused_ops::gpu::{array, empty, grid};

use super::{dims, splat, upload, vector_size, widen};
use crate::kernels::SumRows;

/// No unit adds more rows than this. A token type's gradient has tens of thousands.
const MOST_TERMS: u32 = 64;

pub fn sum_rows<R: CubeRuntime>(
    sums: SumRows,
    inputs: Vec<CubeTensor<R>>,
) -> Outputs<CubeTensor<R>> {
    let (rows, dtype) = (dims(&inputs[0])[0], inputs[0].dtype);
    Outputs::new(apply(&sums, &inputs[0], dtype), move |gradient, _| {
        vec![Some(apply(&sums.transposed(rows), &gradient, dtype))]
    })
}

fn apply<R: CubeRuntime>(sums: &SumRows, input: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    let SumRows { starts, sources } = sums;
    if starts.windows(2).all(|run| run[1] - run[0] <= MOST_TERMS) {
        return launch(starts, sources, input, dtype);
    }
    // Sums pieces of each run, and then each run's pieces.
    let (mut pieces, mut first_pieces) = (Vec::new(), vec![0]);
    for run in starts.windows(2) {
        pieces.extend((run[0]..run[1]).step_by(MOST_TERMS as usize));
        first_pieces.push(pieces.len() as u32);
    }
    let rest = SumRows { starts: first_pieces, sources: (0..pieces.len() as u32).collect() };
    pieces.push(sources.len() as u32);
    apply(&rest, &launch(&pieces, sources, input, DType::F32), dtype)
}

fn launch<R: CubeRuntime>(
    starts: &[u32],
    sources: &[u32],
    input: &CubeTensor<R>,
    dtype: DType,
) -> CubeTensor<R> {
    let (rows, width) = (starts.len() - 1, dims(input)[1]);
    let (size, output) = (vector_size(width), empty(input, [rows, width], dtype));
    let (count, cube) = grid(input, rows * width / size);
    sum_chosen_rows::launch(
        &input.client,
        count,
        cube,
        size,
        array(&upload(input, &[starts, sources].concat())),
        array(input),
        array(&output),
        rows,
        width / size,
        [input.dtype.into(), dtype.into()],
    );
    output
}

/// `table` holds the starts and then the sources.
#[cube(launch)]
fn sum_chosen_rows<F: Float, O: Float, N: Size>(
    table: &Array<u32>,
    input: &Array<Vector<F, N>>,
    output: &mut Array<Vector<O, N>>,
    rows: usize,
    vectors: usize,
    #[define(F, O)] _dtypes: [StorageType; 2],
) {
    let row = ABSOLUTE_POS / vectors;
    if row >= rows {
        terminate!();
    }
    let column = ABSOLUTE_POS % vectors;
    let mut sum = splat::<N>(0.0f32);
    for at in table[row]..table[row + 1] {
        let source = table[rows + 1 + at as usize] as usize;
        sum += widen::<F, N>(input[source * vectors + column]);
    }
    output[ABSOLUTE_POS] = Vector::cast_from(sum);
}
