//! Random weights, which are made one tensor at a time as their file is written.

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;
use burn::tensor::bf16;
use safetensors::{Dtype, View};

use super::{PERIOD, noise};

#[derive(Default)]
pub struct Weights {
    tensors: Vec<(String, Tensor)>,
    in_bf16: bool,
}

/// Its values are `level + spread · noise`.
struct Tensor {
    shape: Vec<usize>,
    level: f32,
    spread: f32,
    in_bf16: bool,
}

impl Weights {
    pub fn in_bf16() -> Self {
        Self { in_bf16: true, ..Self::default() }
    }

    fn push(&mut self, name: String, shape: &[usize], level: f32, spread: f32) {
        self.tensors
            .push((name, Tensor { shape: shape.into(), level, spread, in_bf16: self.in_bf16 }));
    }

    pub fn matrix(&mut self, name: &str, shape: &[usize]) {
        self.scaled(format!("{name}.weight"), shape);
    }

    /// Scaled so that activations neither vanish nor overflow f16.
    pub fn scaled(&mut self, name: String, shape: &[usize]) {
        let inputs: usize = shape[1..].iter().product();
        self.push(name, shape, 0.0, (3.0 / inputs as f32).sqrt());
    }

    pub fn constant(&mut self, name: String, width: usize, value: f32) {
        self.push(name, &[width], value, 0.0);
    }

    pub fn linear(&mut self, name: &str, inputs: usize, outputs: usize) {
        self.matrix(name, &[outputs, inputs]);
        self.constant(format!("{name}.bias"), outputs, 0.0);
    }

    pub fn norm(&mut self, name: &str, width: usize) {
        self.constant(format!("{name}.weight"), width, 1.0);
        self.constant(format!("{name}.bias"), width, 0.0);
    }

    pub fn convolution(&mut self, name: &str, norm: &str, shape: [usize; 4]) {
        self.matrix(name, &shape);
        self.norm(norm, shape[0]);
        self.constant(format!("{norm}.running_mean"), shape[0], 0.0);
        self.constant(format!("{norm}.running_var"), shape[0], 1.0);
    }

    pub fn write(self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        Ok(safetensors::serialize_to_file(self.tensors, None, &folder.join("model.safetensors"))?)
    }
}

impl View for Tensor {
    fn dtype(&self) -> Dtype {
        if self.in_bf16 { Dtype::BF16 } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values =
            noise().take(PERIOD.min(self.data_len())).map(|own| self.level + self.spread * own);
        let period: Vec<_> = if self.in_bf16 {
            values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect()
        } else {
            values.flat_map(f32::to_le_bytes).collect()
        };
        let mut bytes = period.repeat(self.data_len().div_ceil(period.len()));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}
