//! Reading pretrained weights: a model's folder, or a file that PyTorch saved.

mod constants;
mod names;
mod pytorch;
mod shards;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use burn::module::ParamId;
use burn::prelude::*;
use burn::tensor::{DType, Element};
use burn_store::{
    ApplyResult, ModuleSnapshot, ModuleStore, PyTorchToBurnAdapter, SafetensorsStore,
    TensorSnapshot, TensorSnapshotError,
};

use crate::{Error, Result};
pub use constants::with_shared_weights;
pub use names::Loaded;
pub(crate) use names::Naming;
use shards::SHARD_INDEX;
pub use shards::weight_files;

/// A file's tensors, read when they are used.
pub(crate) struct Weights {
    path: PathBuf,
    tensors: BTreeMap<String, TensorSnapshot>,
    /// The names that [`tensor`](Self::tensor) has been asked for.
    read: RefCell<BTreeSet<String>>,
}

impl Weights {
    /// Reads `model.safetensors`, or its shards. `renames` are regular expressions and their
    /// replacements, applied in order.
    pub fn read(folder: &Path, renames: &[(&str, &str)]) -> Result<Self> {
        let (files, mut tensors) = (weight_files(folder)?, BTreeMap::new());
        for path in files.iter().map(|file| folder.join(file)) {
            refuse_placeholder(&path)?;
            let mut store = (renames.iter())
                .fold(SafetensorsStore::from_file(&path), |store, (from, to)| {
                    store.with_key_remapping(from, *to)
                });
            let damaged =
                |error| Error::file(&path, format!("cannot be read ({error}); download it again"));
            tensors.extend(store.get_all_snapshots().map_err(damaged)?.clone());
        }
        let path = folder.join(if let [only] = &files[..] { only } else { SHARD_INDEX });
        Ok(Self { path, tensors, read: RefCell::default() })
    }

    /// Reads what `torch.save` wrote, in its zip or its older format.
    pub fn read_pytorch(path: &Path) -> Result<Self> {
        refuse_placeholder(path)?;
        Ok(Self { path: path.into(), tensors: pytorch::read(path)?, read: RefCell::default() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The names that [`tensor`](Self::tensor) has not been asked for.
    pub fn unread(&self) -> impl Iterator<Item = &str> {
        self.names().filter(|&name| !self.read.borrow().contains(name))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    /// Changes how names begin, and says whether any began so.
    pub fn rename(&mut self, from: &str, to: &str) -> bool {
        let moved: Vec<_> = self.tensors.extract_if(.., |name, _| name.starts_with(from)).collect();
        let any = !moved.is_empty();
        self.tensors
            .extend(moved.into_iter().map(|(name, tensor)| (name.replacen(from, to, 1), tensor)));
        any
    }

    pub fn discard(&mut self, prefix: &str) {
        self.tensors.retain(|name, _| !name.starts_with(prefix));
    }

    pub fn insert<B: Backend, const D: usize>(&mut self, name: &str, values: Tensor<B, D>) {
        let tensor = TensorSnapshot::from_data(values.into_data(), vec![], vec![], ParamId::new());
        self.tensors.insert(name.into(), tensor);
    }

    /// Removes a tensor, for the parameter at `path`.
    pub fn take(&mut self, name: &str, path: &str) -> Option<TensorSnapshot> {
        Some(as_f32(name, path, &self.tensors.remove(name)?))
    }

    pub fn tensor<B: Backend, const D: usize>(
        &self,
        name: &str,
        device: &B::Device,
    ) -> Result<Tensor<B, D>> {
        self.read.borrow_mut().insert(name.into());
        let tensor = self.tensors.get(name).filter(|tensor| tensor.shape.num_dims() == D);
        let tensor =
            tensor.ok_or_else(|| self.error(format!("has no {D}-dimensional tensor `{name}`")))?;
        let data = as_f32(name, name, tensor).to_data().map_err(|error| self.error(error))?;
        Ok(Tensor::from_data(data, device))
    }

    /// The same, for a tensor whose shape the model's settings have told.
    pub fn of_shape<B: Backend, const D: usize>(
        &self,
        name: &str,
        shape: [usize; D],
        device: &B::Device,
    ) -> Result<Tensor<B, D>> {
        self.require_shape(name, &shape)?;
        self.tensor(name, device)
    }

    /// The same, in the type that it was saved in.
    pub fn as_saved(&self, name: &str, shape: &[usize]) -> Result<TensorData> {
        self.require_shape(name, shape)?;
        self.read.borrow_mut().insert(name.into());
        let fault = |fault: &str| self.error(format!("`{name}` {fault}"));
        let data = self.tensors[name].to_data();
        let data = data.map_err(|error| fault(&format!("cannot be read: {error}")))?;
        let is_finite = match data.dtype {
            DType::BF16 => all(&data, half::bf16::is_finite),
            DType::F16 => all(&data, half::f16::is_finite),
            DType::F32 => all(&data, f32::is_finite),
            other => return Err(fault(&format!("is {other:?}; save it as bf16, f16 or f32"))),
        };
        if is_finite { Ok(data) } else { Err(fault("holds NaN or infinity")) }
    }

    fn require_shape(&self, name: &str, shape: &[usize]) -> Result<()> {
        if self.shape(name) == Some(shape) {
            return Ok(());
        }
        Err(self.error(format!("has no `{name}` of {shape:?}, which its config.json needs")))
    }

    /// Sets every parameter of `module` from the tensor named `prefix` + its path, and refuses any
    /// further tensor under that prefix.
    pub fn load<B: Backend, M: Module<B>>(&self, prefix: &str, mut module: M) -> Result<M> {
        let tensors = (self.tensors.iter())
            // Indices that `transformers` saves, and makes anew.
            .filter(|(name, _)| !name.ends_with("_ids"))
            .filter_map(|(name, tensor)| Some(as_f32(name, name.strip_prefix(prefix)?, tensor)));
        let ApplyResult { missing, unused, .. } = self.apply(&mut module, tensors.collect())?;
        if let Some((first, _)) = missing.first() {
            return Err(
                self.error(format!("lacks {} tensors, such as `{prefix}{first}`", missing.len()))
            );
        }
        self.refuse_ignored(unused.first().map(|first| format!("{prefix}{first}")))?;
        Ok(module)
    }

    pub fn refuse_ignored(&self, name: Option<impl std::fmt::Display>) -> Result<()> {
        let Some(name) = name else { return Ok(()) };
        Err(self.error(format!(
            "has `{name}`, which would be ignored; only the plain model is supported"
        )))
    }

    pub fn apply<B: Backend>(
        &self,
        module: &mut impl Module<B>,
        tensors: Vec<TensorSnapshot>,
    ) -> Result<ApplyResult> {
        let outcome = module.apply(tensors, None, Some(Box::new(PyTorchToBurnAdapter)), false);
        match outcome.errors.first() {
            Some(error) => Err(self.error(error)),
            None => Ok(outcome),
        }
    }

    pub fn error(&self, message: impl ToString) -> Error {
        Error::file(&self.path, message)
    }
}

/// Refuses what a clone leaves in the place of a file that it did not get.
fn refuse_placeholder(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    let file = vcr_data::files::open(path)?.take(32).read_to_end(&mut start);
    file.map_err(|error| Error::file(path, error))?;
    if start.starts_with(b"version https://git-lfs") {
        let remedy =
            "is a Git LFS pointer; run `git lfs pull` in its folder to download the weights";
        return Err(Error::file(path, remedy));
    }
    Ok(())
}

fn all<E: Element>(data: &TensorData, holds: impl Fn(E) -> bool) -> bool {
    let values = data.as_slice::<E>().expect("the caller knows the type");
    // No early exit, so that the loop vectorises.
    values.iter().fold(true, |all, &value| all & holds(value))
}

/// `burn-store` keeps a file's precision, and checkpoints often come in f16.
fn as_f32(name: &str, path: &str, tensor: &TensorSnapshot) -> TensorSnapshot {
    let (read, name) = (tensor.clone_data_fn(), name.to_owned());
    let convert = Rc::new(move || {
        let fault = |fault: String| TensorSnapshotError::DataError(format!("`{name}` {fault}"));
        let data = read().map_err(|error| fault(format!("cannot be read: {error}")))?;
        let data = data.convert::<f32>();
        all(&data, f32::is_finite)
            .then_some(data)
            .ok_or_else(|| fault("holds NaN or infinity".into()))
    });
    let path = path.split('.').map(String::from).collect();
    TensorSnapshot::from_closure(
        convert,
        DType::F32,
        tensor.shape.clone(),
        path,
        vec![],
        ParamId::new(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `xtask/peers/pytorch_fixtures.py` writes these files.
    fn weight(name: &str) -> Result<Vec<f32>> {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch").join(name);
        let weight = Weights::read_pytorch(&path)?
            .tensor::<burn_flex::Flex, 2>("layer.weight", &Default::default())?;
        Ok(weight.into_data().iter().collect())
    }

    #[test]
    fn weights_load_however_a_script_has_saved_them() {
        for name in
            ["wrapped", "compiled", "f64", "python-2", "protocol-1", "protocol-4", "protocol-5"]
        {
            assert_eq!(weight(&format!("{name}.pt")).unwrap(), [1.0, 2.0, 3.0, 4.5], "{name}");
        }
    }

    #[test]
    fn an_unsupported_file_is_not_called_damaged() {
        for name in [
            "unsupported-integers.pt",
            "unsupported-module.pt",
            "../encoders/resnet/model.safetensors",
        ] {
            let error = weight(name).unwrap_err().to_string();
            assert!(error.contains("torch.save") && !error.contains("damaged"), "{error}");
        }
    }
}
