//! Each kernel that can compute a product on a GPU, alone. The factors are small whole numbers, so
//! every type must give every value exactly.

use burn::prelude::*;
use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_flex::Flex;
use fused_ops::{Kernel, Layout, Operation, Outputs, Target};

use super::{Check, Comparison, numbers};
use crate::kernels::gpu::product::{Candidate, Operands, tuned};

/// Which of the two factors lie transposed in memory.
const LAYOUTS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

/// `[batch, m, k, n]`. In a batch, a read past a factor's end finds the next one and not zeros.
type Sizes = [usize; 4];

/// Sums of an odd and an even number of each kernel's stages, whole tiles, and ragged ones.
const IN_EVERY_LAYOUT: [Sizes; 7] = [
    [2, 72, 40, 64],
    [2, 72, 48, 64],
    [2, 72, 64, 64],
    [2, 72, 96, 64],
    [2, 72, 112, 64],
    [1, 256, 128, 128],
    [3, 33, 37, 29],
];
/// These get tiles of other shapes, and `x · Wᵀ` has them.
const THIN: [Sizes; 4] = [[1, 40, 33, 1], [1, 1, 64, 32], [2, 136, 96, 8], [2, 8, 96, 136]];

/// By one candidate, or by the one that tuning picks. It has no output if the candidate does not fit.
struct Multiply {
    candidate: Option<Candidate>,
    output: DType,
}

impl Operation for Multiply {
    const TAKES_STRIDES: bool = true;

    fn runs_on(&self, target: Target) -> bool {
        target == Target::Gpu
    }

    fn outputs(&self, _: &[Layout]) -> Vec<Layout> {
        unreachable!("it is not run under `Fusion`")
    }

    fn gpu<R: CubeRuntime>(self, inputs: Vec<CubeTensor<R>>) -> Outputs<CubeTensor<R>> {
        let operands = Operands::new(&inputs[0], &inputs[1], self.output);
        match self.candidate {
            Some(candidate) if candidate.launch(&operands).is_err() => {
                return Outputs::constant(Vec::new());
            }
            Some(_) => {}
            None => tuned(&operands),
        }
        Outputs::constant(vec![operands.output])
    }
}

fn compare<B: Backend>(
    comparison: &mut Comparison,
    candidate: Option<Candidate>,
    dtype: DType,
    sizes @ [batch, m, k, n]: Sizes,
    layout: [bool; 2],
) {
    fn factor<B: Backend>(sizes: [usize; 3], is_transposed: bool, dtype: DType) -> Tensor<B, 3> {
        let [batch, rows, columns] = sizes;
        let stored = if is_transposed { [batch, columns, rows] } else { sizes };
        // The salt keeps one case's output from being right for the next, which may reuse its memory.
        let salt = rows + 2 * columns + usize::from(is_transposed);
        let values = numbers::<Flex>([batch, rows * columns], salt).round().reshape(stored);
        let stored = Tensor::from_data(values.into_data(), (&Default::default(), dtype));
        if is_transposed { stored.transpose() } else { stored }
    }
    let factors = [([batch, m, k], layout[0]), ([batch, k, n], layout[1])];
    // A weight's gradient has a transposed left factor, and is f32.
    let output = if layout[0] { DType::F32 } else { dtype };
    let multiply = Multiply { candidate, output };
    let kernel = Kernel::<B>::find(&multiply).expect("this backend is a GPU's");
    let inputs = factors.map(|(sizes, is_transposed)| factor(sizes, is_transposed, dtype));
    let Some(found) = kernel.run(multiply, inputs.into()).pop() else { return };

    let [left, right] = factors.map(|(sizes, layout)| factor::<Flex>(sizes, layout, DType::F32));
    let expected = left.matmul(right).into_data().convert_dtype(output);
    comparison.add(&[found.into_data()], &[expected], (sizes, layout));
}

fn each_candidate() -> impl Iterator<Item = Candidate> {
    Candidate::UNTUNED.into_iter().chain(Candidate::TUNED)
}

pub fn candidates<B: Backend>(dtype: DType) -> Vec<Check> {
    let alone = |candidate| {
        Check::new(format!("products by {candidate:?}, {}", dtype.name()), move |comparison| {
            let full =
                LAYOUTS.into_iter().flat_map(|layout| IN_EVERY_LAYOUT.map(|own| (own, layout)));
            for (sizes, layout) in full.chain(THIN.map(|own| (own, [false, true]))) {
                compare::<B>(comparison, Some(candidate), dtype, sizes, layout);
            }
        })
    };
    let by_tuning = Check::new(format!("tuned products, {}", dtype.name()), move |comparison| {
        // These share a key, so the first one's winner computes the others.
        for k in [128, 96, 112] {
            compare::<B>(comparison, None, dtype, [2, 72, k, 64], [false; 2]);
        }
    });
    each_candidate().map(alone).chain([by_tuning]).collect()
}

/// Every candidate in every layout, with every number of terms from 8 to 256.
pub fn sweep<B: Backend>(dtype: DType) -> Vec<Check> {
    let check = |candidate| {
        Check::new(format!("sweep of {candidate:?}, {}", dtype.name()), move |comparison| {
            for (layout, k) in LAYOUTS.into_iter().flat_map(|own| (8..=256).map(move |k| (own, k)))
            {
                compare::<B>(comparison, Some(candidate), dtype, [2, 72, k, 64], layout);
            }
        })
    };
    each_candidate().map(check).collect()
}
