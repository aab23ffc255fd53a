//! Weights that stay as they were saved, for a frozen model's kernels.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use burn::prelude::*;

use super::Weights;
use crate::Result;
use crate::kernels::Constant;

/// A checkpoint with more values gets no copies of its weights in the forms that the kernels read.
const LARGE: usize = 1_000_000_000;

/// A file, and the tensors of it that are stacked.
type Key = (PathBuf, Vec<(String, [usize; 2])>);

thread_local! {
    static LOADED: RefCell<Option<HashMap<Key, Constant>>> = const { RefCell::new(None) };
}

/// Builds networks that share the frozen weights which they load from the same files.
pub fn with_shared_weights<T>(builds: impl FnOnce() -> T) -> T {
    fused_ops::with_switch(&LOADED, Some(HashMap::new()), builds)
}

impl Weights {
    /// The matrices of these names and shapes, one below another.
    pub fn stacked(&self, parts: Vec<(String, [usize; 2])>) -> Result<Constant> {
        self.read.borrow_mut().extend(parts.iter().map(|(name, _)| name.clone()));
        let key = (self.path.clone(), parts);
        if let Some(known) = LOADED.with_borrow(|loaded| loaded.as_ref()?.get(&key).cloned()) {
            return Ok(known);
        }
        let parts = key.1.iter().map(|(name, shape)| self.as_saved(name, shape));
        let values: usize = self.tensors.values().map(|tensor| tensor.shape.num_elements()).sum();
        let constant = Constant::stacked(parts.collect::<Result<_>>()?, values > LARGE);
        LOADED.with_borrow_mut(|loaded| loaded.as_mut()?.insert(key, constant.clone()));
        Ok(constant)
    }

    /// The vectors of these names and lengths, one after another, in rows of `width`.
    pub fn vectors(&self, parts: &[(String, usize)], width: usize) -> Result<Constant> {
        let mut values = Vec::new();
        for (name, length) in parts {
            values.extend(self.as_saved(name, &[*length])?.iter::<f32>());
        }
        let shape = [values.len() / width, width];
        Ok(Constant::new(TensorData::new(values, shape)))
    }

    /// Maps the files anew, so that what has been copied from them is not resident twice. Any
    /// renaming is lost.
    pub fn map_again(&mut self) -> Result<()> {
        let folder = self.path.parent().expect("the file is in its model's folder");
        self.tensors = Self::read(folder, &[])?.tensors;
        Ok(())
    }
}
