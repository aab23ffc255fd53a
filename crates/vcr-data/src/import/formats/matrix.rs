//! An array of numbers, whichever container it came from.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Fault, Place};
use crate::Result;

/// The widest row of features. The published ones have 768 or 2048.
const MAX_COLUMNS: usize = 1 << 16;

/// How a number is stored, little-endian.
#[derive(Clone, Copy, Debug)]
pub enum Element {
    F16,
    F32,
    F64,
    I32,
    I64,
}

impl Element {
    /// Reads a NumPy type string.
    pub fn parse(name: &str) -> Result<Self, Fault> {
        Ok(match name {
            "<f2" => Self::F16,
            "<f4" => Self::F32,
            "<f8" => Self::F64,
            "<i4" => Self::I32,
            "<i8" => Self::I64,
            _ => return Err(format!("{name:?} is not a type that features have").into()),
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    fn decode(self, bytes: &[u8]) -> Vec<f32> {
        fn each<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().copied().map(read).collect()
        }
        match self {
            Self::F16 => each(bytes, f16::from_le_bytes).to_f32_vec(),
            Self::F32 => each(bytes, f32::from_le_bytes),
            Self::F64 => each(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            Self::I32 => each(bytes, |bytes| i32::from_le_bytes(bytes) as f32),
            Self::I64 => each(bytes, |bytes| i64::from_le_bytes(bytes) as f32),
        }
    }
}

/// Row-major values. A vector is one column, and a scalar one row of that.
#[derive(Debug)]
pub struct Matrix {
    columns: usize,
    values: Vec<f32>,
}

impl Matrix {
    pub fn new(columns: usize, values: Vec<f32>) -> Self {
        Self { columns, values }
    }

    pub fn decode(bytes: &[u8], element: Element, shape: &[u64]) -> Result<Self, Fault> {
        let (rows, columns) = match *shape {
            [] => (1, 1),
            [rows] => (rows, 1),
            [rows, columns] if columns <= MAX_COLUMNS as u64 => (rows, columns),
            _ => return Err(format!("the shape {shape:?} is not that of features").into()),
        };
        if rows.checked_mul(columns * element.bytes() as u64) != Some(bytes.len() as u64) {
            return Err(format!("{} bytes for the shape {shape:?}", bytes.len()).into());
        }
        Ok(Self::new(columns as usize, element.decode(bytes)))
    }

    pub fn rows(&self) -> usize {
        self.values.len().checked_div(self.columns).unwrap_or(0)
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.columns..][..self.columns]
    }

    pub fn mean_row(&self) -> Vec<f32> {
        let mut sums = vec![0.0; self.columns];
        for row in 0..self.rows() {
            sums.iter_mut().zip(self.row(row)).for_each(|(sum, value)| *sum += value);
        }
        sums.into_iter().map(|sum| sum / self.rows() as f32).collect()
    }

    pub fn truncate(&mut self, rows: usize) {
        self.values.truncate(rows.saturating_mul(self.columns));
    }

    pub fn prepend_zeros(&mut self) {
        self.values.splice(..0, vec![0.0; self.columns]);
    }

    /// The first four values of each row.
    pub fn corners(&self) -> Result<Vec<[f32; 4]>, Fault> {
        let corners = (0..self.rows()).map(|row| self.row(row).first_chunk().copied());
        let fault = || format!("a box has {} numbers, not four corners", self.columns).into();
        corners.collect::<Option<_>>().ok_or_else(fault)
    }

    /// The values as a store of `width` holds them.
    pub fn to_f16(&self, width: usize, place: &Place) -> Result<Vec<f16>> {
        if self.columns != width && !self.values.is_empty() {
            let fault = format!("has {} features a row, but the first has {width}", self.columns);
            return Err(place.refuse(format!("{fault}; give the files of one extractor")));
        }
        let mut halves = vec![f16::ZERO; self.values.len()];
        halves.convert_from_f32_slice(&self.values);
        if halves.iter().fold(true, |finite, value| finite & value.is_finite()) {
            Ok(halves)
        } else {
            Err(place.damaged("a feature is NaN or too large for f16"))
        }
    }
}
