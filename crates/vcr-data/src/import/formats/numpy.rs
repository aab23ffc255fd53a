//! Named NumPy arrays: an `.npz` archive, or a msgpack-numpy map.

use std::collections::HashMap;
use std::io::Cursor;

use npyz::{DType, NpyHeader, Order};
use zip::ZipArchive;
use zip::result::ZipError;

use super::{Element, Fault, Matrix, read_value};

/// Arrays that are decoded when asked for, so class scores and pickled extras are never touched.
pub enum Arrays<'a> {
    Archive(ZipArchive<Cursor<&'a [u8]>>),
    Packed(HashMap<&'a [u8], PackedArray<'a>>),
}

/// Old msgpack-numpy writes these keys as text and new as bytes. Serde takes either.
#[derive(serde::Deserialize)]
pub struct PackedArray<'a> {
    #[serde(rename = "type")]
    element: &'a [u8],
    #[serde(default)]
    shape: Vec<u64>,
    data: &'a [u8],
}

impl<'a> Arrays<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Fault> {
        Ok(if bytes.starts_with(b"PK") {
            Self::Archive(ZipArchive::new(Cursor::new(bytes))?)
        } else {
            Self::Packed(rmp_serde::from_slice(bytes)?)
        })
    }

    /// The array with the first of these names that is there.
    pub fn find(&mut self, names: &[&str]) -> Result<Option<Matrix>, Fault> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    pub fn require(&mut self, names: &[&str]) -> Result<Matrix, Fault> {
        self.find(names)?.ok_or_else(|| format!("no array is named {}", names.join(" or ")).into())
    }

    fn get(&mut self, name: &str) -> Result<Option<Matrix>, Fault> {
        match self {
            Self::Archive(archive) => match archive.by_name(&format!("{name}.npy")) {
                Err(ZipError::FileNotFound) => Ok(None),
                member => decode_npy(&read_value(member?)?).map(Some),
            },
            Self::Packed(arrays) => {
                arrays.get(name.as_bytes()).map(PackedArray::decode).transpose()
            }
        }
    }
}

impl PackedArray<'_> {
    fn decode(&self) -> Result<Matrix, Fault> {
        Matrix::decode(self.data, Element::parse(str::from_utf8(self.element)?)?, &self.shape)
    }
}

fn decode_npy(mut bytes: &[u8]) -> Result<Matrix, Fault> {
    let header = NpyHeader::from_reader(&mut bytes)?;
    let DType::Plain(element) = header.dtype() else {
        return Err("an array holds records, not numbers".into());
    };
    let stored = Matrix::decode(bytes, Element::parse(&element.to_string())?, header.shape())?;
    if header.order() == Order::C {
        return Ok(stored);
    }
    let (rows, columns) = (stored.rows(), stored.columns());
    let by_row = (0..rows * columns).map(|at| stored.values()[at % columns * rows + at / columns]);
    Ok(Matrix::new(columns, by_row.collect()))
}
