//! Reading a pretrained model's folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use burn::module::ParamId;
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{
    ModuleSnapshot, ModuleStore, PyTorchToBurnAdapter, SafetensorsStore, TensorSnapshot,
};

use crate::{Error, Result};

/// The tensors of a `model.safetensors`, read when they are used.
pub(crate) struct Weights {
    path: PathBuf,
    tensors: BTreeMap<String, TensorSnapshot>,
}

impl Weights {
    /// `renames` are regular expressions and their replacements, applied in order.
    pub fn read(folder: &Path, renames: &[(&str, &str)]) -> Result<Self> {
        let path = folder.join("model.safetensors");
        let mut store = (renames.iter())
            .fold(SafetensorsStore::from_file(&path), |store, (from, to)| {
                store.with_key_remapping(from, *to)
            });
        let tensors = store.get_all_snapshots().map_err(|error| Error::file(&path, error))?;
        let tensors =
            tensors.iter().map(|(name, tensor)| (name.clone(), as_f32(name, tensor))).collect();
        Ok(Self { path, tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn tensor<B: Backend, const D: usize>(
        &self,
        name: &str,
        device: &B::Device,
    ) -> Result<Tensor<B, D>> {
        let tensor = self.tensors.get(name).filter(|tensor| tensor.shape.num_dims() == D);
        let tensor =
            tensor.ok_or_else(|| self.error(format!("has no {D}-dimensional tensor `{name}`")))?;
        Ok(Tensor::from_data(tensor.to_data().map_err(|error| self.error(error))?, device))
    }

    /// Sets every parameter of `module` from the tensor named `prefix` + its path.
    pub fn load<B: Backend, M: Module<B>>(&self, prefix: &str, mut module: M) -> Result<M> {
        let tensors = (self.tensors.iter())
            .filter_map(|(name, tensor)| Some(as_f32(name.strip_prefix(prefix)?, tensor)))
            .collect();
        let outcome = module.apply(tensors, None, Some(Box::new(PyTorchToBurnAdapter)), false);
        if let Some(error) = outcome.errors.first() {
            return Err(self.error(format!("{prefix}: {error}")));
        }
        if let Some((name, _)) = outcome.missing.first() {
            return Err(self.error(format!(
                "lacks {} tensors, such as `{prefix}{name}`",
                outcome.missing.len()
            )));
        }
        Ok(module)
    }

    pub fn error(&self, message: impl ToString) -> Error {
        Error::file(&self.path, message)
    }
}

/// `burn-store` keeps a file's precision, and checkpoints often come in f16.
fn as_f32(name: &str, tensor: &TensorSnapshot) -> TensorSnapshot {
    let read = tensor.clone_data_fn();
    let convert = Rc::new(move || Ok(read()?.convert::<f32>()));
    let path = name.split('.').map(String::from).collect();
    TensorSnapshot::from_closure(
        convert,
        DType::F32,
        tensor.shape.clone(),
        path,
        Vec::new(),
        ParamId::new(),
    )
}
