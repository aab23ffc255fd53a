//! A checkpoint: a safetensors file of f32 tensors, with one JSON note in its header.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use vcr_data::files::{Fingerprint, write_atomically};

use super::migrate;

const NOTE_KEY: &str = "vcr-train";

/// Tensors by name.
pub type Tensors = BTreeMap<String, TensorData>;

#[derive(serde::Serialize, serde::Deserialize)]
struct Note {
    checksum: String,
    state: serde_json::Value,
}

pub struct Checkpoint {
    pub tensors: Tensors,
    /// Whatever else loading or resuming needs; null in a file of weights alone.
    pub state: serde_json::Value,
}

impl Checkpoint {
    pub fn write(&self, path: &Path) -> Result<()> {
        // The tensors have just been read from a device.
        crate::backend::faults::check()?;
        let views = self.tensors.iter().map(|(name, data)| {
            ensure!(
                data.dtype == DType::F32,
                "`{name}` is {:?}, and checkpoints hold only f32",
                data.dtype
            );
            Ok((name, TensorView::new(Dtype::F32, data.shape.to_vec(), data.as_bytes())?))
        });
        let note =
            serde_json::to_string(&Note { checksum: self.checksum(), state: self.state.clone() })?;
        let bytes = safetensors::serialize(
            views.collect::<Result<Vec<_>>>()?,
            Some([(NOTE_KEY.into(), note)].into()),
        )?;
        Ok(write_atomically(path, |file| file.write_all(&bytes))?)
    }

    /// Reads a checkpoint and hands it to `apply`. A file without our note, as other tools write
    /// it, has no checksum to fail.
    pub fn read<T>(path: &Path, apply: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let read = || {
            let (mut checkpoint, checksum) = Self::parse(&std::fs::read(path)?)?;
            let is_intact = checksum.is_none_or(|checksum| checksum == checkpoint.checksum());
            checkpoint.state = migrate::checkpoint_note(checkpoint.state);
            // What `apply` finds, such as a missing tensor, says more than the checksum can.
            let applied = apply(checkpoint)?;
            ensure!(
                is_intact,
                "the file is damaged: its checksum does not match; restore it from a copy"
            );
            Ok(applied)
        };
        read().with_context(|| path.display().to_string())
    }

    /// The state alone, from the file's header and so without the checksum's guarantee.
    pub fn read_state(path: &Path) -> Result<serde_json::Value> {
        let (mut file, mut length) = (std::fs::File::open(path)?, [0; 8]);
        file.read_exact(&mut length)?;
        let header = std::io::BufReader::new(file.take(u64::from_le_bytes(length)));
        let header: serde_json::Value = serde_json::from_reader(header)?;
        let note = header["__metadata__"][NOTE_KEY].as_str().unwrap_or_default();
        Ok(migrate::checkpoint_note(serde_json::from_str::<Note>(note)?.state))
    }

    fn parse(bytes: &[u8]) -> Result<(Self, Option<String>)> {
        const DAMAGED: &str = "the file is damaged; restore it from a copy";
        let mut tensors = Tensors::new();
        for (name, view) in SafeTensors::deserialize(bytes).context(DAMAGED)?.tensors() {
            ensure!(view.dtype() == Dtype::F32, "`{name}` is {}, not F32", view.dtype());
            let values: Vec<_> =
                view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
            ensure!(values.iter().all(|value| value.is_finite()), "`{name}` holds NaN or infinity");
            tensors.insert(name, TensorData::new(values, view.shape().to_vec()));
        }
        let (_, header) = SafeTensors::read_metadata(bytes)?;
        let note = header.metadata().as_ref().and_then(|entries| entries.get(NOTE_KEY));
        let note =
            note.map(|note| serde_json::from_str::<Note>(note)).transpose().context(DAMAGED)?;
        let (checksum, state) = note.map(|note| (note.checksum, note.state)).unzip();
        Ok((Self { tensors, state: state.unwrap_or_default() }, checksum))
    }

    fn checksum(&self) -> String {
        let mut digest = Fingerprint::default();
        for (name, data) in &self.tensors {
            digest.add(name).add(data.as_bytes());
        }
        digest.add(self.state.to_string()).hex()
    }
}
