//! The tensors in what `torch.save` wrote. Its pickle is parsed as data; nothing in it is called.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use burn::module::ParamId;
use burn::tensor::{DType, TensorData};
use burn_store::{TensorSnapshot, TensorSnapshotError};
use pytorch_reader::{DType as Stored, PytorchReader, Tensor};

use crate::{Error, Result};

/// Training scripts keep the weights under these keys, beside an optimiser's state.
const WRAPPERS: [&str; 6] =
    ["state_dict.", "model_state_dict.", "model_state.", "model.", "module.", "net."];
const REMEDY: &str =
    "download it again, or save the weights with `torch.save(model.state_dict(), FILE)`";

pub fn read(path: &Path) -> Result<BTreeMap<String, TensorSnapshot>> {
    let unreadable = |cause: &dyn ToString| {
        Error::file(path, format!("cannot be read ({}); {REMEDY}", cause.to_string()))
    };
    let tensors = PytorchReader::new(path).map_err(|error| unreadable(&error))?.into_tensors();
    if tensors.is_empty() {
        return Err(unreadable(&"it is no dictionary of tensors"));
    }
    let is_used = |wrapper: &&str| tensors.keys().any(|name| name.starts_with(wrapper));
    let wrapper = WRAPPERS.into_iter().find(is_used).unwrap_or_default();
    let named = tensors.into_iter().filter_map(|(name, tensor)| {
        // `torch.compile` and `DataParallel` wrap a model in these.
        let name = name.strip_prefix(wrapper)?.replace("_orig_mod.", "");
        let name = name.trim_start_matches("module.");
        Some((name.replace(".gamma", ".weight").replace(".beta", ".bias"), snapshot(tensor)))
    });
    Ok(named.collect())
}

fn snapshot(tensor: Tensor) -> TensorSnapshot {
    let shape = tensor.shape().to_vec().into();
    let read = Rc::new(move || {
        let fault = |cause: String| TensorSnapshotError::DataError(format!("{cause}; {REMEDY}"));
        let dtype = match tensor.dtype() {
            Stored::F64 => DType::F64,
            Stored::F32 => DType::F32,
            Stored::F16 => DType::F16,
            Stored::BF16 => DType::BF16,
            other => return Err(fault(format!("it holds {other:?}"))),
        };
        let bytes = tensor.read().map_err(|error| fault(error.to_string()))?;
        Ok(TensorData::from_bytes_vec(bytes, tensor.shape().to_vec(), dtype))
    });
    TensorSnapshot::from_closure(read, DType::F32, shape, vec![], vec![], ParamId::new())
}
