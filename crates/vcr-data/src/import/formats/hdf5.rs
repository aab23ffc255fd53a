//! HDF5 files with one group of small arrays per image or question.

use std::path::{Path, PathBuf};

use hdf5_reader::error::Error as ReaderError;
use hdf5_reader::{ByteOrder, Dataset, Datatype, Hdf5File, OpenOptions};

use super::{Element, Fault, MAX_VALUE_BYTES, Matrix, Place};
use crate::{Error, Result};

/// The reader keeps every header that it has parsed, so the file is opened afresh this often.
const LOOK_UPS_PER_OPENING: usize = 12_000;

pub struct Hdf5 {
    path: PathBuf,
    file: Hdf5File,
    look_ups: usize,
}

impl Hdf5 {
    pub fn open(path: &Path) -> Result<Self> {
        let options = OpenOptions::default()
            .with_chunk_cache_bytes(0)
            .with_max_chunk_bytes(MAX_VALUE_BYTES)
            .with_max_read_bytes(MAX_VALUE_BYTES);
        std::fs::File::open(path).map_err(Error::io(path))?;
        let file = Hdf5File::open_with_options(path, options);
        let file = file.map_err(|fault| Place::whole(path).damaged(fault))?;
        Ok(Self { path: path.into(), file, look_ups: 0 })
    }

    /// Refuses a file that is cut off, naming the first of `groups` that is lost.
    pub fn check_is_whole(&mut self, groups: impl IntoIterator<Item = u64>) -> Result<()> {
        let size = self.path.metadata().map_err(Error::io(&self.path))?.len();
        let end = self.file.superblock().eof_address;
        if end <= size {
            return Ok(());
        }
        let fault = format!("the file has {size} of its {end} bytes");
        for group in groups.into_iter().map(|group| group.to_string()) {
            let arrays = self.file()?.group(&group).and_then(|group| group.datasets());
            self.look_ups += arrays.as_ref().map_or(0, Vec::len);
            if !arrays.is_ok_and(|all| all.iter().all(|array| array.read_raw_bytes().is_ok())) {
                return Err(Place::new(&self.path, group).damaged(fault));
            }
        }
        Err(Place::whole(&self.path).damaged(fault))
    }

    pub fn place(&self, group: u64, name: &str) -> Place {
        Place::new(&self.path, format!("{group}/{name}"))
    }

    pub fn has(&mut self, group: u64, name: &str) -> Result<bool> {
        Ok(self.find(group, name)?.is_some())
    }

    /// An array's rows, without reading them.
    pub fn rows(&mut self, group: u64, name: &str) -> Result<u64> {
        Ok(self.require(group, name)?.shape().first().copied().unwrap_or(1))
    }

    pub fn read(&mut self, group: u64, name: &str) -> Result<Matrix> {
        decode(&self.require(group, name)?).map_err(|fault| self.place(group, name).damaged(fault))
    }

    fn require(&mut self, group: u64, name: &str) -> Result<Dataset> {
        self.find(group, name)?.ok_or_else(|| self.place(group, name).missing())
    }

    fn find(&mut self, group: u64, name: &str) -> Result<Option<Dataset>> {
        match self.file()?.group(&group.to_string()).and_then(|group| group.dataset(name)) {
            Ok(array) => Ok(Some(array)),
            Err(ReaderError::DatasetNotFound(_)) => Ok(None),
            Err(ReaderError::GroupNotFound(_)) => {
                Err(Place::new(&self.path, group.to_string()).missing())
            }
            Err(fault) => Err(self.place(group, name).damaged(fault)),
        }
    }

    fn file(&mut self) -> Result<&Hdf5File> {
        if self.look_ups >= LOOK_UPS_PER_OPENING {
            *self = Self::open(&self.path)?;
        }
        self.look_ups += 1;
        Ok(&self.file)
    }
}

fn decode(array: &Dataset) -> Result<Matrix, Fault> {
    let element = match array.dtype() {
        Datatype::FloatingPoint { size, byte_order: ByteOrder::LittleEndian } => {
            format!("<f{size}")
        }
        Datatype::FixedPoint { size, signed: true, byte_order: ByteOrder::LittleEndian } => {
            format!("<i{size}")
        }
        _ => return Err("it does not hold little-endian numbers".into()),
    };
    Matrix::decode(&array.read_raw_bytes()?, Element::parse(&element)?, array.shape())
}
