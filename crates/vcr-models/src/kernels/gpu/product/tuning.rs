//! Choosing a large product's kernel: the fastest of those that agree with the untuned one.
//!
//! The trials multiply factors of ±1 in the real shapes. Every sum is then exact in any order, so
//! the outputs must be equal. The real factors would not do: an adapter starts at 0, and an f16
//! gradient can have overflowed.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, CubeTuneId};
use cubecl::prelude::*;
use cubecl::server::ServerError;
use cubecl::tune::{LocalTuner, Tunable, TunableSet, local_tuner};
use cubek::matmul::launch::MatmulAutotuneKey;
use fused_ops::gpu::{array, empty, grid};

use super::super::mask::{self, Keys};
use super::{Candidate, Operands, untuned};
use crate::kernels::Mask;

/// The numbers in an output's digest.
const DIGESTS: usize = 1 << 14;

static TUNER: LocalTuner<MatmulAutotuneKey, CubeTuneId> = local_tuner!();

#[derive(Clone)]
struct Call<R: CubeRuntime> {
    operands: Operands<R>,
    /// In a trial, the candidates that may win.
    admitted: Option<Vec<Candidate>>,
}

pub fn tuned<R: CubeRuntime>(operands: &Operands<R>) {
    /// After a failure in its trials, a shape would stay marked as being tuned, and never be.
    struct ForgetOnPanic;
    impl Drop for ForgetOnPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                TUNER.clear();
            }
        }
    }
    let _forget = ForgetOnPanic;
    let CubeTensor { client, device, .. } = &operands.output;
    let call = Call { operands: operands.clone(), admitted: None };
    TUNER.execute(&CubeTuneId::new(client, device), client, TUNER.init(tunables::<R>), call);
}

fn tunables<R: CubeRuntime>() -> TunableSet<MatmulAutotuneKey, Call<R>, ()> {
    let by_untuned = |call: Call<R>| {
        untuned(&call.operands);
        Ok::<_, String>(())
    };
    let mut set = TunableSet::new(key::<R>, trial::<R>).with(Tunable::new("untuned", by_untuned));
    for candidate in Candidate::TUNED {
        let by_candidate = move |Call { operands, admitted }: Call<R>| match admitted {
            Some(admitted) if admitted.contains(&candidate) => candidate.launch(&operands),
            Some(_) => Err("it is not admitted".into()),
            // The key rounds sizes, so its winner need not fit every shape that shares it.
            None => {
                candidate.launch(&operands).or_else(|_| by_untuned(Call { operands, admitted }))
            }
        };
        set = set.with(Tunable::new(&format!("{candidate:?}"), by_candidate));
    }
    set
}

fn key<R: CubeRuntime>(call: &Call<R>) -> MatmulAutotuneKey {
    let Operands { left, right, output } = &call.operands;
    MatmulAutotuneKey::generate(
        &left.client,
        left.meta.shape(),
        right.meta.shape(),
        left.meta.strides(),
        right.meta.strides(),
        left.dtype.into(),
        right.dtype.into(),
        output.dtype.into(),
        None,
        None,
    )
}

fn trial<R: CubeRuntime>(_: &MatmulAutotuneKey, call: &Call<R>) -> Call<R> {
    let reference = Reference::new(&call.operands);
    let mut admitted = Vec::new();
    for candidate in Candidate::TUNED.into_iter().filter(|own| own.can_win(&call.operands)) {
        match reference.is_matched_by(|operands| candidate.launch(operands)) {
            Some(true) => admitted.push(candidate),
            Some(false) => log::warn!(
                "the kernel {candidate:?} multiplies {:?} by {:?} wrongly on this GPU, so it is not used for that",
                &call.operands.left.meta.shape()[..],
                &call.operands.right.meta.shape()[..]
            ),
            None => {}
        }
    }
    Call { operands: reference.operands, admitted: Some(admitted) }
}

/// Factors of ±1, and the digest of what the untuned kernel makes of them.
struct Reference<R: CubeRuntime> {
    operands: Operands<R>,
    digest: Vec<u8>,
}

impl<R: CubeRuntime> Reference<R> {
    fn new(Operands { left, right, output }: &Operands<R>) -> Self {
        let (left, right) = (signs_like(left, 1), signs_like(right, 2));
        // The winner overwrites the output afterwards.
        let operands = Operands { left, right, output: output.clone() };
        untuned(&operands);
        // This also reports the errors of earlier launches, which the tuner would discard.
        Self { digest: digest(output).unwrap_or_else(|error| panic!("{error}")), operands }
    }

    /// `None` if the kernel cannot run.
    fn is_matched_by(&self, launch: impl Fn(&Operands<R>) -> Result<(), String>) -> Option<bool> {
        // A kernel that skips some values must not find the right ones there.
        fill_with_signs(&self.operands.output, 3);
        launch(&self.operands).ok()?;
        Some(digest(&self.operands.output).ok()? == self.digest)
    }
}

/// With the same shape and strides.
fn signs_like<R: CubeRuntime>(tensor: &CubeTensor<R>, seed: u32) -> CubeTensor<R> {
    let length = tensor.handle.size_in_used() as usize / tensor.dtype.size();
    let (values, mut signs) = (empty(tensor, [length], tensor.dtype), tensor.clone());
    fill_with_signs(&values, seed);
    signs.handle = values.handle;
    signs
}

fn fill_with_signs<R: CubeRuntime>(tensor: &CubeTensor<R>, seed: u32) {
    let (count, cube) = grid(tensor, tensor.meta.num_elements());
    let keys = mask::keys(Some(Mask::new([0, seed], 0.5)));
    random_signs::launch(&tensor.client, count, cube, array(tensor), keys, tensor.dtype.into());
}

fn digest<R: CubeRuntime>(tensor: &CubeTensor<R>) -> Result<Vec<u8>, ServerError> {
    let (digests, (count, cube)) = (empty(tensor, [DIGESTS], DType::U32), grid(tensor, DIGESTS));
    let (values, dtype) = (array(tensor), tensor.dtype.into());
    hash_whole_numbers::launch(&tensor.client, count, cube, values, array(&digests), dtype);
    Ok(tensor.client.read_one(digests.handle)?.to_vec())
}

#[cube(launch)]
fn random_signs<F: Float>(values: &mut Array<F>, keys: &Keys, #[define(F)] _dtype: StorageType) {
    if ABSOLUTE_POS < values.len() {
        values[ABSOLUTE_POS] = F::cast_from(mask::factor(keys, ABSOLUTE_POS) - 1.0);
    }
}

/// Any one value that differs changes its unit's hash, since the factor is odd.
#[cube(launch)]
fn hash_whole_numbers<F: Float>(
    values: &Array<F>,
    digests: &mut Array<u32>,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < digests.len() {
        let mut hash = 0u32;
        for index in range_stepped(ABSOLUTE_POS, values.len(), digests.len()) {
            hash = hash * 0x0100_0193u32 + u32::reinterpret(i32::cast_from(values[index]));
        }
        digests[ABSOLUTE_POS] = hash;
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use cubek::matmul::definition::MatmulElems;
    use cubek::matmul::launch::{Strategy, launch_ref};
    use cubek::std::InputBinding;

    use super::*;
    use crate::kernels::checks::numbers;
    use crate::kernels::tests::Wgpu;

    /// With factors of 0, whose product any kernel gets right.
    fn reference(terms: usize) -> Reference<cubecl::wgpu::WgpuRuntime> {
        let [left, right] = [[2, 72, terms], [2, terms, 64]].map(|shape| {
            let zeros = numbers::<Wgpu>([1, shape.iter().product()], 0).reshape(shape) * 0.0;
            zeros.into_primitive().tensor()
        });
        Reference::new(&Operands::new(&left, &right, DType::F32))
    }

    fn unmended<R: CubeRuntime>(operands: &Operands<R>) -> Result<(), String> {
        let Operands { left, right, output } = operands.clone();
        let [lhs, rhs] =
            [left, right].map(|own| InputBinding::new(own.binding(), DType::F32.into()));
        let types = &mut MatmulElems::from_single_dtype(f32::as_type_native_unchecked());
        let (strategy, client) =
            (Strategy::DoubleUnit(Default::default()), &operands.output.client);
        launch_ref(&strategy, client, lhs, rhs, output.binding(), types).map_err(|e| e.to_string())
    }

    #[test]
    fn wgpu_tuning_admits_no_kernel_that_is_wrong_or_idle() {
        let (odd, even) = (reference(40), reference(64));
        assert_eq!(even.is_matched_by(unmended), Some(true));
        assert_eq!(odd.is_matched_by(unmended), Some(false));
        assert_eq!(odd.is_matched_by(|own| Candidate::DoubleUnit.launch(own)), Some(true));
        assert_eq!(odd.is_matched_by(|_| Ok(())), Some(false));
        assert_eq!(odd.is_matched_by(|own| Candidate::SimpleTma.launch(own)), None);
    }
}
