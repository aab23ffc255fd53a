//! Matrices that never change, such as a frozen decoder's weights.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::prelude::*;
use burn::tensor::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::FixedPoint;

/// It belongs to no backend, so every copy of a network shares it, and no update copies it between
/// devices. It stays in the type that it was saved in, and a kernel makes the form that it reads.
#[derive(Clone)]
pub struct Constant(pub(super) Arc<Forms>);

pub(super) struct Forms {
    pub saved: TensorData,
    /// Whether those forms are made anew for each product, and not kept.
    pub is_held_once: bool,
    floats: OnceLock<Vec<f32>>,
    /// As it is, and transposed.
    pub fixed_point: [OnceLock<FixedPoint>; 2],
    #[cfg(feature = "gpu")]
    pub on_devices: super::gpu::constant::Copies,
}

impl Constant {
    /// `values` has two axes.
    pub fn new(values: TensorData) -> Self {
        Self::of(values, false)
    }

    fn of(saved: TensorData, is_held_once: bool) -> Self {
        Self(Arc::new(Forms {
            saved,
            is_held_once,
            floats: OnceLock::new(),
            fixed_point: Default::default(),
            #[cfg(feature = "gpu")]
            on_devices: Default::default(),
        }))
    }

    /// The rows of `parts`, one part after another. If it `is_held_once`, it takes no more memory than
    /// they do, and products with few rows are slower.
    pub fn stacked(mut parts: Vec<TensorData>, is_held_once: bool) -> Self {
        if parts.len() == 1 {
            return Self::of(parts.remove(0), is_held_once);
        }
        if parts.iter().any(|part| part.dtype != parts[0].dtype) {
            parts = parts.into_iter().map(TensorData::convert::<f32>).collect();
        }
        let shape = [parts.iter().map(|part| part.shape[0]).sum(), parts[0].shape[1]];
        let bytes = Vec::from_iter(parts.iter().map(TensorData::as_bytes)).concat();
        Self::of(TensorData::from_bytes_vec(bytes, shape, parts[0].dtype), is_held_once)
    }

    pub fn dims(&self) -> [usize; 2] {
        self.0.saved.shape.dims()
    }

    pub fn tensor<B: Backend>(&self, device: &B::Device) -> Tensor<B, 2> {
        Tensor::from_data(self.0.saved.clone().convert::<f32>(), device)
    }

    pub fn rows<B: Backend>(&self, rows: &[usize], device: &B::Device) -> Tensor<B, 2> {
        let (saved, width) = (&self.0.saved, self.dims()[1]);
        let size = width * saved.dtype.size();
        let bytes = Vec::from_iter(rows.iter().map(|row| &saved.as_bytes()[row * size..][..size]));
        let values = TensorData::from_bytes_vec(bytes.concat(), [rows.len(), width], saved.dtype);
        Tensor::from_data(values.convert::<f32>(), device)
    }

    /// Its values in f32, which are kept for the next call.
    pub(super) fn floats(&self) -> &[f32] {
        match self.0.saved.as_slice() {
            Ok(values) => values,
            Err(_) => self.0.floats.get_or_init(|| self.to_floats().into_owned()),
        }
    }

    pub(super) fn to_floats(&self) -> Cow<'_, [f32]> {
        self.0.saved.as_slice().map_or_else(|_| self.widened(0..self.dims()[0]).into(), Cow::from)
    }

    /// Some of its rows in f32.
    pub(super) fn float_rows(&self, rows: Range<usize>) -> Cow<'_, [f32]> {
        if self.0.is_held_once && self.0.saved.dtype != DType::F32 {
            return self.widened(rows).into();
        }
        self.floats()[rows.start * self.dims()[1]..rows.end * self.dims()[1]].into()
    }

    fn widened(&self, rows: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * self.dims()[1]];
        self.widen_into(rows.start * self.dims()[1], &mut values);
        values
    }

    /// Fills `floats` with its values from the `first` on.
    #[inline(always)]
    pub(super) fn widen_into(&self, first: usize, floats: &mut [f32]) {
        let (saved, places) = (&self.0.saved, first..first + floats.len());
        let bytes = saved.as_bytes();
        match saved.dtype {
            // Unlike `half`'s conversion, a shift vectorises.
            DType::BF16 => {
                let values = &bytemuck::cast_slice::<_, bf16>(bytes)[places];
                for (float, value) in floats.iter_mut().zip(values) {
                    *float = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
            DType::F16 => {
                bytemuck::cast_slice::<_, f16>(bytes)[places].convert_to_f32_slice(floats)
            }
            _ => floats.copy_from_slice(&bytemuck::cast_slice(bytes)[places]),
        }
    }
}
