//! One safetensors file of a store.
//!
//! | Tensor | Holds |
//! |---|---|
//! | `values`, F16 `[rows, width]` | the entries, one after another |
//! | `offsets`, U64 `[entries + 1]` | the first row of each entry |
//! | `place`, U64 `[1]` | a digest of the store's manifest and of the shard's position in it |
//! | `checksums`, U64 `[entries]` | a digest of each entry's place, shape and values |
//!
//! The header's `checksum` covers `offsets` and `values`. It vouches for a shard that lacks the
//! last two tensors.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytemuck::cast_slice;
use half::f16;
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Manifest, all_finite};
use crate::files::{self, Fingerprint};
use crate::{Error, Problem, Result};

type Fault = Box<dyn std::error::Error>;

#[derive(Debug)]
pub(super) struct Shard {
    path: PathBuf,
    file: Mmap,
    slot: Slot,
    /// The bytes of each entry within the file.
    entries: Vec<Range<usize>>,
    checksums: Checksums,
}

/// Where in which store a shard belongs.
#[derive(Debug)]
pub(super) struct Slot {
    entries: Range<usize>,
    width: usize,
    place: u64,
}

#[derive(Debug)]
enum Checksums {
    PerEntry(Vec<u64>),
    /// Costs a pass over the shard, so it is put off until an entry is read.
    Whole {
        stated: String,
        offsets: Range<usize>,
        values: Range<usize>,
        holds: OnceLock<bool>,
    },
}

impl Slot {
    pub fn new(manifest: &Manifest, entries: Range<usize>) -> Self {
        let mut place = manifest.identity();
        place.add_number(entries.start as u64).add_number(entries.end as u64);
        Self { entries, width: manifest.width, place: place.number() }
    }

    /// `place` covers the width and xxh3 the length, so between them the shape is covered.
    fn checksum(&self, index: usize, values: &[f16]) -> u64 {
        xxh3_64_with_seed(cast_slice(values), self.place.wrapping_add(index as u64))
    }
}

impl Shard {
    pub fn write(path: &Path, slot: &Slot, entries: &[Vec<f16>]) -> Result<()> {
        files::write_atomically(path, |file| file.write_all(&Self::encode(slot, entries)?))
    }

    /// `path` only names it in an error.
    pub fn in_memory(path: &Path, slot: Slot, entries: &[Vec<f16>]) -> Result<Self> {
        let map = || {
            let bytes = Self::encode(&slot, entries)?;
            let mut map = memmap2::MmapMut::map_anon(bytes.len())?;
            map.copy_from_slice(&bytes);
            map.make_read_only()
        };
        let file = map().map_err(Error::io(path))?;
        Self::of(path, file, slot)
    }

    fn encode(slot: &Slot, entries: &[Vec<f16>]) -> std::io::Result<Vec<u8>> {
        let (mut offsets, mut checksums, width) = (vec![0_u64], Vec::new(), slot.width);
        for (index, entry) in entries.iter().enumerate() {
            assert_eq!(entry.len() % width, 0, "an entry must be whole rows");
            offsets.push(offsets[index] + (entry.len() / width) as u64);
            checksums.push(slot.checksum(index, entry));
        }
        let (values, place) = (entries.concat(), [slot.place]);
        let encode = || -> Result<_, SafeTensorError> {
            let shape = vec![values.len() / width, width];
            let tensors = [
                ("values", TensorView::new(Dtype::F16, shape, cast_slice(&values))?),
                ("offsets", number_tensor(&offsets)?),
                ("place", number_tensor(&place)?),
                ("checksums", number_tensor(&checksums)?),
            ];
            safetensors::serialize(tensors, None)
        };
        encode().map_err(std::io::Error::other)
    }

    pub fn open(path: &Path, slot: Slot) -> Result<Self> {
        Self::of(path, files::map(path)?, slot)
    }

    fn of(path: &Path, file: Mmap, slot: Slot) -> Result<Self> {
        let (entries, checksums) = read_index(&file, &slot).map_err(|f| damaged(path, f))?;
        Ok(Self { path: path.into(), file, slot, entries, checksums })
    }

    /// The values of an entry, once they are known to be finite and as they were written.
    pub fn entry(&self, index: usize) -> Result<&[f16]> {
        let values = cast_slice(&self.file[self.entries[index].clone()]);
        let number = self.slot.entries.start + index;
        let fault = match &self.checksums {
            // Only finite values are ever written, so a match spares a second pass.
            Checksums::PerEntry(stated) if stated[index] == self.slot.checksum(index, values) => {
                return Ok(values);
            }
            _ if !all_finite(values) => format!("entry {number} holds a NaN or infinite feature"),
            Checksums::PerEntry(_) => format!("entry {number} does not match its checksum"),
            Checksums::Whole { stated, offsets, values: all, holds } => {
                let found = || whole_checksum(&self.file[offsets.clone()], &self.file[all.clone()]);
                if *holds.get_or_init(|| found() == *stated) {
                    return Ok(values);
                }
                "it does not match its checksum".into()
            }
        };
        Err(damaged(&self.path, fault))
    }

    pub fn rows(&self, index: usize) -> usize {
        self.entries[index].len() / size_of::<f16>() / self.slot.width
    }

    pub fn will_read(&self, index: usize) {
        let Range { start, end } = self.entries[index];
        #[cfg(unix)]
        let _only_a_hint = self.file.advise_range(memmap2::Advice::WillNeed, start, end - start);
    }
}

fn damaged(path: &Path, fault: impl Display) -> Error {
    Problem::new(path, format!("the shard is damaged ({fault}); delete it to have it rebuilt"))
        .into()
}

fn number_tensor(numbers: &[u64]) -> Result<TensorView<'_>, SafeTensorError> {
    TensorView::new(Dtype::U64, vec![numbers.len()], cast_slice(numbers))
}

fn whole_checksum(offsets: &[u8], values: &[u8]) -> String {
    Fingerprint::default().add(offsets).add(values).hex()
}

fn read_index(file: &[u8], slot: &Slot) -> Result<(Vec<Range<usize>>, Checksums), Fault> {
    let (header, count, width) = (Header::read(file)?, slot.entries.len(), slot.width);
    let is_sealed = header.tensors.info("place").is_some();
    if is_sealed && header.numbers("place", 1)? != [slot.place] {
        return Err("it was written for another store, or under another number".into());
    }
    let rows = header.numbers("offsets", count + 1)?;
    let values = header.locate("values", Dtype::F16, &[rows[count] as usize, width])?;
    if rows[0] != 0 || !rows.is_sorted() || !values.start.is_multiple_of(size_of::<f16>()) {
        return Err("its offsets are wrong".into());
    }
    let byte = |row: u64| values.start + row as usize * width * size_of::<f16>();
    let entries = rows.windows(2).map(|rows| byte(rows[0])..byte(rows[1])).collect();
    if is_sealed {
        return Ok((entries, Checksums::PerEntry(header.numbers("checksums", count)?)));
    }
    let stated = header.tensors.metadata().as_ref().and_then(|notes| notes.get("checksum"));
    let stated = stated.ok_or("it has no checksum")?.clone();
    let offsets = header.locate("offsets", Dtype::U64, &[count + 1])?;
    Ok((entries, Checksums::Whole { stated, offsets, values, holds: OnceLock::new() }))
}

struct Header<'a> {
    file: &'a [u8],
    data_start: usize,
    tensors: Metadata,
}

impl<'a> Header<'a> {
    fn read(file: &'a [u8]) -> Result<Self, Fault> {
        let (length, tensors) = SafeTensors::read_metadata(file)?;
        Ok(Self { file, data_start: size_of::<u64>() + length, tensors })
    }

    /// A tensor's bytes within the file.
    fn locate(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Range<usize>, Fault> {
        let (start, end) = (self.tensors.info(name))
            .filter(|tensor| tensor.dtype == dtype && tensor.shape == shape)
            .map(|tensor| tensor.data_offsets)
            .filter(|&(_, end)| end <= self.file.len() - self.data_start)
            .ok_or_else(|| format!("expected `{name}` as {dtype} {shape:?}"))?;
        Ok(self.data_start + start..self.data_start + end)
    }

    fn numbers(&self, name: &str, count: usize) -> Result<Vec<u64>, Fault> {
        let (numbers, _) = self.file[self.locate(name, Dtype::U64, &[count])?].as_chunks();
        Ok(numbers.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect())
    }
}
