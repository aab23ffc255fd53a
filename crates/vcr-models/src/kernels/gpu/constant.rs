//! A constant's copy on each device.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use burn::tensor::DType;
use burn::tensor::backend::{Device, DeviceId};
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fused_ops::gpu::{array, empty, grid};

use super::{dims, vector_size};
use crate::kernels::Constant;

pub type Copies = Mutex<HashMap<(TypeId, DeviceId, DType), Box<dyn Any + Send + Sync>>>;

/// `constant` as `dtype`, on the device of `like`.
pub fn resident<R: CubeRuntime>(
    constant: &Constant,
    like: &CubeTensor<R>,
    dtype: DType,
) -> CubeTensor<R> {
    let saved = constant.0.saved.dtype;
    if !constant.0.is_held_once || saved == dtype {
        kept(constant, like, dtype)
    } else if saved == DType::BF16 && constant.dims()[1].is_multiple_of(2) {
        from_bf16(&kept(constant, like, saved), dtype)
    } else if like.client.properties().supports_type(StorageType::from(saved)) {
        into_contiguous(cast(kept(constant, like, saved), dtype))
    } else {
        kept(constant, like, dtype)
    }
}

fn kept<R: CubeRuntime>(constant: &Constant, like: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    let mut copies = constant.0.on_devices.lock().unwrap_or_else(PoisonError::into_inner);
    let copy = copies.entry((TypeId::of::<R>(), like.device.to_id(), dtype)).or_insert_with(|| {
        let (client, values) = (like.client.clone(), constant.0.saved.clone().convert_dtype(dtype));
        let handle = client.create_from_slice(values.as_bytes());
        // A copy that has found no memory must not be kept for the next try.
        client.flush().unwrap_or_else(|error| panic!("{error}"));
        let (device, shape) = (like.device.clone(), constant.dims().into());
        Box::new(CubeTensor::new_contiguous(client, device, shape, handle, dtype))
    });
    copy.downcast_ref::<CubeTensor<R>>().expect("the key names the runtime").clone()
}

/// Works on the bits, since many devices have no bf16.
fn from_bf16<R: CubeRuntime>(values: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    let ([rows, columns], output) = (dims(values), empty(values, dims(values), dtype));
    let (client, device, handle) =
        (values.client.clone(), values.device.clone(), values.handle.clone());
    let pairs =
        CubeTensor::new_contiguous(client, device, [rows, columns / 2].into(), handle, DType::U32);
    let size = vector_size(columns);
    let (count, cube) = grid(values, rows * columns / size);
    widen_pairs::launch(
        &values.client,
        count,
        cube,
        size,
        array(&pairs),
        array(&output),
        dtype.into(),
    );
    output
}

#[cube(launch)]
fn widen_pairs<F: Float, N: Size>(
    pairs: &Array<u32>,
    output: &mut Array<Vector<F, N>>,
    #[define(F)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < output.len() {
        let mut values = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for index in 0..N::value() {
            let place = ABSOLUTE_POS * N::value() + index;
            let shift = u32::cast_from(place % 2) * 16;
            values[index] = f32::reinterpret((pairs[place / 2] >> shift) << 16);
        }
        output[ABSOLUTE_POS] = Vector::cast_from(values);
    }
}
