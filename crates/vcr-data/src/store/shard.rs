//! One safetensors file of a store: `values` F16 `[rows, width]`, and `offsets` U64
//! `[entries + 1]`, the first row of each entry.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::f16;
use memmap2::Mmap;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::files::{self, Fingerprint};
use crate::{Error, Problem, Result};

#[derive(Debug)]
pub(super) struct Shard {
    path: PathBuf,
    file: Mmap,
    /// The bytes of each entry within the file.
    entries: Vec<Range<usize>>,
}

impl Shard {
    pub fn write(path: &Path, entries: &[Vec<f16>], width: usize) -> Result<()> {
        let mut offsets = vec![0_u64];
        for entry in entries {
            assert_eq!(entry.len() % width, 0, "an entry must be whole rows");
            offsets.push(offsets[offsets.len() - 1] + (entry.len() / width) as u64);
        }
        let values = entries.concat();
        let encode = || -> Result<_, SafeTensorError> {
            let (offset_bytes, value_bytes) =
                (bytemuck::cast_slice(&offsets), bytemuck::cast_slice(&values));
            let checksum = Fingerprint::default().add(offset_bytes).add(value_bytes).hex();
            let tensors = [
                ("offsets", TensorView::new(Dtype::U64, vec![offsets.len()], offset_bytes)?),
                (
                    "values",
                    TensorView::new(Dtype::F16, vec![values.len() / width, width], value_bytes)?,
                ),
            ];
            safetensors::serialize(tensors, Some([("checksum".into(), checksum)].into()))
        };
        files::write_atomically(path, |file| {
            file.write_all(&encode().map_err(std::io::Error::other)?)
        })
    }

    pub fn open(path: &Path, entries: usize, width: usize) -> Result<Self> {
        let shard = Self { path: path.into(), file: files::map(path)?, entries: Vec::new() };
        let entries =
            locate_entries(&shard.file, entries, width).map_err(|fault| shard.damaged(fault))?;
        Ok(Self { entries, ..shard })
    }

    pub fn entry(&self, index: usize) -> &[f16] {
        bytemuck::cast_slice(&self.file[self.entries[index].clone()])
    }

    pub fn will_read(&self, index: usize) {
        let Range { start, end } = self.entries[index];
        #[cfg(unix)]
        let _only_a_hint = self.file.advise_range(memmap2::Advice::WillNeed, start, end - start);
    }

    pub fn damaged(&self, fault: impl Display) -> Error {
        Problem::new(
            &self.path,
            format!("the shard is damaged ({fault}); delete it to have it rebuilt"),
        )
        .into()
    }
}

fn locate_entries(
    file: &[u8],
    entries: usize,
    width: usize,
) -> Result<Vec<Range<usize>>, Box<dyn std::error::Error>> {
    let tensors = SafeTensors::deserialize(file)?;
    let (offsets, values) = (tensors.tensor("offsets")?, tensors.tensor("values")?);
    let (offsets, _) = offsets.data().as_chunks();
    let offsets: Vec<_> = offsets.iter().map(|&bytes| u64::from_le_bytes(bytes) as usize).collect();
    let start = values.data().as_ptr().addr() - file.as_ptr().addr();
    let consistent = offsets.len() == entries + 1
        && offsets.is_sorted()
        && values.dtype() == Dtype::F16
        && values.shape() == [offsets[entries], width]
        && start.is_multiple_of(size_of::<f16>());
    if !consistent {
        return Err(format!("expected {entries} entries of width {width}").into());
    }
    let byte = |row: usize| start + row * width * size_of::<f16>();
    Ok(offsets.windows(2).map(|rows| byte(rows[0])..byte(rows[1])).collect())
}
